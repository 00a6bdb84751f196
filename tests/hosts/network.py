"""Hosts for tests: network namespaces on one bridge, with no route out. Without the rights, they all share loopback."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial

from ipc.command import die_with
from tests.cluster.harness import DEADLINE_S, PADDOCK, ROOT, flags, wait_for

TOKEN = {"PADDOCK_CLUSTER_TOKEN": "a token that only these tests use"}
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None)


def can_isolate():
    tools = all(map(shutil.which, ("ip", "nft", "unshare", "nsenter")))
    works = tools and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    assert works or os.environ.get("CI") != "true", "CI needs iproute2, nftables and CAP_SYS_ADMIN"
    return works


class Machine:
    def __init__(self, ip, ipv6, prefix):
        self.ip, self.ipv6, self.prefix = ip, ipv6, prefix
        self.paddock = [*prefix, *PADDOCK]

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True, timeout=DEADLINE_S)

    @contextmanager
    def cut_off(self, only=""):
        """Its packets vanish both ways, so no connection is told. `only` is a further nftables match."""
        rule = "chain {0} {{ type filter hook {0} priority 0; {1} eth0 {2} drop; }};"
        chains = (rule.format(hook, side, only) for hook, side in _HOOKS)
        self.run(f"nft 'table inet cut {{ {' '.join(chains)} }}'")
        try:
            yield
        finally:
            self.run("nft delete table inet cut")


_HOOKS = (("input", "iifname"), ("output", "oifname"))


@contextmanager
def machines(count):
    """This thread, and the threads and processes that it starts, are on the first machine."""
    if not can_isolate():
        yield [Machine("127.0.0.1", "::1", []) for _ in range(count)]
        return
    with ExitStack() as stack:
        made, pids = [], []
        for number in range(1, count + 1):
            holder = stack.enter_context(_holder())
            machine = Machine(f"10.77.0.{number}", f"fd77::{number}", ["nsenter", f"--net=/proc/{holder}/ns/net"])
            if made:
                made[0].run(f"ip link add h{number} type veth peer name eth0 netns {holder}")
                made[0].run(f"ip link set h{number} master eth0 up")
            else:
                machine.run("ip link add eth0 type bridge")
            machine.run(f"ip addr add {machine.ip}/24 dev eth0; ip link set eth0 up; ip link set lo up")
            machine.run(f"ip addr add {machine.ipv6}/64 dev eth0 nodad")
            made.append(machine)
            pids.append(holder)
        with _inside(pids[0]):
            yield made


@contextmanager
def loopback_alone():
    """This thread, and the threads and processes that it starts, can reach nothing but each other."""
    with _holder() as holder, _inside(holder):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=DEADLINE_S)
        yield


@contextmanager
def _inside(holder):
    with open("/proc/thread-self/ns/net") as original:
        with open(f"/proc/{holder}/ns/net") as other:
            assert _libc.setns(other.fileno(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert _libc.setns(original.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def _holder():
    """A process that keeps a new namespace alive until its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; exec cat"], **pipes) as process:
        process.stdout.readline()
        yield process.pid


def join_port(server):
    return int(wait_for(lambda: re.search(r"hosts can join at \S+:(\d+)\n", server.log), "--listen to open")[1])


class Joined:
    """`with Joined(machine, server, "HOST:PORT", **flags) as agent:` runs `paddock join`."""

    def __init__(self, machine, server, launcher, *, env=None, command=PADDOCK, **settings):
        self._command = [*machine.prefix, *command, "join", launcher, *flags(**settings)]
        self._env = os.environ | TOKEN | {"PADDOCK_TEST_CONTROL": str(server.control)} | (env or {})

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        guard = partial(die_with, os.getpid())
        self.process = subprocess.Popen(self._command, cwd=ROOT, env=self._env, stderr=self._log, preexec_fn=guard)
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        print(self.log)  # pytest shows it after a failure
        self._log.close()

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def wait_exit(self):
        return self.process.wait(DEADLINE_S)
