"""A run's checkpoints on disk: where they are, whether they are whole, and whether they are its own."""
