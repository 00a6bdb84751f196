"""The error that every package raises for a configuration it will not run."""


class Refused(Exception):
    """One sentence for the user that names the cause and the way out. `paddock serve` exits with status 2."""


class CaptureFailed(Exception):
    """A worker could not capture its graphs. The launcher knows it by this name in the cause of the worker's death."""
