"""Makes one run's records out of the rows and marks of all its streams."""
