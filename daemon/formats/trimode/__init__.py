"""TriMode's `[OPSD-*]` lines."""
