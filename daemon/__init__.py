"""Private. Everything that touches the outside: command line, sources, formats, store and workers."""
