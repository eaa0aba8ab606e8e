"""Formats of the lines that trainers, launchers and schedulers print."""
