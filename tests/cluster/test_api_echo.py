"""`echo`, with the prompt's log-probabilities."""

import json

import pytest

from tests.cluster.harness import HTTP, Server, prompt


@pytest.fixture(scope="module")
def server():
    with Server(max_num_batched_tokens=48, max_num_seqs=8, spares=False) as each:
        yield each


def post(server, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
    return HTTP.post(f"{server.url}/v1/completions", json=body | fields).raise_for_status()


def test_an_answer_scores_the_same_as_a_prompt_even_when_it_is_cached(server):
    start = prompt(100)
    [answer] = post(server, start, max_tokens=40).json()["choices"]
    reply = post(server, start + answer["token_ids"], echo=True, max_tokens=0).json()
    [echo] = reply["choices"]
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert len(echo["logprobs"][name]) == 140 and echo["logprobs"][name][100:] == answer["logprobs"][name]
    assert echo["logprobs"]["token_logprobs"][0] is echo["logprobs"]["top_logprobs"][0] is None
    assert (echo["token_ids"], echo["finish_reason"], reply["usage"]["completion_tokens"]) == ([], "length", 0)


def test_the_prompt_comes_before_each_choice(server):
    prompts = ["Shipment 1: <|end|> ok", "a"]
    plain = post(server, prompts, n=2, max_tokens=3).json()["choices"]
    echoed = post(server, prompts, n=2, max_tokens=3, echo=True).json()["choices"]
    for index, (answer, choice) in enumerate(zip(plain, echoed, strict=True)):
        text, scores = prompts[index // 2], choice["logprobs"]
        assert choice["text"] == text + answer["text"]
        assert [
            text[start:end] for start, end in zip(scores["text_offset"][:-3], scores["text_offset"][1:], strict=False)
        ] == scores["tokens"][:-3]
    assert post(server, prompts[0], echo=True, max_tokens=0, logprobs=None).json()["choices"][0]["text"] == prompts[0]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_streams_chunks_add_up(server, max_tokens):
    [whole] = post(server, "Shipment 1:", echo=True, max_tokens=max_tokens).json()["choices"]
    lines = post(server, "Shipment 1:", echo=True, max_tokens=max_tokens, stream=True).iter_lines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values
