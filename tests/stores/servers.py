"""Real servers for the stores, as fixtures: `from tests.stores.servers import redis_server`."""

import ctypes
import fcntl
import functools
import importlib.util
import os
import shutil
import signal
import socket
import struct
import subprocess
import sysconfig
import time
from contextlib import contextmanager

import psutil
import pytest

from ipc.command import die_with

PASSWORD = "hunter2-s3cr3t"
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_libc = ctypes.CDLL(None)


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def require(present, reason):
    if not present:
        pytest.skip(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """A process that can be hung, killed, and started again on the same port."""

    def __init__(self, command, port, folder):
        self.command, self.port, self.folder = command, port, folder
        self.process = None

    def start(self):
        log_path = self.folder / f"server-{self.port}.log"
        with open(log_path, "ab") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                preexec_fn=functools.partial(die_with, os.getpid()),
            )
        wait_until(lambda: self.process.poll() is not None or self._listens())
        assert self.process.poll() is None, log_path.read_text()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait(30)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class RedisServer(Server):
    def __init__(self, folder, *options):
        port = free_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
        super().__init__([*command, *options], port, folder)
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{port}/0"

    def call(self, *command):
        import redis

        with redis.Redis.from_url(self.url, socket_timeout=30) as client:
            return client.execute_command(*command)

    def client_names(self):
        """Of every connection but the one that asks. A cache manager's is `paddock-ROLE`."""
        return sorted(client["name"] for client in self.call("CLIENT LIST") if client["cmd"] != "client|list")


class MooncakeMaster(Server):
    """The master only keeps the index. The blocks live in a `mooncake_client`, which outlasts any cluster."""

    def __init__(self, folder):
        scripts, port, lender_port = sysconfig.get_path("scripts"), free_port(), free_port()
        master = [f"{scripts}/mooncake_master", "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
        super().__init__([*master, "--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"], port, folder)
        lender = [f"{scripts}/mooncake_client", "--host=127.0.0.1", f"--port={lender_port}"]
        lender += [f"--master_server_address=127.0.0.1:{port}", "--metadata_server=P2PHANDSHAKE"]
        self.lender = Server([*lender, "--global_segment_size=256MB"], lender_port, folder)
        self.url = f"mooncake://127.0.0.1:{port}"

    def start(self):
        super().start()
        self.lender.start()

    def kill(self):
        super().kill()
        self.lender.kill()


@contextmanager
def running_redis(folder, *options):
    require(shutil.which("redis-server"), "needs: apt-get install redis-server")
    require(importlib.util.find_spec("redis"), 'needs: pip install ".[redis]"')
    yield from _serving(RedisServer(folder, *options))


@pytest.fixture
def redis_server(tmp_path):
    with running_redis(tmp_path) as server:
        yield server


@pytest.fixture
def mooncake_server(tmp_path):
    try:
        importlib.import_module("mooncake.store")
    except ImportError as error:
        require(False, f'needs: pip install ".[mooncake]", and the libraries in docs/reference/store.md ({error})')
    with loopback_only():
        yield from _serving(MooncakeMaster(tmp_path))


def _serving(server):
    try:
        server.start()
        yield server
    finally:
        server.kill()


@contextmanager
def loopback_only():
    """Mooncake's clients listen on every interface. So this thread, and what it starts, sees only loopback."""
    with open("/proc/thread-self/ns/net") as original:
        assert _libc.setns(_private_network(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert _libc.setns(original.fileno(), _CLONE_NEWNET) == 0


@functools.cache
def _private_network():
    """The same one for all tests, because Mooncake's own threads stay in it."""
    require(_libc.unshare(_CLONE_NEWNET) == 0, "needs CAP_SYS_ADMIN, to give Mooncake a private network")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)
