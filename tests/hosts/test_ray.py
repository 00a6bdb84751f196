import os
import secrets
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.cluster.harness import HASH_RUNNER, ROOT, Server, is_alive, varied_requests, wait_for
from tests.doubles import card_memory
from tests.doubles.cards import card_environment
from tests.hosts.network import can_isolate, machines

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not can_isolate(), reason="Ray runs in network namespaces")]
# Hosts do not share Ray's folder, from which a driver reads its node's address.
OWN_FOLDER = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs none "$RAY_TMPDIR"; exec "$@"', "sh"]
FREE_CPUS = "import ray, sys; ray.init(sys.argv[1]); print(ray.available_resources().get('CPU'))"


def ray_environment(folder):
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "PYTHONUNBUFFERED": "1"}
    return quiet | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextmanager
def ray_node(machine, environment, *words):
    """Yields a function that kills the node, with everything on it."""
    command = [*machine.prefix, *([] if "--head" in words else OWN_FOLDER), f"{sysconfig.get_path('scripts')}/ray"]
    command += ["start", "--block", "--num-cpus=1", *words]
    command += [f"--node-ip-address={machine.ip}", "--disable-usage-stats", "--object-store-memory=80000000"]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)

        def kill():
            for each in [*process.children(recursive=True), process] if process.poll() is None else []:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGKILL)
            process.wait()

        def has_started():
            with open(log.name) as file:
                text = file.read()
            assert process.poll() is None, text
            return "Ray runtime started" in text

        try:
            wait_for(has_started, "Ray to start")
            yield kill
        finally:
            kill()


def test_ray_places_the_hosts_and_replaces_a_lost_node():
    with machines(3) as (head, second, third), ExitStack() as stack:
        address, folder = f"{head.ip}:6379", stack.enter_context(tempfile.TemporaryDirectory())
        quiet = ray_environment(folder)
        server = Server(wait=False, env=quiet, ray_address=address, runner=HASH_RUNNER, prefill=1, decode=1)
        environment = os.environ | quiet | {"PADDOCK_TEST_CONTROL": str(server.control)}
        stack.enter_context(ray_node(head, environment, "--head", "--port=6379", "--include-dashboard=false"))
        kill_second = stack.enter_context(ray_node(second, environment, f"--address={address}"))
        stack.enter_context(server).wait_started()
        assert {host["address"] for host in server.status()["hosts"][1:]} == {head.ip, second.ip}
        answers = server.ask_all(varied_requests(8))()
        assert server.total("computed_prompt_tokens", "decode") == 0

        salted = [(tokens, fields | {"cache_salt": "anew"}) for tokens, fields in varied_requests(8)]
        with server.gate(130) as held:
            results = server.ask_all(salted)
            held()
            kill_second()
            server.wait_state("degraded")
        assert results() == answers

        stack.enter_context(ray_node(third, environment, f"--address={address}"))
        server.wait_state("ready")
        assert {host["address"] for host in server.status()["hosts"][1:]} == {head.ip, third.ip}
        assert server.ask_all(varied_requests(8))() == answers

        pids = [each["pid"] for each in server.status()["workers"] + server.status()["cache_managers"]]
        assert server.run("stop").returncode == server.wait_exit() == 0
        wait_for(lambda: not any(map(is_alive, pids)), "the workers to end")
        count = [sys.executable, "-c", FREE_CPUS, address]
        wait_for(lambda: subprocess.check_output(count, env=environment).split()[-1] == b"2.0", "Ray's CPUs to be free")


def test_an_agent_takes_the_xpu_that_no_other_job_holds():
    with machines(1) as (head,), tempfile.TemporaryDirectory() as folder:
        cards = ray_environment(folder) | card_environment("xpu")
        taken = card_memory.allocate(0, 2 << 30, cards)
        runner = "tests.pools.card_runner:CardRunner"
        server = Server(env=cards, ray_address=f"{head.ip}:6379", device="xpu", runner=runner, spares=False)
        environment = os.environ | cards | {"PADDOCK_TEST_CONTROL": str(server.control)}
        words = "--head", "--port=6379", "--include-dashboard=false", '--resources={"XPU": 2}'
        with ray_node(head, environment, *words), server:
            assert server.ask([10, 11, 12]).token_ids
            assert card_memory.used_bytes(0, cards) == taken.bytes.size and card_memory.used_bytes(1, cards)
