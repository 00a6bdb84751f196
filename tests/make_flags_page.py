"""Writes docs/reference/flags.md from the commands' own help. Run it as `python -m tests.make_flags_page`."""

import inspect
import re
import textwrap
from pathlib import Path

import typer

from launcher.cli.main import COMMANDS, make_app
from launcher.settings.config import Config
from launcher.settings.help import show_value, split_help

PAGE = Path(__file__).parents[1] / "docs/reference/flags.md"
COMMAND = "python -m tests.make_flags_page"
WIDTH = 125
INTRODUCTION = f"""\
<!-- Do not edit this page. Change the help in the source, and run `{COMMAND}`. -->

# Commands and flags

`paddock COMMAND --help` prints the same facts, and `paddock --version` prints the release.
[Configuration](configuration.md) covers config files, devices and memory. [Terms](../architecture.md#terms) explains
words such as replica, role, KV and pool."""
# Flags, routes, environment variables and a lone star, outside any backticks that the help has.
CODE = re.compile(r"`[^`]*`|(--[a-z][a-z-]*|(?<!\S)/[\w/]+|PADDOCK_\w+|\*)")


def make_page():
    commands = typer.main.get_command(make_app(COMMANDS)).commands
    return "\n\n".join([INTRODUCTION, *(section(name, command) for name, command in commands.items())]) + "\n"


def section(name, command):
    shown = [each for each in command.params if not each.hidden]
    parts = [f"## `paddock {name}`", *map(paragraph, inspect.cleandoc(command.help).split("\n\n"))]
    settings = [each for each in shown if is_option(each) and each.name in Config.model_fields]
    # These commands have the settings of `serve` in their help. The page describes those only once.
    if name == "run-batch":
        parts.append("It takes every setting of [`serve`](#paddock-serve), and these:")
    elif name == "update":
        names = ", ".join(map(spelling, settings))
        parts.append(paragraph(f"It can change these settings of [`serve`](#paddock-serve): {names}."))
    else:
        settings = []
    rows = [row(each) for each in shown if each not in settings]
    return "\n\n".join([*parts, "\n".join(["| Flag or argument | Default | Meaning |", "|---|---|---|", *rows])])


def row(parameter):
    meaning, default = split_help(parameter.help)
    default = "required" if parameter.required else default or show_value(parameter.default)
    return f"| {spelling(parameter)} | {with_code(default)} | {with_code(meaning)} |"


def is_option(parameter):
    return parameter.param_type_name == "option"


def spelling(parameter):
    if not is_option(parameter):
        return f"`{parameter.metavar or parameter.name.upper()}`"
    if parameter.secondary_opts:
        return f"`--[no-]{parameter.opts[0].removeprefix('--')}`"
    return ", ".join(f"`{name}`" for name in parameter.opts)


def paragraph(text):
    return textwrap.fill(with_code(text), WIDTH, break_on_hyphens=False)


def with_code(text):
    return CODE.sub(lambda match: f"`{match[1]}`" if match[1] else match[0], text)


if __name__ == "__main__":
    PAGE.write_text(make_page(), encoding="utf-8")
