"""`paddock serve`, from opening the port to the exit status."""

import asyncio
import gc
import json
import logging
import os
import secrets
import shlex
import signal
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from ipc.child import set_title
from ipc.errors import Refused
from ipc.version import VERSION
from launcher.devices.inventory import Inventory
from launcher.host.certificate import read_certificate
from launcher.host.first import FirstLauncher
from launcher.host.hangup import Hangups
from launcher.host.links.addresses import TOKEN_VARIABLE, join_address, read_token, wildcard
from launcher.host.ports import Ports
from launcher.host.process import prepare_to_spawn
from launcher.log.console import open_log, stage
from launcher.model.files import ModelFiles, content_digest, prepare_model
from launcher.model.texts import read_texts
from launcher.planning.room import check_own_host
from launcher.protocol.events import Event
from launcher.protocol.front_ends import ModelTexts
from launcher.settings.config import Config
from launcher.settings.rules import has_other_hosts

log = logging.getLogger(__name__)


class Failed(Exception):
    """The cluster could not go on. `paddock serve` exits with status 1."""


def serve(config: Config, owner_fd: int | None) -> None:
    """Run until asked to stop. `owner_fd` is a `Cluster`'s socket: it gets the URL, and its closing is a stop."""
    set_title(f"launcher {config.model}")
    open_log(config.log_dir, config.log_format)
    prepare_to_spawn()
    # Not `asyncio.run`, which would wait for a download that a signal has made needless.
    asyncio.new_event_loop().run_until_complete(_run(config, owner_fd))


async def _run(config: Config, owner_fd: int | None) -> None:
    ports = Ports(config.host, config.port, config.metrics_port, read_certificate(config))
    makes_token = config.ray_address and TOKEN_VARIABLE not in os.environ  # Ray hands it to the agents.
    token = secrets.token_hex(32) if makes_token else read_token() if has_other_hosts(config) else ""
    launcher = FirstLauncher(config.model_copy(update={"device_ids": []}) if config.ray_address else config, ports)
    log.info("Paddock %s is starting", VERSION)  # From here on, `paddock logs` has the lines too.
    if config.listen:
        launcher.roster.listen(config.listen, token)
    _stop_on_signals(launcher, owner_fd)
    ready = asyncio.Event()

    async def start() -> None:
        stage("download", f"{config.model}, unless it is already here")
        files, texts, content = await asyncio.to_thread(_get_model, config, launcher.inventory)
        if config.ray_address:
            await _place_on_ray(config, launcher, token)
        launcher.start(files, texts, content)
        gc.freeze()
        await ready.wait()
        _announce(config, ports.url, owner_fd)

    supervising, starting = asyncio.create_task(launcher.supervise(ready)), asyncio.create_task(start())
    failure: str | None = "The launcher failed."
    try:
        await asyncio.wait([supervising, starting], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
        failure = await supervising
    finally:
        supervising.cancel()
        starting.cancel()
        await launcher.close(failure)
    if failure:
        raise Failed(failure)
    log.info("stopped")


def _get_model(config: Config, inventory: Inventory) -> tuple[ModelFiles, ModelTexts, bytes]:
    files = prepare_model(config, check_room=partial(check_own_host, inventory))
    texts = read_texts(files.settings, files.folder, files.config, files.vocab_size, files.system_fingerprint)
    is_shared = config.kvcache_storage_backend or has_other_hosts(config)
    return files, texts, content_digest(files) if is_shared else b""


async def _place_on_ray(config: Config, launcher: FirstLauncher, token: str) -> None:
    if not find_spec("ray"):
        raise Refused("--ray-address needs Ray: install Paddock with its `ray` extra.")
    ray_hosts = await asyncio.to_thread(import_module, "launcher.host.ray_hosts")
    placed = await asyncio.to_thread(ray_hosts.RayHosts, config)
    gate = launcher.roster.gate or launcher.roster.listen(join_address(placed.own_ip, 0), token)
    launcher.assembly.hosts_awaited = 1 + placed.count
    reached_at = config.advertise_address or (placed.own_ip if gate.ip == wildcard(gate.ip) else gate.ip)
    await asyncio.to_thread(placed.start, join_address(reached_at, gate.port), token)

    def on_refusal(ended: asyncio.Future[str]) -> None:
        cause = f"An agent on Ray has ended. {ended.exception() or ended.result()}"
        launcher.note(Event("refused", "cluster", cause, logging.ERROR))
        if not launcher.has_served:
            launcher.fail(cause)

    for refusal in placed.refusals:
        asyncio.wrap_future(refusal).add_done_callback(on_refusal)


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
    Hangups(launcher.stop)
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
    key = f' -H "Authorization: Bearer {shown}"' if config.api_key else ""
    request = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(body)}"
    print(f"\nPaddock is serving at {url}. Try:\n\n  {request}\n", flush=True)
