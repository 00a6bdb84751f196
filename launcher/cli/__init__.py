"""The `paddock` command, and what it prints."""
