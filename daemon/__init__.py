"""Private. Everything that touches the outside: command line, sources, decoders, store and workers."""
