"""A whole cluster on cards. The module that imports these tests gives the fixture `server`, made with `on_cards`."""

from types import SimpleNamespace

import numpy as np

from tests.cluster.harness import Server, prompt
from tests.cluster.runners import Hash

SIZE = 16


def on_cards(count, folder, env=None):
    """With two cards, every request is handed from one to the other."""
    layout = {"prefill": 1, "decode": 1, "min_remote_prefill_tokens": 1} if count > 1 else {}
    sizes = {"block_size": SIZE, "max_model_len": 160, "num_gpu_blocks_override": 12, "num_cpu_blocks": 24}
    store = {"kvcache_storage_backend": "file", "kvcache_storage_url": folder}
    return Server(device="gpu", runner="tests.pools.card_runner:CardRunner", env=env, **layout, **sizes, **store)


def greedy(tokens, count=24):
    """What the same model answers in this process, with no cluster, no cache and no copy."""
    group = SimpleNamespace(rank=0, size=1, all_reduce=lambda values: None)
    model = Hash(SimpleNamespace(group=group, block_size=SIZE, config={"vocab_size": 384}, progress=lambda: None))
    model.attach(np.zeros(model.kv_shape.pool_shape(16, SIZE), np.uint8))
    tokens = list(tokens)
    for _ in range(count):
        rows = {"tokens": np.array(tokens), "positions": np.arange(len(tokens)), "starts": [0, len(tokens)]}
        batch = SimpleNamespace(**rows, block_tables=np.arange(16)[None], logit_rows=np.array([len(tokens) - 1]))
        tokens.append(int(model.forward(batch)[0].argmax()))
    return tokens[-count:]


def test_a_killed_workers_kv_survives_on_the_card(server):
    tokens, before = prompt(100, seed=1), server.total("computed_prompt_tokens")
    with server.gate(110) as held:
        answers, pid = server.ask_all([(tokens, {})]), held()
        (name,) = [worker["name"] for worker in server.status()["workers"] if worker["pid"] == pid]
        server.kill(name)
        assert answers()[0].token_ids == greedy(tokens)
    server.wait_restarts(name, 1)
    assert 100 <= server.total("computed_prompt_tokens") - before <= 102
    assert all(pool["device"].startswith("gpu") for pool in server.pools() if pool["tier"] == "device")


def test_blocks_come_back_to_the_card_from_the_host_pool_and_from_the_store(server):
    for others in (2, 6):  # enough to empty the card's pool, and then the host's
        tokens = prompt(100, seed=10 * others)
        server.ask(tokens)
        for seed in range(others):
            server.ask(prompt(100, seed=10 * others + seed + 1), max_tokens=1)
            server.ask(prompt(100, seed=10 * others + seed + 1), max_tokens=2)
        again = server.ask(tokens)
        assert again.cached_tokens >= 96
        assert again.token_ids == greedy(tokens)
