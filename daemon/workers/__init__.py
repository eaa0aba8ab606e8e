"""Work that runs in a process of its own, and may load heavy libraries."""
