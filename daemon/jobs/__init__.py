"""Subprocess workers that run when something happens to a run."""
