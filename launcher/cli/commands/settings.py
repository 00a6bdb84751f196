"""The settings of a cluster, as the flags of a command that starts one."""

import inspect
import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.settings.config import REPEATABLE, Config, flag, is_switch, make_config
from launcher.settings.config_file import read_config_file
from launcher.settings.help import setting_help, split_help

ConfigFile = Annotated[Path | None, typer.Option(help="A YAML file of settings. Flags override it.")]


def with_settings_as_flags(command: Callable[..., None], only: Container[str] | None = None) -> Callable[..., None]:
    """Each field of `Config` becomes a flag, which reaches the command in its `**flags`.

    Values go on as text, so that flags and files get the same checks. A command that changes a running cluster names
    the `only` settings that its help shows. That help gives no defaults, since a setting that is left out is kept.
    """
    own = list(inspect.signature(command).parameters.values())[:-1]
    for name in Config.model_fields:
        if name == "model":
            continue
        names = f"{flag(name)}/{flag('no_' + name)}" if is_switch(name) else flag(name)
        text, is_hidden = setting_help(name), False
        if only is not None:
            text, _ = split_help(text)
            is_hidden = name not in only
        option = typer.Option(None, names, help=text, metavar="VALUE", show_default=False, hidden=is_hidden)
        kind = _flag_type(name)
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind))
        command.__annotations__[name] = kind
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


def _flag_type(name: str) -> object:
    if is_switch(name):
        return bool | None
    return list[str] | None if name in REPEATABLE else str | None


def gather_config(file: Path | None, settings: dict[str, Any]) -> Config:
    """Flags win over the environment, which wins over the file."""
    from_environment = {"api_key": key} if (key := os.environ.get("PADDOCK_API_KEY")) else {}
    return make_config((read_config_file(file) if file else {}) | from_environment | settings)
