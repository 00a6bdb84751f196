"""How one of Paddock's processes starts another."""

import sys

# `python -m` would put the working folder first on the path, where a user's own worker.py or ipc.py would shadow ours.
# `python -P` prevents that, but Python 3.10 lacks it.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "sys.stdout and sys.stdout.reconfigure(errors='backslashreplace'); "  # The locale may lack a letter that it prints.
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module in this interpreter, with unbuffered output and without the working folder on its path."""
    return [sys.executable, "-u", "-c", _RUN_MODULE, module, *arguments]
