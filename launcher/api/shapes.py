"""Answers as OpenAI's JSON."""

import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from ipc.sampling import Token
from launcher.api.generation import Piece
from launcher.api.model import ServedModel
from launcher.api.order import Order

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the logarithm of zero, which JSON cannot hold

# ASCII only: some clients split a stream into lines at U+2028 and U+0085 too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else _IMPOSSIBLE


def _alternatives(token: Token) -> list[tuple[int, float | None]]:
    return list(zip(token.top_ids, token.top_logprobs, strict=True))


def _tail(fields: Json) -> str:
    """`fields` as further members of an object."""
    return "," + to_json(fields)[1:-1] if fields else ""


class Shape(ABC):
    """One reply's JSON. A chunk and a whole reply are both an envelope around choices, each made from a piece."""

    def __init__(self, model: ServedModel, order: Order, id_prefix: str, kind: str) -> None:
        self._vocabulary = model.vocabulary
        self._order = order
        head = {"id": id_prefix + secrets.token_hex(16), "object": kind, "created": int(time.time())}
        self._head = to_json({**head, "model": model.name}).removesuffix("}")
        self._chunk_tail = ',"usage":null' if order.include_usage else ""

    def whole(self, choices: list[str], usage: Json) -> str:
        """`choices` are results of `choice`."""
        return self._envelope(",".join(choices), _tail({"usage": usage, **self._once()}))

    def opening_chunks(self) -> list[str]:
        return []

    def chunk(self, piece: Piece) -> str:
        return self._envelope(self.choice(piece), self._chunk_tail)

    def usage_chunk(self, usage: Json) -> str:
        return self._envelope("", _tail({"usage": usage}))

    def choice(self, piece: Piece) -> str:
        choice = {"index": piece.index, **self._content(piece), "logprobs": None, "finish_reason": piece.finish_reason}
        if self._order.jobs[piece.index].sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs(piece)
        if self._order.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return to_json(choice)

    def _envelope(self, choices: str, tail: str) -> str:
        return f'{self._head},"choices":[{choices}]{tail}}}'

    def _once(self) -> Json:
        """Fields of the whole reply, which a stream sends in its first chunk."""
        return {}

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


class CompletionShape(Shape):
    def __init__(self, model: ServedModel, order: Order) -> None:
        super().__init__(model, order, "cmpl-", "text_completion")

    def _content(self, piece: Piece) -> Json:
        if piece.is_first and self._order.return_token_ids:
            return {"text": piece.text, "prompt_token_ids": self._order.jobs[piece.index].prompt}
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "tokens": [self._vocabulary.label_of(token.id) for token in piece.tokens],
            "token_logprobs": [_finite(token.logprob) for token in piece.tokens],
            "top_logprobs": [self._top_logprobs(token) for token in piece.tokens],
            "text_offset": piece.offsets,
        }

    def _top_logprobs(self, token: Token) -> dict[str, float]:
        """The likeliest tokens, and the sampled one, as in OpenAI's completions."""
        top: dict[str, float] = {}
        for token_id, logprob in [*_alternatives(token), (token.id, token.logprob)]:
            top.setdefault(self._vocabulary.label_of(token_id), _finite(logprob))
        return top


class ChatShape(Shape):
    def __init__(self, model: ServedModel, order: Order) -> None:
        super().__init__(model, order, "chatcmpl-", "chat.completion.chunk" if order.stream else "chat.completion")

    def opening_chunks(self) -> list[str]:
        """Each choice's role, in order: OpenAI's stream helper numbers the choices as it first meets them."""
        chunks = []
        for index in range(self._order.n):
            delta = {"role": "assistant", "content": ""}
            choice = to_json({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            chunks.append(self._envelope(choice, self._chunk_tail + (_tail(self._once()) if index == 0 else "")))
        return chunks

    def _once(self) -> Json:
        return {"prompt_token_ids": self._order.jobs[0].prompt} if self._order.return_token_ids else {}

    def _content(self, piece: Piece) -> Json:
        if self._order.stream:
            return {"delta": {"content": piece.text}}
        return {"message": {"role": "assistant", "content": piece.text, "refusal": None}}

    def _logprobs(self, piece: Piece) -> Json:
        content = [
            {
                **self._entry(token.id, token.logprob),
                "top_logprobs": [self._entry(*top) for top in _alternatives(token)],
            }
            for token in piece.tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> Json:
        label, data = self._vocabulary.label_of(token_id), self._vocabulary.bytes_of(token_id)
        return {"token": label, "logprob": _finite(logprob), "bytes": list(data)}
