"""Answers from a real cluster, as the official client sees them."""

import json

import openai
import pytest

from launcher import Cluster
from tests.cluster.harness import DATA, HTTP, TINY

REFERENCE = json.loads((DATA / "tiny-llama.json").read_text(encoding="utf-8"))["cases"][0]
VOCAB = json.loads((TINY / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
HELLO = [{"role": "user", "content": "Where is shipment 7?"}]
END = 2

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai client's word on /v1/completions


@pytest.fixture(scope="module")
def client():
    with (
        Cluster(TINY, served_model_name="org/tiny", max_model_len=256, spares=False) as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0, timeout=60) as client,
    ):
        yield client


def complete(client, prompt="Shipment 1:", stream=False, **fields):
    extra = {"return_token_ids": True, "ignore_eos": True, **fields}
    return client.completions.create(model="org/tiny", prompt=prompt, stream=stream, extra_body=extra)


def chat(client, messages=HELLO, stream=False, **fields):
    extra = {"return_token_ids": True, "ignore_eos": True, **fields}
    return client.chat.completions.create(model="org/tiny", messages=messages, stream=stream, extra_body=extra)


def only(*spellings):
    """A `logit_bias` that leaves the model just these tokens."""
    return {VOCAB[spelling]: 100 for spelling in spellings}


def test_models(client):
    [model] = client.models.list().data
    assert (model.id, model.max_model_len) == ("org/tiny", 256)
    assert client.models.retrieve("org/tiny") == model
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.completions.create(model="another", prompt="a")


def test_a_greedy_completion_is_the_references(client):
    reply = complete(client, REFERENCE["prompt"], temperature=0, max_tokens=4, logprobs=3)
    [choice] = reply.choices
    assert (choice.prompt_token_ids, choice.token_ids) == (REFERENCE["prompt_token_ids"], REFERENCE["token_ids"][:4])
    assert choice.logprobs.token_logprobs == pytest.approx([top[0][1] for top in REFERENCE["top5"][:4]], abs=0.25)
    for token, top in zip(choice.logprobs.tokens, choice.logprobs.top_logprobs, strict=True):
        assert (len(top), max(top, key=top.get)) == (3, token)
    assert (reply.object, choice.finish_reason) == ("text_completion", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 4, 7)


def test_a_completions_stream_adds_up_to_its_reply(client):
    fields = {"prompt": ["Shipment 1:", "crates"], "n": 2, "seed": 5, "max_tokens": 40, "logprobs": 2}
    whole = complete(client, **fields)
    *chunks, last = complete(client, stream=True, stream_options={"include_usage": True}, **fields)

    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        for column, values in choice.logprobs.to_dict().items():
            assert [value for part in parts for value in getattr(part.logprobs, column)] == values
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert parts[0].prompt_token_ids == choice.prompt_token_ids
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == sum(len(choice.prompt_token_ids) for choice in whole.choices[::2])
    assert whole.usage.completion_tokens == 160
    assert {chunk.id for chunk in chunks} == {last.id} != {whole.id}


def test_a_chats_stream_adds_up_to_its_reply_in_the_clients_own_helper(client):
    fields = {"model": "org/tiny", "messages": HELLO, "n": 8, "seed": 5, "logprobs": True, "top_logprobs": 2}
    fields |= {"max_completion_tokens": 30, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def essence(reply):
        return [
            (c.index, c.message.role, c.message.content, c.logprobs.content, c.finish_reason) for c in reply.choices
        ]

    assert essence(streamed) == essence(whole)
    assert streamed.usage == whole.usage
    assert len({choice.message.content for choice in whole.choices}) == 8
    assert {len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content} == {2}


def test_a_chats_stream_carries_token_ids(client):
    whole = chat(client, seed=1, max_tokens=20)
    first, *rest = chat(client, seed=1, max_tokens=20, stream=True)
    assert first.prompt_token_ids == whole.prompt_token_ids
    assert [token for chunk in rest for token in chunk.choices[0].token_ids] == whole.choices[0].token_ids


def test_a_stream_is_one_event_for_each_token_with_text(client):
    body = {"prompt": "a", "max_tokens": 5, "logit_bias": only("x"), "stream": True}
    reply = HTTP.post(f"{client.base_url}completions", json=body)
    *events, done = [line.removeprefix("data: ") for line in reply.text.split("\n\n") if line.startswith("data: ")]
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert ([json.loads(event)["choices"][0]["text"] for event in events], done) == (["x"] * 5, "[DONE]")


def test_a_character_split_across_tokens_streams_whole(client):
    # These two tokens are the bytes of "é". They come in any order, so some pairs are whole and some are not.
    fields = {"logit_bias": only("Ã", "©"), "temperature": 2, "max_tokens": 200, "seed": 3}
    chunks = [chunk.choices[0] for chunk in complete(client, stream=True, **fields)]
    data = bytes({VOCAB["Ã"]: 0xC3, VOCAB["©"]: 0xA9}[token] for chunk in chunks for token in chunk.token_ids)
    assert "é" in data.decode(errors="replace") == "".join(chunk.text for chunk in chunks)


def test_seeds(client):
    def tokens(**fields):
        return [choice.token_ids for choice in complete(client, max_tokens=20, **fields).choices]

    assert tokens(seed=-7) == tokens(seed=-7) != tokens(seed=7)
    assert tokens() != tokens()
    assert tokens(seed=7, n=3)[:1] == tokens(seed=7) == tokens(seed=7, prompt=["crates", "Shipment 1:"])[1:]
    assert tokens(top_k=1) == tokens(top_p=1e-9) == tokens(min_p=1) == tokens(temperature=0)


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}])
def test_penalties_break_a_repetition(client, penalty):
    assert len(set(complete(client, temperature=0, max_tokens=3).choices[0].token_ids)) == 1
    assert len(set(complete(client, temperature=0, max_tokens=3, **penalty).choices[0].token_ids)) == 3


def test_a_stop_string_across_tokens(client):
    fields = {"logit_bias": only(*"qxzjk"), "seed": 2, "max_tokens": 200, "logprobs": 0}
    [full] = complete(client, **fields).choices
    stop = full.text[20:24]
    start = full.text.index(stop)

    reply = complete(client, stop=["never", stop], **fields)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason) == (full.text[:start], "stop")
    assert choice.token_ids == full.token_ids[: start + 4]
    assert reply.usage.completion_tokens == len(choice.logprobs.tokens) == start + 4

    parts = [chunk.choices[0] for chunk in complete(client, stop=stop, stream=True, **fields)]
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (choice.text, "stop")
    assert [token for part in parts for token in part.token_ids] == choice.token_ids


def test_an_end_token_stops_unless_ignored(client):
    [ended] = chat(client, logit_bias={END: 100}, ignore_eos=False).choices
    assert (ended.message.content, ended.token_ids, ended.finish_reason) == ("", [END], "stop")
    [ignored] = chat(client, logit_bias={END: 100}, max_tokens=3).choices
    assert (ignored.message.content, ignored.token_ids, ignored.finish_reason) == ("", [END] * 3, "length")


def test_a_chat_without_max_tokens_fills_the_context(client):
    reply = chat(client)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_content_parts_and_harmless_fields(client):
    parts = [{"type": "text", "text": "Where is "}, {"type": "text", "text": "shipment 7?"}]
    harmless = {"user": "u", "metadata": {"a": "b"}, "tools": [], "stop": None, "chat_template_kwargs": {"a": 1}}
    with_parts = chat(client, [{"role": "user", "content": parts}], seed=1, max_tokens=5, **harmless)
    assert with_parts.choices == chat(client, seed=1, max_tokens=5).choices


def test_cached_tokens_and_cache_salt(client):
    def cached(salt):
        reply = complete(client, list(range(10, 150)), max_tokens=1, cache_salt=salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("ours"), cached("ours"), cached("theirs")] == [0, 128, 0]
