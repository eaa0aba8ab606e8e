"""TriMode, a trainer that routes each sample to one of three losses and prints its own diagnostics."""
