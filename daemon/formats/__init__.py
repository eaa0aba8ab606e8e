"""Bytes in, events out. Nothing here does I/O, and any chunking of the same bytes gives the same events."""
