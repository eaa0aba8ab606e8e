"""`rollwatch exec`: runs a training job, with a watcher beside it."""
