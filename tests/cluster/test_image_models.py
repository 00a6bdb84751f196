"""A real vision model: against its reference, and with the prefix cache and captured graphs on together."""

import pytest

from tests.cluster.harness import DATA, Server
from tests.cluster.vision import SETTINGS, ask_mixed, assert_conforms

MODEL = DATA / "models/tiny-paddleocr_vl"


@pytest.fixture(scope="module")
def all_on():
    runner = "tests.cluster.replayer:ReplayingRunner"
    with Server(MODEL, runner=runner, use_cudagraph=True, num_gpu_blocks_override=24, **SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def all_off():
    with Server(MODEL, prefill=1, decode=1, enable_prefix_caching=False, use_cudagraph=False, **SETTINGS) as server:
        yield server


def test_it_conforms_cold_and_from_the_cache(all_on):
    cold, cached = assert_conforms(all_on), assert_conforms(all_on)
    assert cached == cold
    assert [answer.cached_tokens for answer in cold] == [0, 0, 0, 64]  # The last starts with the first's image.
    assert all(answer.cached_tokens >= 64 for answer in cached)


def test_it_conforms_through_prefill_and_decode(all_off):
    assert_conforms(all_off)
    assert all_off.total("computed_prompt_tokens", "decode") == 0


def test_images_the_cache_and_graphs_together_under_preemption_change_no_answer(all_on, all_off):
    wanted, answers = ask_mixed(all_off), ask_mixed(all_on)
    assert answers == wanted
    assert any(answer.cached_tokens for answer in answers) and not any(answer.cached_tokens for answer in wanted)
    assert all_on.status()["requests"]["preemptions"] > 0 and all_on.log.count("replayed a graph") > 1
    assert all_on.total("restarts") == 0
    all_on.wait_idle()
