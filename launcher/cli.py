"""The `paddock` command."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from ipc.version import VERSION
from launcher import commands
from launcher.client import ClusterError
from launcher.commands.common import leave

app = typer.Typer(
    help="Paddock runs a language model on a cluster of workers, and keeps it serving when one dies.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for module in pkgutil.iter_modules(commands.__path__):
    for command in getattr(importlib.import_module(f"launcher.commands.{module.name}"), "COMMANDS", []):
        app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"paddock {VERSION}")
        leave(0)


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Typer takes the options that come before a command from here."""


def main() -> None:
    if not sys.platform.startswith("linux"):
        leave(2, "Paddock runs on Linux only.")
    try:
        leave(app(sys.argv[1:] or ["--help"], prog_name="paddock", standalone_mode=False) or 0)
    except ClusterError as error:
        leave(2 if error.http_status == 400 else 1, str(error))
    except typer.TyperException as error:
        leave(2, f"{error.format_message()} (see --help)")
