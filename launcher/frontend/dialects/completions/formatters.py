"""Answers as the JSON of chat and text completions."""

import math
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from ipc.sampling import Token
from launcher.frontend.dialects.exchange import Formatter, call_digest, openai_error, to_json
from launcher.frontend.errors import ApiError
from launcher.frontend.fields import Json
from launcher.frontend.model import ServedModel
from launcher.frontend.reply.choice import Delta, Usage
from launcher.frontend.reply.parts import Part
from launcher.frontend.spec import RequestSpec

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the logarithm of zero, which JSON cannot hold
_LONG_TOKENS = 64  # A delta with more is written out this many at a time.


def _in_fragments(value: object) -> Iterator[str]:
    """The text of `to_json`, in small pieces. For that, each long list in `value` must be given as an iterator."""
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


def _is_long(delta: Delta) -> bool:
    return len(delta.tokens) + len(delta.prompt_scores) > _LONG_TOKENS


def _by_part(delta: Delta) -> list[Delta]:
    """Split a delta into one for each part. The last carries the tokens and the finish reason."""
    early = [Delta(delta.index, False, [part]) for part in delta.parts[:-1]]
    return [*early, replace(delta, parts=delta.parts[-1:])] if early else [delta]


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else _IMPOSSIBLE


def _alternatives(token: Token, count: int | None) -> list[tuple[int, float | None]]:
    return list(zip(token.top_ids[:count], token.top_logprobs[:count], strict=True))


def _tail(fields: Json) -> str:
    """`fields` as further members of an object."""
    return "," + to_json(fields)[1:-1] if fields else ""


def _reasoning(text: str) -> Json:
    """Clients read one name or the other."""
    return {"reasoning_content": text, "reasoning": text}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }


class _ChoicesFormatter(Formatter):
    """A chunk and a whole reply are both an envelope around choices, each made from a delta."""

    def __init__(self, model: ServedModel, spec: RequestSpec, id_prefix: str, kind: str) -> None:
        self._vocabulary = model.vocabulary
        self._spec = spec
        self.id = id_prefix + secrets.token_hex(16)
        head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model.name}
        self._head = to_json({**head, "system_fingerprint": model.system_fingerprint}).removesuffix("}")
        self._chunk_tail = ',"usage":null' if spec.include_usage else ""
        self._is_plain = spec.logprobs is None and not spec.return_token_ids
        self._frames: dict[int, tuple[str, str]] = {}  # by choice

    def whole(self, deltas: Iterable[Delta], usage: Usage) -> Iterator[str]:
        return self._fragments(deltas, [_tail({"usage": _usage(usage), **self._once()})])

    def opening(self, usage: Usage) -> str:
        return "".join(f"data: {chunk}\n\n" for chunk in self.opening_chunks())

    def opening_chunks(self) -> list[str]:
        return []

    def chunks(self, delta: Delta) -> list[str]:
        return [self._envelope(self.choice(each), self._chunk_tail) for each in _by_part(delta)]

    def events(self, delta: Delta) -> Iterable[str]:
        """`chunks` as server-sent events. Most events only add text, so the JSON around it is kept for each choice."""
        parts = delta.parts
        if self._is_plain and len(parts) == 1 and not (delta.is_first or delta.finish_reason):
            kind, text, _ = parts[0]
            if kind == "content":
                before, after = self._frames.get(delta.index) or self._frame(delta.index)
                return (f"{before}{to_json(text)}{after}",)
        return self._long_events(delta) if _is_long(delta) else [f"data: {chunk}\n\n" for chunk in self.chunks(delta)]

    def _frame(self, index: int) -> tuple[str, str]:
        """What comes before and after the text in such an event."""
        [chunk] = self.chunks(Delta(index, False, [Part("content", "?")]))
        before, _, after = f"data: {chunk}\n\n".rpartition('"?"')
        return self._frames.setdefault(index, (before, after))

    def _long_events(self, delta: Delta) -> Iterator[str]:
        for each in _by_part(delta):
            yield from chain(["data: "], self._fragments([each], [self._chunk_tail]), ["\n\n"])

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def ending(self, usage: Usage) -> str:
        if not self._spec.include_usage:
            return "data: [DONE]\n\n"
        chunk = self._envelope("", _tail({"usage": _usage(usage)}))
        return f"data: {chunk}\n\ndata: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(openai_error(error))}\n\n"

    def choice(self, delta: Delta) -> str:
        return to_json(self._choice(delta))

    def _fragments(self, deltas: Iterable[Delta], tail: Iterable[str]) -> Iterator[str]:
        yield f'{self._head},"choices":['
        for index, delta in enumerate(deltas):
            yield "," if index else ""
            yield from _in_fragments(self._choice(delta)) if _is_long(delta) else [self.choice(delta)]
        yield from chain("]", tail, "}")

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, **self._content(delta), "logprobs": None, "finish_reason": delta.finish_reason}
        if self._spec.logprobs is not None:
            choice["logprobs"] = self._logprobs(delta)
        if self._spec.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _prompt_logprobs(self, delta: Delta) -> Iterator[dict[int, Json] | None]:
        """In vLLM's form. A token has a rank only if it is among the alternatives that the worker found."""
        yield None  # Nothing predicts a prompt's first token.
        for token in delta.prompt_scores:
            ranks = {token_id: rank for rank, token_id in enumerate(token.top_ids, 1)}
            yield {
                token_id: {
                    "logprob": _finite(logprob),
                    "rank": ranks.get(token_id),
                    "decoded_token": self._vocabulary.label_of(token_id),
                }
                for token_id, logprob in [(token.id, token.logprob), *_alternatives(token, self._spec.prompt_logprobs)]
            }

    def _envelope(self, choices: str, tail: str) -> str:
        return f'{self._head},"choices":[{choices}]{tail}}}'

    def _once(self) -> Json:
        """Fields of the whole reply, which a stream sends in its first chunk."""
        return {}

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionFormatter(_ChoicesFormatter):
    def __init__(self, model: ServedModel, spec: RequestSpec) -> None:
        super().__init__(model, spec, "cmpl-", "text_completion")

    def _content(self, delta: Delta) -> Json:
        if not delta.is_first:
            return {"text": delta.text}
        spec = self._spec
        text = spec.echoes[delta.index // spec.n].text + delta.text if spec.echoes else delta.text
        content: Json = {"text": text}
        if spec.return_token_ids:
            content["prompt_token_ids"] = spec.jobs[delta.index].prompt
        if spec.prompt_logprobs is not None:
            content["prompt_logprobs"] = self._prompt_logprobs(delta)
        return content

    def _logprobs(self, delta: Delta) -> Json:
        spec = self._spec
        is_echo = delta.is_first and spec.echoes
        tokens = [*delta.prompt_scores, *delta.tokens] if is_echo else delta.tokens
        unscored = spec.jobs[delta.index].prompt[:1] if is_echo else []  # Nothing predicts a prompt's first token.
        return {
            "tokens": map(self._vocabulary.label_of, chain(unscored, (token.id for token in tokens))),
            "token_logprobs": chain([None] * len(unscored), (_finite(token.logprob) for token in tokens)),
            "top_logprobs": chain([None] * len(unscored), map(self._top_logprobs, tokens)),
            "text_offset": chain(spec.echoes[delta.index // spec.n].offsets if is_echo else [], delta.offsets),
        }

    def _top_logprobs(self, token: Token) -> dict[str, float]:
        """The likeliest tokens, and the sampled one, as in OpenAI's completions."""
        top: dict[str, float] = {}
        for token_id, logprob in [*_alternatives(token, self._spec.logprobs), (token.id, token.logprob)]:
            top.setdefault(self._vocabulary.label_of(token_id), _finite(logprob))
        return top


class ChatFormatter(_ChoicesFormatter):
    def __init__(self, model: ServedModel, spec: RequestSpec) -> None:
        super().__init__(model, spec, "chatcmpl-", "chat.completion.chunk" if spec.stream else "chat.completion")

    def whole(self, deltas: Iterable[Delta], usage: Usage) -> Iterator[str]:
        if self._spec.prompt_logprobs is None:
            return super().whole(deltas, usage)
        first = next(rest := iter(deltas))
        fields = _tail({"usage": _usage(usage), **self._once()})
        tail = chain([fields, ',"prompt_logprobs":'], _in_fragments(self._prompt_logprobs(first)))
        return self._fragments(chain([first], rest), tail)

    def opening_chunks(self) -> list[str]:
        """Each choice's role, in order: OpenAI's stream helper numbers the choices as it first meets them."""
        chunks = []
        for index in range(self._spec.n):
            delta = {"role": "assistant", "content": ""}
            choice = to_json({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            chunks.append(self._envelope(choice, self._chunk_tail + (_tail(self._once()) if index == 0 else "")))
        return chunks

    def _once(self) -> Json:
        return {"prompt_token_ids": self._spec.jobs[0].prompt} if self._spec.return_token_ids else {}

    def _content(self, delta: Delta) -> Json:
        if self._spec.stream:
            return {"delta": self._delta(delta.index, delta.parts[0]) if delta.parts else {"content": ""}}
        is_forced = self._spec.reply is not None and self._spec.reply.forced
        message: Json = {"role": "assistant", "content": None if is_forced else delta.text, "refusal": None}
        for part in delta.parts:
            if part.kind == "reasoning_content":
                message |= _reasoning(part.text)
            elif part.kind in ("name", "custom_name"):
                message["content"] = delta.text or None
                message.setdefault("tool_calls", []).append(self._new_call(delta.index, part))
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
        return {"content": part.text} if part.kind == "content" else _reasoning(part.text)

    def _new_call(self, choice: int, name: Part) -> Json:
        call_id = f"call_{call_digest(self._spec, choice, name.call)}"
        if name.kind == "custom_name":
            return {"id": call_id, "type": "custom", "custom": {"name": name.text, "input": ""}}
        return {"id": call_id, "type": "function", "function": {"name": name.text, "arguments": ""}}

    def _logprobs(self, delta: Delta) -> Json:
        content = (
            {
                **self._entry(token.id, token.logprob),
                "top_logprobs": [self._entry(*top) for top in _alternatives(token, self._spec.logprobs)],
            }
            for token in delta.tokens
        )
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> Json:
        label, data = self._vocabulary.label_of(token_id), self._vocabulary.bytes_of(token_id)
        return {"token": label, "logprob": _finite(logprob), "bytes": list(data)}


class FunctionCallFormatter(ChatFormatter):
    """For a request with `functions`, the older form of `tools`: its one call is `function_call`."""

    def _choice(self, delta: Delta) -> Json:
        choice = super()._choice(delta)
        content = choice["delta" if self._spec.stream else "message"]
        if calls := content.pop("tool_calls", None):
            content["function_call"] = calls[0]["function"]
        return choice | ({"finish_reason": "function_call"} if delta.finish_reason == "tool_calls" else {})
