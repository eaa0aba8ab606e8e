"""Durable state, in one SQLite file with one writer."""
