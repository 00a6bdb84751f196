"""A real vision model: against its reference, and with the prefix cache and captured graphs on together."""

import json
from functools import partial

import pytest

from tests.cluster.harness import DATA, Server, in_background, varied_requests
from tests.pictures import chat, noise, question, saved

MODEL = DATA / "models/tiny-paddleocr_vl"
SETTINGS = {"block_size": 16, "max_model_len": 320, "max_num_batched_tokens": 48, "max_num_seqs": 12, "spares": False}


def assert_conforms(server):
    """Returns the answers. A near tie may flip, and ends a case."""
    answers, errors = [], []
    for case in json.loads((DATA / "tiny-paddleocr_vl.json").read_bytes())["cases"]:
        parts = [part.get("text") or (DATA / part["file"]).read_bytes() for part in case["messages"][0]["content"]]
        answers.append(answer := chat(server, question(*parts), max_tokens=len(case["token_ids"])))
        assert answer.prompt_token_ids == case["prompt_token_ids"], case["name"]
        for token, logprob, wanted, top in zip(
            answer.token_ids, answer.logprobs, case["token_ids"], map(dict, case["top5"]), strict=True
        ):
            assert token in top and top[wanted] - top[token] <= 0.25, case["name"]
            errors.append(abs(logprob - top[token]))
            if token != wanted:
                break
    assert max(errors) <= 0.25 and sum(errors) / len(errors) <= 0.06
    return answers


def ask_mixed(server):
    pages = [saved(noise(*size, seed)) for seed, size in enumerate([(224, 112), (224, 112), (84, 252)])]
    calls = [partial(server.ask, prompt, **fields) for prompt, fields in varied_requests(3, 30, 50)]
    for index in range(8):
        parts = [pages[index % 3], f"Question {index}", *pages[: index // 4]]
        calls.append(partial(chat, server, question(*parts), max_tokens=50, temperature=index % 2, seed=index))
    return [future.result(240) for future in [in_background(call) for call in calls]]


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
