"""The error that every package raises for a configuration it will not run."""


class Refused(Exception):
    """One sentence for the user that names the cause and the way out. `paddock serve` exits with status 2."""
