"""Log-probabilities in JSON."""

import json
from pathlib import Path

from ipc.sampling import Token
from launcher.api.choice import Piece
from launcher.api.model import ServedModel
from launcher.api.order import order_completion
from launcher.api.reply.parts import Part
from launcher.api.shapes import ChatShape, CompletionShape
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
