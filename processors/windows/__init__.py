"""The recent values of every signal, which rules and metrics read."""
