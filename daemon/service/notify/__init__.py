"""Tells people and jobs what has happened to a run."""
