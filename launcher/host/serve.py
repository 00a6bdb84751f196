"""`paddock serve`, from opening the port to the exit status."""

import asyncio
import gc
import json
import logging
import os
import secrets
import shlex
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from ipc.child import set_title
from ipc.errors import Refused
from ipc.version import VERSION
from launcher.host.engine import Engine
from launcher.host.hangup import Hangups
from launcher.host.links.addresses import TOKEN_VARIABLE, join_address, read_token, wildcard
from launcher.host.process import prepare_to_spawn
from launcher.log.console import open_log, stage
from launcher.model.files import content_digest, prepare_model
from launcher.planning.room import check_own_host
from launcher.settings.config import Config
from launcher.settings.rules import has_other_hosts

log = logging.getLogger(__name__)


class Failed(Exception):
    """The cluster could not go on. `paddock serve` exits with status 1."""


def serve(config: Config, owner_fd: int | None) -> None:
    """Run until asked to stop. `owner_fd` is a `Cluster`'s socket: it gets the URL, and its closing is a stop."""
    set_title(f"launcher {config.model}")
    open_log(config.log_dir, config.log_format, config.log_prompts)
    prepare_to_spawn()
    # Not `asyncio.run`, which would wait for a download that a signal has made needless.
    asyncio.new_event_loop().run_until_complete(_run(config, owner_fd))


def _listen(host: str, port: int, port_flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        cause = str(error).partition(" (while")[0].rpartition("] ")[2]
        raise Refused(f"Cannot listen on {host} port {port} ({cause}): choose another {port_flag} or --host.") from None


async def _run(config: Config, owner_fd: int | None) -> None:
    listener = _listen(config.host, config.port, "--port")
    metrics_listener = _listen(config.host, config.metrics_port, "--metrics-port") if config.metrics_port else None
    makes_token = config.ray_address and TOKEN_VARIABLE not in os.environ  # Ray hands it to the agents.
    token = secrets.token_hex(32) if makes_token else read_token() if has_other_hosts(config) else ""
    engine = Engine(config.model_copy(update={"device_ids": []}) if config.ray_address else config)
    log.info("Paddock %s is starting", VERSION)  # From here on, `paddock logs` has the lines too.
    if config.listen:
        engine.hosts.listen(config.listen, token)
    _stop_on_signals(engine, owner_fd)
    # Imported only now, beside the workers' own imports.
    from launcher.frontend.http.server import ApiServer
    from launcher.frontend.model import load_served_model

    async def load() -> None:
        stage("download", f"{config.model}, unless it is already here")
        files = await asyncio.to_thread(prepare_model, config, check_room=partial(check_own_host, engine.inventory))
        api.model = await asyncio.to_thread(load_served_model, config, files)
        if config.ray_address:
            await _place_on_ray(config, engine, token)
        is_shared = config.kvcache_storage_backend or has_other_hosts(config)
        engine.start(files, await asyncio.to_thread(content_digest, files) if is_shared else b"", shorten)
        gc.freeze()

    def shorten(max_model_len: int) -> None:
        assert api.model
        api.model = replace(api.model, max_model_len=max_model_len)

    api = ApiServer(
        engine,
        listener,
        monitor=engine.monitor,
        metrics_listener=metrics_listener,
        api_keys=config.api_key or [],
        allowed_origins=config.allowed_origins,
        admin_key=os.environ.get("PADDOCK_ADMIN_KEY") or None,
    )
    await api.start()
    supervising = asyncio.create_task(engine.supervise(_announcer(config, listener, owner_fd)))
    loading = asyncio.create_task(load())
    failure: str | None = "The launcher failed."
    try:
        await asyncio.wait([supervising, loading], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
        failure = await supervising
    finally:
        supervising.cancel()
        loading.cancel()
        await engine.close(failure)
        await api.close()
    if failure:
        raise Failed(failure)
    log.info("stopped")


async def _place_on_ray(config: Config, engine: Engine, token: str) -> None:
    if not find_spec("ray"):
        raise Refused("--ray-address needs Ray: install Paddock with its `ray` extra.")
    ray_hosts = await asyncio.to_thread(import_module, "launcher.host.ray_hosts")
    placed = await asyncio.to_thread(ray_hosts.RayHosts, config)
    gate = engine.hosts.gate or engine.hosts.listen(join_address(placed.own_ip, 0), token)
    engine.hosts_awaited = 1 + placed.count
    reached_at = config.advertise_address or (placed.own_ip if gate.ip == wildcard(gate.ip) else gate.ip)
    await asyncio.to_thread(placed.start, join_address(reached_at, gate.port), token)

    def on_refusal(ended: asyncio.Future[str]) -> None:
        engine.host_cannot_join(f"An agent on Ray has ended. {ended.exception() or ended.result()}")

    for refusal in placed.refusals:
        asyncio.wrap_future(refusal).add_done_callback(on_refusal)


def _stop_on_signals(engine: Engine, owner_fd: int | None) -> None:
    """The first signal drains, and the second stops at once."""
    loop, signalled = asyncio.get_running_loop(), False

    def on_signal() -> None:
        nonlocal signalled
        engine.stop(at_once=signalled)
        signalled = True

    def on_owner_gone(fd: int) -> None:
        loop.remove_reader(fd)
        engine.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    Hangups(engine.stop)
    if owner_fd is not None:
        loop.add_reader(owner_fd, on_owner_gone, owner_fd)


def _announcer(config: Config, listener: socket.socket, owner_fd: int | None) -> Callable[[], None]:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def announce() -> None:
        stage("ready", url)
        if owner_fd is not None:
            with suppress(OSError):
                os.write(owner_fd, json.dumps({"url": url}).encode() + b"\n")
            return
        body = json.dumps({"model": config.model_names[0], "messages": [{"role": "user", "content": "Hello!"}]})
        shown = "$PADDOCK_API_KEY" if os.environ.get("PADDOCK_API_KEY") in (config.api_key or []) else "YOUR_KEY"
        key = f' -H "Authorization: Bearer {shown}"' if config.api_key else ""
        request = (
            f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(body)}"
        )
        print(f"\nPaddock is serving at {url}. Try:\n\n  {request}\n", flush=True)

    return announce
