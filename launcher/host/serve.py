"""`paddock serve`, from opening the port to the exit status."""

import asyncio
import gc
import json
import logging
import os
import shlex
import signal
from contextlib import suppress
from functools import partial

from ipc.child import set_title
from ipc.version import VERSION
from launcher.devices.inventory import Inventory
from launcher.host.certificate import read_certificate
from launcher.host.first import FirstLauncher
from launcher.host.hangup import Hangups
from launcher.host.links.addresses import TOKEN_VARIABLE, read_token
from launcher.host.links.admission import cluster_digest
from launcher.host.ports import Ports
from launcher.host.process import prepare_to_spawn
from launcher.host.ray_lead import RayLead
from launcher.log.console import open_log, stage
from launcher.model.files import prepare_model
from launcher.model.versions import LocalModel, describe_model
from launcher.planning.room import check_own_host
from launcher.protocol.models import ModelSpec
from launcher.settings.config import Config
from launcher.settings.rules import Resolved, has_other_hosts

log = logging.getLogger(__name__)


class Failed(Exception):
    """The cluster could not go on. `paddock serve` exits with status 1."""


def serve(config: Resolved, owner_fd: int | None) -> None:
    """Run until asked to stop. `owner_fd` is a `Cluster`'s socket: it gets the URL, and its closing is a stop."""
    set_title(f"launcher {config.model}")
    open_log(config.log_dir, config.log_format)
    prepare_to_spawn()
    # Not `asyncio.run`, which would wait for a download that a signal has made needless.
    asyncio.new_event_loop().run_until_complete(_run(config, owner_fd))


async def _run(config: Resolved, owner_fd: int | None) -> None:
    ports = Ports(config.host, config.port, config.metrics_port, read_certificate(config))
    leaves_token_to_ray = config.ray_address and TOKEN_VARIABLE not in os.environ
    token = read_token() if has_other_hosts(config) and not leaves_token_to_ray else None
    launcher = FirstLauncher(config.model_copy(update={"device_ids": []}) if config.ray_address else config, ports)
    log.info("Paddock %s is starting", VERSION)  # From here on, `paddock logs` has the lines too.
    if config.listen and token:
        launcher.roster.listen(config.listen, token)
    _stop_on_signals(launcher, owner_fd)
    on_ray = RayLead(config, launcher)

    async def start() -> None:
        stage("download", f"{config.model}, unless it is already here")
        resolved, spec, model = await asyncio.to_thread(_get_model, config, launcher.inventory)
        if config.ray_address:
            await on_ray.start(cluster_digest(resolved, model.settings, model.texts, spec.content), token)
        launcher.start(resolved, spec, model)
        gc.freeze()
        await launcher.serving.wait()
        _announce(config, ports.url, owner_fd)

    supervising, starting = asyncio.create_task(launcher.supervise()), asyncio.create_task(start())
    failure: str | None = "The launcher failed."
    try:
        await asyncio.wait([supervising, starting], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
        failure = await supervising
    finally:
        supervising.cancel()
        starting.cancel()
        on_ray.stop()
        await launcher.close(failure)
        if failure or not launcher.only_leaves:
            await on_ray.remove()
    if failure:
        raise Failed(failure)
    log.info("stopped")


def _get_model(config: Config, inventory: Inventory) -> tuple[Resolved, ModelSpec, LocalModel]:
    files = prepare_model(config, check_room=partial(check_own_host, inventory))
    return files.settings, *describe_model(files)


def _stop_on_signals(launcher: FirstLauncher, owner_fd: int | None) -> None:
    """The first signal drains, and the second stops at once. SIGTERM is how a service manager replaces this host."""
    loop, signalled = asyncio.get_running_loop(), False

    def on_signal(number: int) -> None:
        nonlocal signalled
        launcher.stop(at_once=signalled, may_be_replaced=number == signal.SIGTERM)
        signalled = True

    def on_owner_gone(fd: int) -> None:
        loop.remove_reader(fd)
        launcher.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    Hangups(launcher.stop, launcher.reload_tenants)
    if owner_fd is not None:
        loop.add_reader(owner_fd, on_owner_gone, owner_fd)


def _announce(config: Config, url: str, owner_fd: int | None) -> None:
    stage("ready", url)
    if owner_fd is not None:
        with suppress(OSError):
            os.write(owner_fd, json.dumps({"url": url}).encode() + b"\n")
        return
    body = json.dumps({"model": config.model_names[0], "messages": [{"role": "user", "content": "Hello!"}]})
    shown = "$PADDOCK_API_KEY" if os.environ.get("PADDOCK_API_KEY") in (config.api_key or []) else "YOUR_KEY"
    key = f' -H "Authorization: Bearer {shown}"' if config.api_key or config.tenants else ""
    request = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(body)}"
    print(f"\nPaddock is serving at {url}. Try:\n\n  {request}\n", flush=True)
