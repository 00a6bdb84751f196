"""Log-probabilities in JSON."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ipc.sampling import Token
from launcher.frontend.dialects.shapes import ChatShape, CompletionShape
from launcher.frontend.errors import ApiError
from launcher.frontend.model import ServedModel
from launcher.frontend.order import MAX_LOGPROBS, order_completion
from launcher.frontend.reply.choice import Piece
from launcher.frontend.reply.parts import Part
from tests.chats import order_chat

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
MODEL = ServedModel.load(TINY, name="tiny", vocab_size=384, max_model_len=64, config={}, chat_template=None)
AWKWARD = -(0.1 + 0.2)
TOKEN = Token(2, AWKWARD, [1, 0], [-5e-324, float("-inf")])
PIECE = Piece(0, True, [Part("content", "a\u2028b")], [TOKEN], [0], "stop")


def test_a_completions_logprobs_are_exact_and_finite_and_include_the_sampled_token():
    order = order_completion(MODEL, b'{"prompt": "a", "logprobs": 2, "stream": true}')
    [chunk] = CompletionShape(MODEL, order).chunks(PIECE)
    assert len(chunk.splitlines()) == 1
    assert json.loads(chunk)["choices"][0]["logprobs"] == {
        "tokens": ["<|end|>"],
        "token_logprobs": [AWKWARD],
        "top_logprobs": [{"<|start|>": -5e-324, "<|pad|>": -9999.0, "<|end|>": AWKWARD}],
        "text_offset": [0],
    }


def test_a_chats_logprobs_are_exact_and_finite():
    order = order_chat(MODEL, b'{"messages": [{"role": "user", "content": "a"}], "logprobs": true, "top_logprobs": 2}')
    [entry] = json.loads(ChatShape(MODEL, order).choice(PIECE))["logprobs"]["content"]
    assert (entry["token"], entry["logprob"], bytes(entry["bytes"])) == ("<|end|>", AWKWARD, b"<|end|>")
    assert [top["logprob"] for top in entry["top_logprobs"]] == [-5e-324, -9999.0]


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_long_piece_is_written_in_short_fragments_that_add_up_to_the_same(is_chat):
    if is_chat:
        order = order_chat(MODEL, b'{"messages": [{"role": "user", "content": "a"}], "logprobs": true}')
    else:
        order = order_completion(MODEL, b'{"prompt": "abc", "logprobs": 2, "echo": true}')
    shape = (ChatShape if is_chat else CompletionShape)(MODEL, order)
    piece = replace(PIECE, tokens=[TOKEN] * 3000, offsets=[0] * 3000, prompt_scores=[TOKEN] * 2)
    events, whole = list(shape.events(piece)), list(shape.whole([piece, PIECE], {}))
    assert "".join(events) == "".join(f"data: {chunk}\n\n" for chunk in shape.chunks(piece))
    assert json.loads("".join(whole))["choices"] == [json.loads(shape.choice(each)) for each in (piece, PIECE)]
    assert max(map(len, events + whole)) < len("".join(whole)) / 20


def test_a_reply_has_a_limit_on_its_logprobs():
    model, most = replace(MODEL, max_model_len=4096), MAX_LOGPROBS // (128 * 21)
    scoring = {"prompt": [7] * (most - 1), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20, "n": 128}
    assert order_completion(model, json.dumps(scoring).encode()).jobs[0].max_tokens == 1
    assert order_chat(model, json.dumps(chat).encode()).jobs[0].max_tokens == most
    for make, body in [
        (order_completion, scoring | {"max_tokens": 2}),
        (order_completion, scoring | {"prompt": [7] * 4000, "max_tokens": 0}),
        (order_chat, chat | {"max_tokens": most + 1}),
    ]:
        with pytest.raises(ApiError, match="at most 1,048,576 log-probabilities"):
            make(model, json.dumps(body).encode())
