"""Each pool and each store connection exists once for its role, as seen from outside Paddock."""

import itertools
import os
import re
from pathlib import Path

import pytest

from tests.cluster.harness import HASH_RUNNER, HTTP, RequestFailed, Server, prompt, varied_requests, wait_for
from tests.cluster.runners import NAN_TOKEN
from tests.stores.servers import redis_server  # noqa: F401


def owned_pools(pid):
    """The name of each KV memfd that the process holds a descriptor of, by inode."""
    pools = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if found := re.search(r"paddock-kv-(\S+)", os.readlink(link)):
                pools.append((found[1], link.stat().st_ino))
        except FileNotFoundError:
            continue
    return pools


def mapped_pools(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {(found[1], int(line.split()[4])) for line in lines if (found := re.search(r"paddock-kv-(\S+)", line))}


def count_pools(server, host_pool, draft_model=False):
    status, everything = server.status(), {}
    for manager in status["cache_managers"]:
        role, owned = manager["role"], owned_pools(manager["pid"])
        workers = [worker for worker in status["workers"] if worker["role"] == role]
        names = {worker["name"]: [worker["name"]] for worker in workers}
        for worker in workers:
            if draft_model and role != "prefill" and worker["rank"] == 0:
                names[worker["name"]].append(f"{worker['replica']}.draft")
        wanted = [*itertools.chain(*names.values()), *[f"{role}-host"] * host_pool]
        assert sorted(name for name, _ in owned) == sorted(wanted)
        everything |= dict(owned)
        for worker in workers:
            assert mapped_pools(worker["pid"]) == {(name, everything[name]) for name in names[worker["name"]]}
            assert owned_pools(worker["pid"]) == []
    for other in [status["launcher"], status["controller"], *status["front_ends"], *status["spares"]]:
        assert not owned_pools(other["pid"]) and not mapped_pools(other["pid"])
    return everything


def matrix():
    """Half of it runs by default, and has every combination of any three of the four."""
    for case in itertools.product([["mixed"], ["decode", "prefill"]], [False, True], [False, True], [1, 2]):
        roles, host_pool, store, ranks = case
        yield pytest.param(*case, marks=[pytest.mark.heavy] if (len(roles) + host_pool + store + ranks) % 2 else [])


@pytest.mark.parametrize(("roles", "host_pool", "store", "ranks"), list(matrix()), ids=str)
def test_the_matrix(request, roles, host_pool, store, ranks):
    """With one replica of each role, and then with two."""
    counts = ["data_parallel_size" if role == "mixed" else role for role in roles]
    settings = dict.fromkeys(counts, 1) | {"device_ids": ",".join(map(str, range(2 * len(roles) * ranks)))}
    if store:
        redis = request.getfixturevalue("redis_server")
        settings |= {"kvcache_storage_backend": "redis", "kvcache_storage_url": redis.url}
    settings |= {"tensor_parallel_size": ranks, "num_cpu_blocks": 16 * host_pool, "spares": False}

    def look():
        server.ask_all(varied_requests(4, max_tokens=4))()
        if store:
            assert sorted(wait_for(redis.client_names, "connections")) == [f"paddock-{role}" for role in roles]
        return count_pools(server, host_pool)

    with Server(runner=HASH_RUNNER, **settings) as server:
        for replicas in (1, 2):
            HTTP.post(f"{server.url}/v1/cluster/scale", json=dict.fromkeys(counts, replicas)).raise_for_status()
            before = look()
            assert len(before) == len(roles) * (replicas * ranks + host_pool)
            victims = {name: server.child(name)["restarts"] for name in (f"{role}-0.{ranks - 1}" for role in roles)}
            for victim in victims:
                server.kill(victim)
            for victim, restarts in victims.items():
                server.wait_restarts(victim, restarts + 1)
            assert look() == before
            server.wait_idle()


def test_with_the_real_model_after_load_aborts_and_errors():
    with Server(data_parallel_size=2) as server:
        server.ask_all(varied_requests(16))()
        for seed in range(4):
            with server.stream(prompt(100, seed), max_tokens=3000) as response:
                next(response.iter_lines())
        with pytest.raises(RequestFailed, match="400"):
            server.ask([NAN_TOKEN + 1000])
        server.wait_idle()
        assert len(count_pools(server, host_pool=False)) == 2


def test_a_manager_unmaps_a_dead_peers_pools():
    with Server(runner=HASH_RUNNER, prefill=1, decode=1) as server:
        decode = server.child("cache-decode")["pid"]
        (old,) = owned_pools(server.child("cache-prefill")["pid"])
        wait_for(lambda: old in mapped_pools(decode), "the peer's pool to be mapped")
        server.ask(prompt(200))
        server.kill("cache-prefill")
        server.wait_restarts("cache-prefill", 1)
        wait_for(lambda: old not in mapped_pools(decode), "the dead peer's pool to be unmapped")
