"""From logs to runs: which logs belong together, what a run is called, and its path from bytes to verdicts."""
