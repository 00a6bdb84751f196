"""Answers as OpenAI's JSON."""

import hashlib
import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from ipc.sampling import Token
from launcher.frontend.fields import Json
from launcher.frontend.model import ServedModel
from launcher.frontend.order import Order
from launcher.frontend.reply.choice import Piece
from launcher.frontend.reply.parts import Part

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the logarithm of zero, which JSON cannot hold
_LONG_TOKENS = 64  # A piece with more is written out this many at a time.

# ASCII only: some clients split a stream into lines at U+2028 and U+0085 too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=list).encode


def _in_fragments(value: object) -> Iterator[str]:
    """`to_json`, in steps that are each quick and small, as long as every long list is given as an iterator."""
    if isinstance(value, dict):
        yield "{"
        for index, (name, member) in enumerate(value.items()):
            yield f"{',' if index else ''}{to_json(name)}:"
            yield from _in_fragments(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, items in enumerate(iter(lambda: list(islice(value, _LONG_TOKENS)), [])):
            yield ("," if index else "") + to_json(items)[1:-1]
        yield "]"
    else:
        yield to_json(value)


def _is_long(piece: Piece) -> bool:
    return len(piece.tokens) + len(piece.prompt_scores) > _LONG_TOKENS


def _by_part(piece: Piece) -> list[Piece]:
    """One for each part. The last carries the piece's tokens and its end."""
    early = [Piece(piece.index, False, [part]) for part in piece.parts[:-1]]
    return [*early, replace(piece, parts=piece.parts[-1:])] if early else [piece]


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
        self.id = id_prefix + secrets.token_hex(16)
        head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model.name}
        self._head = to_json({**head, "system_fingerprint": model.system_fingerprint}).removesuffix("}")
        self._chunk_tail = ',"usage":null' if order.include_usage else ""

    def whole(self, pieces: Iterable[Piece], usage: Json) -> Iterator[str]:
        """A reply that is not streamed, in fragments. Each piece is a whole choice."""
        return self._fragments(pieces, _tail({"usage": usage, **self._once()}))

    def opening_chunks(self) -> list[str]:
        return []

    def chunks(self, piece: Piece) -> list[str]:
        return [self._envelope(self.choice(each), self._chunk_tail) for each in _by_part(piece)]

    def events(self, piece: Piece) -> Iterator[str]:
        """`chunks` as server-sent events, in fragments."""
        if not _is_long(piece):
            yield from (f"data: {chunk}\n\n" for chunk in self.chunks(piece))
            return
        for each in _by_part(piece):
            yield from chain(["data: "], self._fragments([each], self._chunk_tail), ["\n\n"])

    def usage_chunk(self, usage: Json) -> str:
        return self._envelope("", _tail({"usage": usage}))

    def choice(self, piece: Piece) -> str:
        return to_json(self._choice(piece))

    def _fragments(self, pieces: Iterable[Piece], tail: str) -> Iterator[str]:
        yield f'{self._head},"choices":['
        for index, piece in enumerate(pieces):
            yield "," if index else ""
            yield from _in_fragments(self._choice(piece)) if _is_long(piece) else [self.choice(piece)]
        yield f"]{tail}}}"

    def _choice(self, piece: Piece) -> Json:
        choice = {"index": piece.index, **self._content(piece), "logprobs": None, "finish_reason": piece.finish_reason}
        if self._order.jobs[piece.index].sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs(piece)
        if self._order.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice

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
        if not piece.is_first:
            return {"text": piece.text}
        order = self._order
        text = order.echoes[piece.index // order.n].text + piece.text if order.echoes else piece.text
        return {"text": text} | ({"prompt_token_ids": order.jobs[piece.index].prompt} if order.return_token_ids else {})

    def _logprobs(self, piece: Piece) -> Json:
        order, tokens = self._order, [*piece.prompt_scores, *piece.tokens]
        is_echo = piece.is_first and order.echoes
        unscored = order.jobs[piece.index].prompt[:1] if is_echo else []  # Nothing predicts a prompt's first token.
        return {
            "tokens": map(self._vocabulary.label_of, chain(unscored, (token.id for token in tokens))),
            "token_logprobs": chain([None] * len(unscored), (_finite(token.logprob) for token in tokens)),
            "top_logprobs": chain([None] * len(unscored), map(self._top_logprobs, tokens)),
            "text_offset": chain(order.echoes[piece.index // order.n].offsets if is_echo else [], piece.offsets),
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
            return {"delta": self._delta(piece.index, piece.parts[0]) if piece.parts else {"content": ""}}
        is_forced = self._order.reply is not None and self._order.reply.forced
        message: Json = {"role": "assistant", "content": None if is_forced else piece.text, "refusal": None}
        for part in piece.parts:
            if part.kind == "reasoning_content":
                message[part.kind] = part.text
            elif part.kind in ("name", "custom_name"):
                message["content"] = piece.text or None
                message.setdefault("tool_calls", []).append(self._new_call(piece.index, part))
            elif part.kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] = part.text
            elif part.kind == "input":
                message["tool_calls"][-1]["custom"]["input"] = part.text
        return {"message": message}

    def _delta(self, choice: int, part: Part) -> Json:
        if part.kind in ("name", "custom_name"):
            return {"tool_calls": [{"index": part.call, **self._new_call(choice, part)}]}
        if part.kind == "arguments":
            return {"tool_calls": [{"index": part.call, "function": {"arguments": part.text}}]}
        if part.kind == "input":
            return {"tool_calls": [{"index": part.call, "custom": {"input": part.text}}]}
        return {part.kind: part.text}

    def _new_call(self, choice: int, name: Part) -> Json:
        """Like the rest of an answer, a call's id depends only on the prompt and the seed."""
        job = self._order.jobs[choice]
        digest = hashlib.sha256(array("Q", [job.sampling.seed, choice, name.call, *job.prompt])).hexdigest()
        call_id = f"call_{digest[:24]}"
        if name.kind == "custom_name":
            return {"id": call_id, "type": "custom", "custom": {"name": name.text, "input": ""}}
        return {"id": call_id, "type": "function", "function": {"name": name.text, "arguments": ""}}

    def _logprobs(self, piece: Piece) -> Json:
        content = (
            {
                **self._entry(token.id, token.logprob),
                "top_logprobs": [self._entry(*top) for top in _alternatives(token)],
            }
            for token in piece.tokens
        )
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> Json:
        label, data = self._vocabulary.label_of(token_id), self._vocabulary.bytes_of(token_id)
        return {"token": label, "logprob": _finite(logprob), "bytes": list(data)}


class FunctionCallShape(ChatShape):
    """For a request with `functions`, the older form of `tools`: its one call is `function_call`."""

    def _choice(self, piece: Piece) -> Json:
        choice = super()._choice(piece)
        content = choice["delta" if self._order.stream else "message"]
        if calls := content.pop("tool_calls", None):
            content["function_call"] = calls[0]["function"]
        return choice | ({"finish_reason": "function_call"} if piece.finish_reason == "tool_calls" else {})
