"""One module per subcommand, each with `add_arguments(parser)` and `main(args) -> exit status`."""
