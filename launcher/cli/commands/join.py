"""`paddock join`."""

import os
import signal
import socket
from typing import Annotated

import typer

from ipc.errors import Refused
from launcher.cli.commands.common import leave
from launcher.settings.config import COUNT_SETTINGS, flag, make_config
from launcher.settings.help import setting_help

_FOR_CLIENTS = ("host", "api_server_count", "ssl_certfile", "ssl_keyfile")


def _option(text: str) -> object:
    return typer.Option(help=text, metavar="VALUE")


def join(
    launcher: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The --listen address of the first host.")],
    splitwise_role: Annotated[
        str | None, _option("The only role that this host takes: mixed, prefill or decode. Default: any.")
    ] = None,
    device_ids: Annotated[str | None, _option("The devices that workers may take, such as 0,1. Default: all.")] = None,
    model: Annotated[
        str | None, _option("This host's copy of the model, if its path differs. Default: the cluster's MODEL.")
    ] = None,
    draft_model: Annotated[str | None, _option("This host's copy of the draft model. Default: the cluster's.")] = None,
    block_size: Annotated[str | None, _option("Refuse to join unless the cluster has this block size.")] = None,
    name: Annotated[
        str | None, _option("This host's name in the cluster. A name in use gets a number. Default: its host name.")
    ] = None,
    advertise_address: Annotated[
        str | None, _option("The address at which other hosts reach this one. Default: the one from which it joins.")
    ] = None,
    cache_transfer_port: Annotated[
        str | None, _option("The first of this host's six ports for KV between hosts. Default: the cluster's.")
    ] = None,
    port: Annotated[
        str | None, _option("A port on which this host serves clients too. Without it, it serves none.")
    ] = None,
    host: Annotated[str | None, _option("The address to listen on. It needs --port. Default: 127.0.0.1.")] = None,
    api_server_count: Annotated[
        str | None, _option("The number of front ends on this host. It needs --port. Default: as for serve.")
    ] = None,
    ssl_certfile: Annotated[str | None, _option(setting_help("ssl_certfile"))] = None,
    ssl_keyfile: Annotated[str | None, _option(setting_help("ssl_keyfile"))] = None,
    log_dir: Annotated[str | None, _option("A folder that gets a copy of this host's log.")] = None,
    log_format: Annotated[str | None, _option(setting_help("log_format"))] = None,
    addresses_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Offer this host's devices to a cluster. Both sides need the same PADDOCK_CLUSTER_TOKEN."""
    for number in (signal.SIGINT, signal.SIGTERM):  # until there is something to move away
        signal.signal(number, lambda *_: os._exit(0))
    import asyncio
    import logging

    from ipc.child import set_title
    from ipc.version import VERSION
    from launcher.host.agent import Agent
    from launcher.host.joining import Joining
    from launcher.host.process import prepare_to_spawn
    from launcher.log.console import open_log

    flags = {
        "device_ids": device_ids,
        "model": model,
        "block_size": block_size,
        "advertise_address": advertise_address,
        "cache_transfer_port": cache_transfer_port,
        "port": port,
        "host": host,
        "api_server_count": api_server_count,
        "ssl_certfile": ssl_certfile,
        "ssl_keyfile": ssl_keyfile,
        "log_dir": log_dir,
        "log_format": log_format,
    }
    given = {setting: value for setting, value in flags.items() if value is not None}
    role = splitwise_role.lower() if splitwise_role else None
    if role not in (None, *COUNT_SETTINGS):
        raise Refused(f"--splitwise-role cannot be {splitwise_role!r}: it is mixed, prefill or decode.")
    if port is None and (unused := next((name for name in _FOR_CLIENTS if name in given), None)):
        raise Refused(f"{flag(unused)} is for a host that serves clients: add --port, or drop it.")
    config = make_config({"model": "the launcher's"} | given)
    own_settings = config.model_dump(include=set(given))
    agent = Agent(Joining(launcher, name or socket.gethostname(), role, own_settings, draft_model or None), config)
    set_title(f"agent of {launcher}")
    open_log(config.log_dir, config.log_format)
    logging.getLogger(__name__).info("Paddock %s is starting", VERSION)
    prepare_to_spawn()
    # Not `asyncio.run`, which would wait for a download.
    asyncio.new_event_loop().run_until_complete(agent.run(addresses_fd))
    leave(0)
