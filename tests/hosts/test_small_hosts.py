"""Hosts that join with a shared card, smaller than the launcher's, on doubles and on loopback."""

from launcher.settings.rules import CONTEXT_BYTES
from tests.cluster.harness import HTTP, Server, prompt, wait_for
from tests.cluster.test_hangup import rotate, terminal
from tests.doubles.cards import card_environment
from tests.doubles.nvml import nvml_environment
from tests.hosts.network import TOKEN, Joined, Machine, join_port
from tests.pools.cluster_contract import SIZE, greedy

HERE = Machine("127.0.0.1", "::1", [])
SMALL_CARD = CONTEXT_BYTES + (2 << 20) + 2 * 100 * 1024  # a cache manager, two workers' steps, and 100 blocks for each


def one_card(size=8 << 30):
    return card_environment("gpu", 1, size) | nvml_environment(1)


def test_a_small_host_sets_the_length_and_leaves_when_its_terminal_closes(tmp_path):
    settings = {"device": "gpu", "runner": "tests.pools.card_runner:CardRunner", "use_cudagraph": False}
    layout = {"listen": "127.0.0.1:0", "nnodes": 2, "data_parallel_size": 3, "spares": False, "block_size": SIZE}
    with terminal() as (command, close), Server(env=TOKEN | one_card(), wait=False, **settings, **layout) as server:
        wait_for(lambda: "waiting for 1 more host" in server.log)
        joining = HERE, server, f"127.0.0.1:{join_port(server)}"
        own = {"device_ids": "0,0", "name": "small", "log_dir": tmp_path}
        with Joined(*joining, env=one_card(SMALL_CARD), command=command, **own) as agent:
            server.wait_started()
            assert HTTP.get(f"{server.url}/v1/models").json()["data"][0]["max_model_len"] == 90 * SIZE
            rotate(agent.process, tmp_path)
            assert [each["device"] for each in server.status()["workers"] if each["node"] == "small"] == ["gpu:0"] * 2
            with Joined(*joining, env=one_card(), device_ids="0,0"):
                wait_for(lambda: len(server.status()["workers"]) == 5, "a late host's two workers")
                server.wait_state("ready")
                close()
                assert agent.wait_exit() == 0 and "the terminal has gone" in agent.log
                assert server.ask(prompt(50)).token_ids == greedy(prompt(50))
