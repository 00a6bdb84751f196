"""A bad store, under load: no request fails and no answer changes. The runner's logits depend on every byte of KV."""

import shutil
from contextlib import contextmanager
from itertools import count
from threading import Event

import numpy as np
import psutil
import pytest

from cache_manager.stores.file import SCRATCH_FILE
from tests.cluster.harness import HASH_RUNNER, TINY, Server, in_background, paddock, prompt, wait_for
from tests.stores.backends import FAULTY
from tests.stores.blocks import DAMAGE
from tests.stores.servers import PASSWORD, mooncake_server, redis_server

__all__ = ["mooncake_server", "redis_server"]

BLOCK = 64
STORED_TOKENS = 6 * BLOCK
REQUESTS = [(prompt(STORED_TOKENS + 5, seed=i), {"temperature": 1.0, "seed": i}) for i in range(8)]
FRESH_SEEDS = count(1000)


@pytest.fixture(autouse=True)
def private_weight_hashes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def computed():
    with Server(runner=HASH_RUNNER, spares=False) as server:
        return server.ask_all(REQUESTS)()


def serve(backend, url):
    """Its pool is small enough for one long prompt to evict everything."""
    return Server(
        runner=HASH_RUNNER,
        kvcache_storage_backend=backend,
        kvcache_storage_url=url,
        num_gpu_blocks_override=28,
        max_model_len=28 * BLOCK,
    )


def wait_store(server, state):
    wait_for(lambda: server.status()["cache_managers"][0]["store"]["state"] == state, f"the store to be {state}")


def cached_tokens(server, computed):
    """Of each request, once the pool has forgotten them all. Every answer must be the computed one."""
    server.ask(prompt(27 * BLOCK + 1, seed=next(FRESH_SEEDS)), max_tokens=1)
    answers = server.ask_all(REQUESTS)()
    assert answers == computed
    return [answer.cached_tokens for answer in answers]


def wait_all_hit(server, computed):
    wait_for(lambda: cached_tokens(server, computed) == [STORED_TOKENS] * len(REQUESTS), "hits from the store")


@contextmanager
def load(server, computed):
    """Requests go on throughout the block, and for one round after it."""
    stop = Event()

    def keep_asking():
        while not stop.is_set():
            cached_tokens(server, computed)
        cached_tokens(server, computed)

    asking = in_background(keep_asking)
    try:
        yield
    finally:
        stop.set()
    asking.result(120)
    server.wait_idle()
    assert server.status()["cache_managers"][0]["restarts"] == 0


def test_damaged_blocks_are_misses_and_are_repaired(tmp_path, computed):
    store = tmp_path / "store"
    with serve("file", store) as writer:
        writer.ask_all(REQUESTS)()
    paths = list(store.glob("*.block"))
    assert len(paths) == 6 * len(REQUESTS)
    intact = {path: path.read_bytes() for path in paths}

    with serve("file", store) as server:
        for name, damage in [("missing", None), *DAMAGE.items()]:
            assert cached_tokens(server, computed) == [STORED_TOKENS] * len(REQUESTS)
            for path in paths:
                path.unlink()
                if damage:
                    path.write_bytes(damage(np.frombuffer(intact[path], np.uint8)))
            assert cached_tokens(server, computed) == [0] * len(REQUESTS), name
            wait_for(lambda: all(path.exists() and path.read_bytes() == intact[path] for path in paths), "the repair")
        assert "is down" not in server.log


@pytest.mark.parametrize("backend", ["redis", "mooncake"])
def test_a_server_hangs_dies_and_returns(request, backend, computed):
    store = request.getfixturevalue(f"{backend}_server")
    store.kill()
    with serve(backend, store.url) as server:
        with load(server, computed):
            wait_store(server, "down")
            store.start()
            wait_store(server, "up")
        for fail, heal in [(store.pause, store.resume), (store.kill, store.start)]:
            with load(server, computed):
                fail()
                wait_store(server, "down")
            assert cached_tokens(server, computed) == [0] * len(REQUESTS)
            heal()
            wait_store(server, "up")
            wait_all_hit(server, computed)


def test_a_store_trickles_and_recovers(tmp_path, computed):
    with serve(FAULTY, tmp_path) as server:
        wait_all_hit(server, computed)
        with load(server, computed):
            (tmp_path / "trickle").write_text("0.6")
            wait_store(server, "down")
        (tmp_path / "trickle").unlink()
        wait_all_hit(server, computed)


def test_a_folder_is_deleted_under_load(tmp_path, computed):
    with serve("file", tmp_path / "store") as server:
        wait_all_hit(server, computed)
        with load(server, computed):
            shutil.rmtree((tmp_path / "store").rename(tmp_path / "deleted"))
        wait_all_hit(server, computed)


def test_a_cache_manager_dies_in_mid_write(tmp_path, computed):
    with serve(FAULTY, tmp_path) as server:
        manager = server.status()["cache_managers"][0]["name"]
        (tmp_path / "die").touch()
        assert server.ask_all(REQUESTS)() == computed
        server.wait_restarts(manager, 1)
        assert "SIGXFSZ" in server.log
        wait_all_hit(server, computed)
    assert len({path.stat().st_size for path in tmp_path.glob("*.block")}) == 1
    assert not (tmp_path / SCRATCH_FILE).exists()


def test_the_password_is_shown_nowhere(redis_server, tmp_path):
    settings = ["--kvcache-storage-backend=redis", f"--kvcache-storage-url={redis_server.url}"]
    shown = {}
    for extra, status in [([], 0), (["--json"], 0), ([f"{settings[1]}?colour=red"], 2)]:
        result = paddock("serve", TINY, "--dry-run", *settings, *extra)
        assert result.returncode == status, result.stderr
        shown[f"dry run {len(shown)}"] = result.stdout + result.stderr

    with serve("redis", redis_server.url) as server:
        wait_store(server, "up")
        redis_server.kill()
        wait_store(server, "down")
        shown |= {"log": server.log, "status": str(server.status()), "status command": server.run("status").stdout}
        launcher = psutil.Process(server.process.pid)
        shown |= {f"title of {each.pid}": " ".join(each.cmdline()) for each in [launcher, *launcher.children(True)]}
    assert "redis://:***@127.0.0.1" in shown["log"]
    assert [place for place, text in shown.items() if PASSWORD in text] == []
