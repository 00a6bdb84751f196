"""The subcommands of `paddock`. Each imports what is slow only when it runs."""
