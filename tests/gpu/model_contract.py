"""The whole model in real clusters. The module that imports these tests gives the fixture `serve`.

`serve(model, **flags)` makes a `Server` on one device. On a card the order of sums depends on the batch, so an answer
is held against a fresh computation of its tokens, and not against another answer.
"""

import json
from functools import partial

import numpy as np
import pytest

from tests.cluster import vision
from tests.cluster.harness import (
    DATA,
    GATED_PADDLE_RUNNER,
    HTTP,
    TINY,
    assert_conforms,
    prompt,
    varied_requests,
    wait_for,
)
from tests.gpu.references import PLAIN_MODELS, SPECIAL_MODELS

MODELS = DATA / "models"
SIZES = {"block_size": 16, "max_model_len": 192}
ROUNDING = 0.15  # nats. Wrong KV moves a log-probability by whole nats.


def assert_sound(server, tokens, answer, length):
    """Each choice is whole, and has the log-probabilities that its tokens get as a prompt, which takes no cached KV."""
    for choice in answer.choices.values():
        assert len(choice["token_ids"]) == length
        body = {"prompt": tokens + choice["token_ids"], "echo": True, "max_tokens": 0, "logprobs": 0}
        (fresh,) = HTTP.post(f"{server.url}/v1/completions", json=body).raise_for_status().json()["choices"]
        expected = fresh["logprobs"]["token_logprobs"][len(tokens) :]
        np.testing.assert_allclose(choice["token_logprobs"], expected, rtol=0, atol=ROUNDING)


@pytest.mark.parametrize("name", PLAIN_MODELS + SPECIAL_MODELS)
def test_a_text_model_gives_its_reference_answers(serve, name):
    with serve(MODELS / name, num_gpu_blocks_override=80, max_model_len=4096, spares=False) as server:
        assert_conforms(server.url, name)
        assert_conforms(server.url, name)  # from the prefix cache
        assert server.total("restarts") == 0


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
def test_a_model_quantized_as_it_loads_decodes_as_it_prefills(serve, quantization):
    """The prompt that checks an answer is long enough for a GPU to widen the weights, which a decode step does not."""
    flags = {"quantization": quantization, "num_gpu_blocks_override": 200, "spares": False}
    with serve(MODELS / "tiny-gemma3", **flags, **SIZES) as server:
        prompts = [prompt(130 + seed, seed) for seed in range(12)]
        answers = server.ask_all([(each, {"max_tokens": 12}) for each in prompts])()
        for tokens, answer in zip(prompts, answers, strict=True):
            assert_sound(server, tokens, answer, 12)
        assert server.total("restarts") == 0


@pytest.mark.parametrize("name", ["tiny-paddleocr_vl", "tiny-smolvlm"])
def test_a_vision_model_gives_its_reference_answers(serve, name):
    with serve(MODELS / name, num_gpu_blocks_override=80, **vision.SETTINGS) as server:
        vision.assert_conforms(server, name)
        assert all(answer.cached_tokens for answer in vision.assert_conforms(server, name))


def test_images_the_prefix_cache_and_graphs_work_together_under_preemption(serve):
    start = partial(serve, MODELS / "tiny-paddleocr_vl", **vision.SETTINGS)
    with start(num_gpu_blocks_override=240, enable_prefix_caching=False, use_cudagraph=False) as plain:
        wanted = vision.ask_mixed(plain)[3:]
    with start(num_gpu_blocks_override=24) as server:
        answers = vision.ask_mixed(server)[3:]
        assert server.status()["requests"]["preemptions"] > 0 and server.total("restarts") == 0
    assert any(answer.cached_tokens for answer in answers)
    compared = 0
    for answer, twin in zip(answers, wanted, strict=True):
        same = np.cumprod(np.equal(answer.token_ids, twin.token_ids)).sum()  # After a near tie, they may part.
        np.testing.assert_allclose(answer.logprobs[:same], twin.logprobs[:same], rtol=0, atol=ROUNDING)
        compared += same
    assert compared >= 8 * len(answers)


def test_256_sequences_share_a_step(serve):
    prompts = [prompt(5 + seed % 9, seed) for seed in range(256)]
    flags = {"max_num_seqs": 256, "num_gpu_blocks_override": 800, "spares": False}
    with serve(TINY, runner=GATED_PADDLE_RUNNER, **flags, **SIZES) as server:
        with server.gate() as held:
            answers = server.ask_all([(each, {"max_tokens": 12}) for each in prompts])
            held()
            wait_for(lambda: server.total("running") == 256, "all to be placed")
        answers = answers()
        assert json.loads((server.control / "widest_step").read_text()) == 256
        for tokens, answer in zip(prompts, answers, strict=True):
            assert_sound(server, tokens, answer, 12)


def test_blocks_come_back_from_the_host_pool_and_from_the_store(serve, tmp_path):
    flags = {"num_gpu_blocks_override": 12, "num_cpu_blocks": 24, "spares": False}
    with serve(TINY, kvcache_storage_backend="file", kvcache_storage_url=tmp_path, **flags, **SIZES) as server:
        for tier, others in (("host", 2), ("store", 6)):  # enough to empty the card's pool, and then the host's
            tokens = prompt(100, seed=10 * others)
            server.ask(tokens)
            for seed in range(others):
                server.ask(prompt(100, seed=10 * others + seed + 1), max_tokens=2)
            again = server.ask(tokens)
            assert again.cached_tokens >= 96
            wait_for(partial(hit_tokens, server, tier), f"a hit in the {tier}")
            assert_sound(server, tokens, again, 24)


def hit_tokens(server, tier):
    return sum(each["hit_tokens"] for each in server.status()["tiers"] if each["tier"] == tier)


@pytest.fixture(scope="module")
def split(serve):
    flags = {"prefill": 1, "decode": 1, "min_remote_prefill_tokens": 1, "num_gpu_blocks_override": 100}
    with serve(TINY, runner=GATED_PADDLE_RUNNER, device_ids="0,0", max_restarts=20, **flags, **SIZES) as server:
        yield server


def test_one_card_runs_prefill_and_decode(split):
    requests = varied_requests(4, max_tokens=30)
    answers = split.ask_all(requests)()
    assert split.total("computed_prompt_tokens", "decode") == 0 < split.total("generated_tokens", "decode")
    for (tokens, _), answer in zip(requests, answers, strict=True):
        assert_sound(split, tokens, answer, 30)


@pytest.mark.parametrize(
    ("victim", "position"), [("prefill-0.0", 50), ("decode-0.0", 115), ("cache-prefill", 50), ("cache-decode", 115)]
)
def test_no_answer_suffers_from_a_kill(split, victim, position):
    requests = [(tokens, fields | {"cache_salt": victim}) for tokens, fields in varied_requests(4, max_tokens=30)]
    restarts = split.child(victim)["restarts"]
    with split.gate(position) as held:
        answers = split.ask_all(requests)
        held()
        split.kill(victim)
        answers = answers()
    split.wait_restarts(victim, restarts + 1)
    for (tokens, _), answer in zip(requests, answers, strict=True):
        assert_sound(split, tokens, answer, 30)
    split.wait_idle()
