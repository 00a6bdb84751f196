"""Which blocks a new cluster finds in a store, and that its answers are the computed ones."""

import shutil

import pytest

from tests.cluster.harness import HASH_RUNNER, TINY, Server, assert_conforms, prompt, wait_for
from tests.stores.backends import FRAMED_BACKENDS, address, sdk_folder
from tests.stores.servers import mooncake_server, redis_server

__all__ = ["address", "mooncake_server", "redis_server", "sdk_folder"]

BLOCK = 64
PROMPT = prompt(3 * BLOCK + 20)
LONG_CASE_BLOCKS = 11  # in the only prompt of the reference that fills any


@pytest.fixture(autouse=True)
def private_weight_hashes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def serve(backend, url, model=TINY, **settings):
    return Server(model, kvcache_storage_backend=backend, kvcache_storage_url=url or None, spares=False, **settings)


def ask(server, tokens, *, cached, **fields):
    """The answer, once both counts agree on where its prompt came from."""
    before = server.total("computed_prompt_tokens")
    answer = server.ask(tokens, **fields)
    assert answer.cached_tokens == cached
    assert server.total("computed_prompt_tokens") - before == len(tokens) - cached
    return answer


def test_an_answer_from_stored_blocks_equals_the_computed_one(address):
    whole_blocks, salted = prompt(2 * BLOCK, seed=1), prompt(2 * BLOCK + 1, seed=2)
    sampled = {"temperature": 1.0, "seed": 7}
    with serve(*address) as first:
        computed = [
            ask(first, PROMPT, cached=0, max_tokens=BLOCK),
            ask(first, whole_blocks, cached=0, **sampled),
            ask(first, salted, cached=0, cache_salt="a"),
        ]
        next_turn = PROMPT + computed[0].token_ids
        computed.append(ask(first, next_turn, cached=0, cache_salt="only to compute it"))

    with serve(*address) as second:
        ask(second, PROMPT, cached=0, cache_salt="a")
        ask(second, salted, cached=0, cache_salt="b")
        ask(second, salted, cached=0)
        stored = [
            ask(second, PROMPT, cached=3 * BLOCK, max_tokens=1),
            ask(second, whole_blocks, cached=2 * BLOCK - 1, **sampled),
            ask(second, salted, cached=2 * BLOCK if address.backend in FRAMED_BACKENDS else 0, cache_salt="a"),
            ask(second, next_turn, cached=4 * BLOCK),  # The fourth block was filled by decoding.
        ]
        assert stored[1:] == computed[1:]
        assert second.ask(PROMPT, max_tokens=BLOCK) == computed[0]
        assert second.status()["cache_managers"][0]["store"] == {"backend": address.backend, "state": "up"}


def test_a_cluster_of_another_size_hits_and_conforms(tmp_path):
    with serve("file", tmp_path / "store") as one_rank:
        assert_conforms(one_rank.url, "tiny-llama")
        computed = one_rank.total("computed_prompt_tokens")
        wait_for(lambda: len(list((tmp_path / "store").glob("*.block"))) >= LONG_CASE_BLOCKS, "the writes")
        with serve("file", tmp_path / "store", tensor_parallel_size=2) as two_ranks:
            assert_conforms(two_ranks.url, "tiny-llama")
            assert two_ranks.total("computed_prompt_tokens") == computed - LONG_CASE_BLOCKS * BLOCK


@pytest.mark.parametrize("address", ["redis", "attention_store"], indirect=True)
def test_blocks_of_two_ranks_are_exact_wherever_they_hit(address):
    with serve(*address, runner=HASH_RUNNER, tensor_parallel_size=2) as writer:
        computed = ask(writer, PROMPT, cached=0)
    for ranks in (2, 1):
        hits = ranks == 2 or address.backend in FRAMED_BACKENDS
        with serve(*address, runner=HASH_RUNNER, tensor_parallel_size=ranks) as reader:
            assert ask(reader, PROMPT, cached=3 * BLOCK if hits else 0) == computed


def test_keys_follow_the_weights_and_not_their_folder(tmp_path):
    store, model = tmp_path / "store", shutil.copytree(TINY, tmp_path / "model")
    with serve("file", store, model, runner=HASH_RUNNER) as base:
        ask(base, PROMPT, cached=0)

    model = model.rename(tmp_path / "moved")
    with serve("file", store, model, runner=HASH_RUNNER) as moved:
        ask(moved, PROMPT, cached=3 * BLOCK)

    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    with serve("file", store, model, runner=HASH_RUNNER) as fine_tune:
        ask(fine_tune, PROMPT, cached=0)
