"""Hosts with caches of their own, and a branch that moves between their starts."""

import json

from tests.cluster.harness import HASH_RUNNER, HTTP, TINY, Server, wait_for
from tests.hosts.network import TOKEN, Joined, Machine, join_port
from tests.hub_server import NAME, Hub, files_of


def test_a_host_joins_with_the_launchers_commit_and_a_chat_is_served(tmp_path):
    files = files_of(TINY)
    with Hub() as hub:

        def host(name):
            return TOKEN | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / name), "HF_HUB_OFFLINE": "0"}

        commit = hub.push(files)
        with Server(NAME, env=host("first"), listen="127.0.0.1:0", runner=HASH_RUNNER, spares=False) as server:
            hub.push(files | {"config.json": json.dumps(json.loads(files["config.json"]) | {"new": 1}).encode()})
            here, launcher = Machine("127.0.0.1", "::1", []), f"127.0.0.1:{join_port(server)}"
            with Joined(here, server, launcher, env=host("second")) as agent:
                wait_for(lambda: "joined the cluster" in agent.log or agent.process.poll(), "the host's offer")
                assert f"is at commit {commit}" in agent.log and len(server.status()["hosts"]) == 2
            body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
            assert HTTP.post(f"{server.url}/v1/chat/completions", json=body).status_code == 200
