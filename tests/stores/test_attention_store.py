"""The adapter for the AttentionStore SDK, against the double."""

import json
from dataclasses import replace

import pytest

from tests.stores.blocks import BLOCK_SIZE, FOUR_RANKS, ONE_RANK, TWO_RANKS, fill, make_run, read, write
from tests.stores.servers import wait_until


def clients(sdk_folder):
    return [json.loads(line) for line in (sdk_folder / "clients").read_text().splitlines()]


def test_each_rank_gets_one_client_even_while_the_sdk_is_not_ready(sdk_folder, connect, caplog):
    (sdk_folder / "error").write_text("cuda memory not ready")
    link, run = connect("attention_store", "", ranks=TWO_RANKS), make_run(2)
    assert (read(link, run), link.state) == (0, "down")
    assert "cuda memory not ready" in caplog.text
    (sdk_folder / "error").unlink()
    wait_until(lambda: write(link, run) and read(link, run) == 2)
    assert [client[3:] for client in clients(sdk_folder)] == [[0, 2, 4, 16, 2 * 1024], [1, 2, 4, 16, 1024]]


@pytest.mark.parametrize("other", [{"identity": b"fine-tune"}, {"ranks": TWO_RANKS}, {"layout": "f16"}])
def test_another_model_or_split_never_hits_whatever_the_environment_says(sdk_folder, connect, monkeypatch, other):
    for name in ("AS_NAMESPACE", "AS_POD_NAME", "AS_MODEL_VERSION"):
        monkeypatch.setenv(name, name.lower())
    fill(connect("attention_store", "", ranks=ONE_RANK), make_run(2))
    assert read(connect("attention_store", ""), make_run(2)) == 2
    assert read(connect("attention_store", "", **other), make_run(2)) == 0
    namespace, pod, version, *_ = clients(sdk_folder)[0]
    assert (namespace, pod) == ("as_namespace", "as_pod_name")
    assert version.startswith(f"as_model_version-{b'model'.hex()}-")


def test_a_block_needs_the_share_of_every_rank(sdk_folder, connect):
    fill(connect("attention_store", "", ranks=FOUR_RANKS), make_run(1))
    link, shards = connect("attention_store", "", ranks=FOUR_RANKS), list(sdk_folder.glob("*.shard"))
    assert len(shards) == 4
    for shard in shards:
        assert read(link, make_run(1)) == 1
        aside = shard.rename(shard.with_suffix(".aside"))
        assert read(link, make_run(1)) == 0
        aside.rename(shard)


@pytest.mark.parametrize(("first_image", "before"), [(0, 0), (2 * BLOCK_SIZE - 1, 1), (2 * BLOCK_SIZE, 2)])
def test_nothing_is_written_or_read_from_a_prompts_first_image_on(sdk_folder, connect, first_image, before):
    text = make_run(4)
    pictured = replace(text, first_image=first_image)
    fill(connect("attention_store", ""), pictured)
    assert len(list(sdk_folder.glob("*.shard"))) == before
    fill(connect("attention_store", ""), text)
    link = connect("attention_store", "")
    assert (read(link, text), read(link, pictured)) == (4, before)
    assert read(link, replace(make_run(1, first_block=3), first_image=first_image)) == 0
