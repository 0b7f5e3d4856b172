"""The `shim` command. `main.py` parses the arguments, and the other modules run the subcommands and print results."""
