"""The settings of a cluster, as the flags of a command that starts one."""

import inspect
import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.settings.config import REPEATABLE, Config, flag, is_switch, make_config
from launcher.settings.config_file import read_config_file

ConfigFile = Annotated[Path | None, typer.Option(help="A YAML file of these settings. Flags win over it.")]


def with_settings_as_flags(command: Callable[..., None], only: Container[str] | None = None) -> Callable[..., None]:
    """Each field of `Config` becomes a flag, which reaches the command in its `**flags`. The help may show `only` some.

    Values go on as text, so that flags and files get the same checks.
    """
    own = list(inspect.signature(command).parameters.values())[:-1]
    for name, field in Config.model_fields.items():
        if name == "model":
            continue
        names = f"{flag(name)}/{flag('no_' + name)}" if is_switch(name) else flag(name)
        shown = ("on" if field.default else "off") if is_switch(name) else field.default
        default = "" if field.default in (None, "", []) else f" Default: {shown}."
        text, is_hidden = f"{field.description}{default}", only is not None and name not in only
        text = text if only is None else text.partition(" Default:")[0]  # There, what is left out stays as it is.
        option = typer.Option(None, names, help=text, metavar="VALUE", show_default=False, hidden=is_hidden)
        kind = bool | None if is_switch(name) else list[str] | None if name in REPEATABLE else str | None
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind))
        command.__annotations__[name] = kind
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


def gather_config(file: Path | None, settings: dict[str, Any]) -> Config:
    """Flags win over the environment, which wins over the file."""
    from_environment = {"api_key": key} if (key := os.environ.get("PADDOCK_API_KEY")) else {}
    return make_config((read_config_file(file) if file else {}) | from_environment | settings)
