"""`paddock serve`."""

import inspect
import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from setproctitle import setproctitle

from ipc.errors import Refused
from launcher.cli.commands.common import Json, leave
from launcher.settings.config import BUILT_IN_RUNNER, REPEATABLE, Config, flag, make_config, read_config_file


def serve(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of these settings. Flags win over it.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and start nothing.")] = False,
    as_json: Json = False,
    owner_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    **flags: Any,
) -> None:
    """Start a cluster, and serve the OpenAI API."""
    for number in (signal.SIGINT, signal.SIGTERM):  # until there is something to drain
        signal.signal(number, lambda *_: os._exit(0))
    setproctitle("paddock: launcher")  # At once, to take any key or password out of `ps`.
    # Imported here, so that the other commands start without them.
    from cache_manager.stores.registry import check_store
    from launcher.devices.discovery import require
    from launcher.host import serve as server
    from launcher.settings.rules import resolve

    try:
        settings = {name: value for name, value in (flags | {"model": model}).items() if value is not None}
        if owner_fd is not None:
            with open(owner_fd, "rb", closefd=False) as line:
                settings = json.loads(line.readline())
            config = Path(settings.pop("config")) if "config" in settings else None
        from_environment = {"api_key": key} if (key := os.environ.get("PADDOCK_API_KEY")) else {}
        resolved = resolve(make_config((read_config_file(config) if config else {}) | from_environment | settings))
        if resolved.kvcache_storage_backend:
            check_store(resolved.kvcache_storage_backend, resolved.kvcache_storage_url)
        if dry_run:
            from launcher.cli.dry_run import format_plan, make_plan

            plan = make_plan(resolved)
            print(json.dumps(plan, indent=2) if as_json else format_plan(plan))
        elif as_json:
            raise Refused("--json is for the plan: add --dry-run.")
        else:
            if resolved.device_ids != [] and not resolved.ray_address:
                require(resolved.device, built_in_runner=resolved.runner == BUILT_IN_RUNNER)
            server.serve(resolved, owner_fd)
    except (Refused, server.Failed) as error:
        if owner_fd is not None:
            with suppress(OSError):
                os.write(owner_fd, json.dumps({"error": str(error)}).encode() + b"\n")
        leave(2 if isinstance(error, Refused) else 1, str(error))
    leave(0)


def _add_settings_as_flags() -> None:
    """Each field of `Config` is a flag. Values go on as text, so that flags and files get the same checks."""
    own = list(inspect.signature(serve).parameters.values())[:-1]
    for name, field in Config.model_fields.items():
        if name == "model":
            continue
        is_switch = field.annotation in (bool, bool | None)
        names = f"{flag(name)}/{flag('no_' + name)}" if is_switch else flag(name)
        shown = ("on" if field.default else "off") if is_switch else field.default
        default = "" if field.default in (None, "", []) else f" Default: {shown}."
        option = typer.Option(None, names, help=f"{field.description}{default}", metavar="VALUE", show_default=False)
        kind = bool | None if is_switch else list[str] | None if name in REPEATABLE else str | None
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind))
        serve.__annotations__[name] = kind
    serve.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]


_add_settings_as_flags()
