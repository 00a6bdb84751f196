"""The `paddock` command."""

import gc
import io
import os
import sys
from collections import Counter
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ipc.command import ALLOCATIONS_PER_COLLECTION
from ipc.errors import Refused
from ipc.version import VERSION
from launcher.cli.commands.common import leave
from launcher.cli.hints import describe_second_value, describe_unknown
from launcher.client.calls import ClusterError, StartFailed

# Each command is the function of its name in a module of launcher/cli/commands. The help lists them in this order.
COMMANDS = {
    "serve": "serve",
    "join": "join",
    "status": "control",
    "top": "watch",
    "logs": "watch",
    "bench": "bench",
    "run-batch": "batch",
    "update": "update",
    "drain": "control",
    "undrain": "control",
    "scale": "control",
    "restart": "control",
    "stop": "control",
    "check": "check",
}
_TAKE_SETTINGS = ("serve", "run-batch")


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A flag's last value wins, so that a script's defaults can be overridden.

        The notice of a repeated flag quotes no value, since one may be a secret.
        """
        if self.name in _TAKE_SETTINGS and not {"-h", "--help"} & set(args):
            self._refuse_other_servers_settings(ctx, args)
        _, surplus, given = self.make_parser(ctx).parse_args(list(args))
        repeatable = [name for option in given if option.multiple for name in option.opts]
        if problem := describe_second_value(args, repeatable, has_surplus=bool(surplus)):
            ctx.fail(problem)
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                names = "/".join([*option.opts, *option.secondary_opts])
                print(f"paddock: {names} was given {count} times, and only the last counts.", file=sys.stderr)
        return super().parse_args(ctx, args)

    def _refuse_other_servers_settings(self, ctx: Any, args: list[str]) -> None:
        from launcher.cli.migration.report import migration_report
        from launcher.settings.config import Config

        own = [option for option in self.get_params(ctx) if option.name not in Config.model_fields]
        takes_value = {name: not getattr(option, "is_flag", False) for option in own for name in option.opts}
        if report := migration_report(str(self.name), args, takes_value):
            raise Refused(report)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"paddock {VERSION}")
        leave(0)


def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Typer takes the options that come before a command from here."""


def make_app(names: Iterable[str]) -> typer.Typer:
    """The program with only these of its commands."""
    app = typer.Typer(
        callback=_options,
        help="Paddock runs a language model on a cluster of workers, and keeps it serving when one dies.",
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in names:
        module = import_module(f"launcher.cli.commands.{COMMANDS[name]}")
        app.command(name, cls=_Command)(getattr(module, name.replace("-", "_")))
    return app


def _prepare_streams() -> None:
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:  # It was closed, and a socket must not get its descriptor.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: a terminal may lack a name's letters


def main() -> None:
    _prepare_streams()
    if not sys.platform.startswith("linux"):
        leave(2, "Paddock runs on Linux only.")
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    words = sys.argv[1:] or ["--help"]
    if words[0] in ("serve", "join"):
        from launcher.host.hangup import hold_hangups  # The other commands start sooner without asyncio.

        hold_hangups()
    app = make_app(words[:1] if words[0] in COMMANDS else COMMANDS)  # One command does not wait for another's imports.
    try:
        leave(app(words, prog_name="paddock", standalone_mode=False) or 0)
    except Refused as error:
        leave(2, str(error))
    except StartFailed as error:
        leave(2 if error.exit_status == 2 else 1, "The cluster did not start.")  # It has said why.
    except ClusterError as error:
        leave(2 if error.http_status == 400 else 1, str(error))
    except typer.TyperException as error:
        leave(2, f"{_explain(error, words)} (see --help)")


def _explain(error: typer.TyperException, words: list[str]) -> str:
    context = getattr(error, "ctx", None)
    if not (context and error.format_message().startswith("No such option")):
        return error.format_message()
    options = context.command.get_params(context)
    return describe_unknown(words, [name for option in options for name in (*option.opts, *option.secondary_opts)])
