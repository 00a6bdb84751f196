"""Drafts from a request's own text change no token and no log-probability."""

import json

import pytest

from tests.cluster.harness import DATA, Server, prompt, varied_requests
from tests.pictures import chat, noise, question, saved

SCHEMA = {"type": "array", "items": {"enum": ["dock", "gate"]}, "minItems": 12}
# A few favoured tokens make an answer repeat itself, so that some drafts are right and some are wrong.
FAVOURED = {"logit_bias": {"50": 9, "60": 9, "70": 8}, "max_tokens": 90}
REQUESTS = [
    *varied_requests(4, prompt_len=40),
    (prompt(30, seed=1), FAVOURED),
    (prompt(30, seed=2), FAVOURED | {"temperature": 0.7, "seed": 1, "top_p": 0.9, "frequency_penalty": 0.02}),
    (prompt(30, seed=3), FAVOURED | {"temperature": 0.3, "seed": 2, "stop": ["PPPPPP", "ZZZZZZ"]}),
    (prompt(30, seed=4), {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}),
]
SETTINGS = {"block_size": 16, "max_model_len": 256, "runner": "tests.cluster.gated_paddle:GatedPaddleRunner"}


def config(method):
    return json.dumps({"method": method})


def drafts(server):
    counts = server.status()["requests"]
    return counts["kept_draft_tokens"], counts["draft_tokens"]


def ask_in_pairs(server):
    """Few at a time, since a full batch has no drafts."""
    return [answer for first in range(0, len(REQUESTS), 2) for answer in server.ask_all(REQUESTS[first : first + 2])()]


@pytest.mark.parametrize(
    ("model", "layout", "victim"),
    [
        ("tiny-gemma3", {"num_gpu_blocks_override": 16}, "mixed-0.0"),  # windows, and a pool that preempts
        pytest.param(
            "tiny-qwen3_moe",
            {"prefill": 1, "decode": 1},
            "decode-0.0",
            marks=pytest.mark.heavy,
        ),
        pytest.param("tiny-llama", {"tensor_parallel_size": 2}, "mixed-0.1", marks=pytest.mark.heavy),
    ],
)
def test_answers_are_equal_with_drafts_and_through_a_kill(model, layout, victim):
    folder = DATA / "models" / model
    with Server(folder, speculative_config=config("none"), spares=False, **SETTINGS, **layout) as server:
        expected = ask_in_pairs(server)
        assert drafts(server) == (0, 0)
    with Server(folder, speculative_config=config("ngram"), **SETTINGS, **layout) as server:
        assert ask_in_pairs(server) == expected
        assert 0 < drafts(server)[0] < drafts(server)[1]
        with server.gate(80) as held:
            answers = server.ask_all(REQUESTS[4:])
            held()
            server.kill(victim)
        assert answers() == expected[4:]
        assert server.ask_all(REQUESTS)() == expected  # from blocks that were published while drafting
        server.wait_idle()


@pytest.mark.heavy
def test_answers_about_an_image_are_equal_by_default_on_quantized_weights():
    def answer_and_drafts(**settings):
        with Server(DATA / "models" / "tiny-paddleocr_vl", quantization="wint4", spares=False, **settings) as server:
            return chat(server, question(saved(noise(224, 112, 0)), "What is it?"), **FAVOURED), drafts(server)

    (expected, none), (answer, (kept, _)) = answer_and_drafts(speculative_config=config("none")), answer_and_drafts()
    assert answer == expected and none == (0, 0) and kept
