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

from tests.cluster.harness import (
    DEADLINE_S,
    HASH_RUNNER,
    ROOT,
    RequestFailed,
    Server,
    is_alive,
    varied_requests,
    wait_for,
)
from tests.doubles import card_memory
from tests.doubles.cards import card_environment
from tests.hosts.network import can_isolate, machines

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not can_isolate(), reason="Ray runs in network namespaces")]
# Hosts do not share Ray's folder, from which a driver reads its node's address.
OWN_FOLDER = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs none "$RAY_TMPDIR"; exec "$@"', "sh"]
LEFTOVERS = """
import ray, sys
ray.init(sys.argv[1])
groups = [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]
print(int(ray.available_resources().get("CPU", 0)), len(groups), len(ray.util.list_named_actors(all_namespaces=True)))
"""


def leftovers(address, environment):
    """Ray's free CPUs, placement groups and named actors."""
    printed = subprocess.check_output([sys.executable, "-c", LEFTOVERS, address], env=environment, timeout=DEADLINE_S)
    return list(map(int, printed.split()[-3:]))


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
        wait_for(lambda: leftovers(address, environment) == [2, 0, 0], "Ray to be left as it was")


def test_rays_hosts_outlive_the_first_launcher_but_not_for_ever():
    with machines(2) as (head, second), ExitStack() as stack:
        address, folder = f"{head.ip}:6379", stack.enter_context(tempfile.TemporaryDirectory())
        quiet, front = ray_environment(folder), Server()  # It steers the runners, and calls a Ray host's front end.
        front.url = f"http://{second.ip}:8001"
        environment = os.environ | quiet | {"PADDOCK_TEST_CONTROL": str(front.control)}
        words = "--head", "--port=6379", "--include-dashboard=false", "--num-cpus=0"
        stack.enter_context(ray_node(head, environment, *words))
        stack.enter_context(ray_node(second, environment, f"--address={address}"))

        def serve(**changes):
            settings = {"runner": HASH_RUNNER, "host": "0.0.0.0", "ray_http_port": 8001} | changes
            return stack.enter_context(Server(wait=False, env=quiet, ray_address=address, spares=False, **settings))

        def pids(server):
            server.wait_started()
            server.wait_state("ready")
            status = server.status()
            processes = status["workers"] + status["cache_managers"] + status["front_ends"]
            return {each["pid"] for each in processes if each["node"] == "ray-0"}

        kept = pids(server := serve())
        answers = front.ask_all(varied_requests(4))()
        assert len(kept) == 3

        twin = serve()  # It must not take a running cluster's hosts.
        assert twin.wait_exit() == 2 and "the nodes have none free" in twin.log

        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
            with front.gate(130) as held:
                results = front.ask_all(varied_requests(4))
                held()
                (old := server).process.send_signal(number)
                if number != signal.SIGSTOP:
                    old.wait_exit()
            server = serve()  # It listens on another port.
            assert results() == answers and pids(server) == kept
        old.process.send_signal(signal.SIGCONT)
        assert old.wait_exit() == 1 and "has taken over this one's hosts" in old.log
        assert front.ask_all(varied_requests(4))() == answers and pids(server) == kept

        server.process.kill()
        others = pids(server := serve(startup_timeout=45))
        assert not any(map(is_alive, kept)) and leftovers(address, environment) == [0, 1, 1]

        with front.gate(130) as held:
            results = front.ask_all(varied_requests(1))
            held()
            server.process.kill()
            server.wait_exit()
        with pytest.raises(RequestFailed, match="away for --startup-timeout"):
            results()
        wait_for(lambda: leftovers(address, environment) == [1, 0, 0], "Ray to be left as it was")
        assert not any(map(is_alive, others))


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
