"""`paddock serve`."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from setproctitle import setproctitle

from ipc.errors import Refused
from launcher.cli.commands.common import leave
from launcher.cli.commands.settings import ConfigFile, gather_config, with_settings_as_flags
from launcher.settings.config import BUILT_IN_RUNNER


@with_settings_as_flags
def serve(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="The model's hub name, or its folder.")] = None,
    config: ConfigFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and whether it fits, and start nothing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan of --dry-run as JSON.")] = False,
    owner_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    **flags: Any,
) -> None:
    """Start a cluster, and serve OpenAI's and Anthropic's APIs."""
    for number in (signal.SIGINT, signal.SIGTERM):  # until there is something to drain
        signal.signal(number, lambda *_: os._exit(0))
    setproctitle("paddock: launcher")  # At once, to take any key or password out of `ps`.
    # Imported here, so that `paddock --help` does not wait for them.
    from cache_manager.stores.registry import check_store
    from launcher.devices.discovery import require
    from launcher.host import serve as server
    from launcher.settings.rules import resolve
    from launcher.settings.tenants_file import read_tenants

    try:
        settings = {name: value for name, value in (flags | {"model": model}).items() if value is not None}
        if owner_fd is not None:
            with open(owner_fd, "rb", closefd=False) as line:
                settings = json.loads(line.readline())
            config = Path(settings.pop("config")) if "config" in settings else None
        resolved = resolve(gather_config(config, settings))
        if resolved.kvcache_storage_backend:
            check_store(resolved.kvcache_storage_backend, resolved.kvcache_storage_url)
        read_tenants(resolved.tenants)
        if dry_run:
            from launcher.cli.dry_run import make_plan
            from launcher.cli.plan_text import format_plan
            from launcher.host.certificate import read_certificate

            read_certificate(resolved)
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
