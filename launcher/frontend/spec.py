"""From a request's body to the jobs that answer it. Nothing that a worker could choke on gets past this file."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ipc.sampling import Sampling
from launcher.frontend.dialects.schema import MAX_CHOICES, CompletionBody, GenerationBody, parse
from launcher.frontend.errors import ApiError, invalid, printable, too_long
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.grammar.build import Grammar, build_grammar
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.reply.text import Echo, echo_of
from launcher.frontend.turns import stop_if_abandoned
from launcher.protocol.jobs import Job

MAX_PROMPT_TOKENS = 1 << 25  # Each choice has its own copy of its prompt.
MAX_LOGPROBS = 1 << 20  # in a reply: one for each token and for each of its alternatives
_STRETCH_CHARACTERS = 64 << 10
_TOKENS_PER_CUT = 64  # far more than cutting a text in two adds to its tokens
_DEFAULT_TOKENS = 16  # of a completion, as at OpenAI
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow


@dataclass(frozen=True)
class RequestSpec:
    jobs: list[Job]  # by choice index: the `n` choices of the first prompt, then those of the next
    n: int
    stops: list[str]
    stream: bool
    include_usage: bool
    return_token_ids: bool
    grammar: Grammar | None  # It must pass a `GrammarChecker` before the jobs are submitted.
    reply: ReplyRules | None = None  # for a chat
    echoes: Sequence[Echo] = ()  # of each prompt, under `echo`
    prompt_only: bool = False  # `max_tokens` is 0: each job's one token is thrown away.
    skip_special_tokens: bool = True
    includes_stop: bool = False  # The text keeps the stop string or the token that ends it.
    drops_first_space: bool = False  # The answer starts a text, and the tokenizer puts a space before each text.


def completion_spec(model: ServedModel, data: bytes) -> RequestSpec:
    body = parse(CompletionBody, data)
    check_model_name(model, body.model)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise invalid("n", f"the number of prompts times n must not pass {MAX_CHOICES}")
    prompts = [
        tokenize(model, prompt, "prompt", add_special_tokens=True)
        if isinstance(prompt, str)
        else _checked_ids(model, prompt, "prompt")
        for prompt in body.prompt
    ]
    prompt_only = body.max_tokens == 0 and not body.max_completion_tokens
    if prompt_only and not body.echo:
        raise invalid("max_tokens", "it may be 0 only with 'echo'")
    schema = body.answer_schema()
    grammar, strict = None, bool(body.response_format and body.response_format.strict)
    if schema is not None:
        grammar = build_grammar(model.vocabulary, schema, {}, ReplyRules(), may_think=False, strict=strict)
    spec = make_spec(model, body, prompts, "prompt", body.logprobs, 1 if prompt_only else _DEFAULT_TOKENS, grammar)
    if not body.echo:
        return spec
    scored = body.logprobs is not None
    jobs = [replace(job, sampling=replace(job.sampling, score_prompt=scored)) for job in spec.jobs]
    echoes = [
        echo_of(model.vocabulary, token_ids, given if isinstance(given, str) else None)
        for token_ids, given in zip(prompts, body.prompt, strict=True)
    ]
    return replace(spec, jobs=jobs, echoes=echoes, prompt_only=prompt_only)


def check_model_name(model: ServedModel, name: str | None) -> None:
    if name and name not in model.names:
        message = f"The model '{printable(name)}' does not exist. This server has {', '.join(map(repr, model.names))}."
        raise ApiError(404, message, param="model", code="model_not_found")


def _check_length(model: ServedModel, length: int, param: str, qualifier: str = "") -> None:
    if length >= model.max_model_len:
        raise too_long(
            model.max_model_len, param, f"'{param}' takes {qualifier}{length} tokens, which leaves none for an answer"
        )


def tokenize(model: ServedModel, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
    _check_length(model, model.vocabulary.fewest_tokens(text), param, "at least ")
    _check_in_stretches(model, text, param)
    encoding = model.vocabulary.encode(text, add_special_tokens=add_special_tokens)
    _check_length(model, len(encoding), param)  # before a Python object is made of each id
    return _checked_ids(model, encoding.ids, param)


def _check_in_stretches(model: ServedModel, text: str, param: str) -> None:
    """A tokenizer can take 200 bytes for each character, so a long text gets to it whole only if it may fit."""
    fewest = 0
    for end in range(_STRETCH_CHARACTERS, len(text), _STRETCH_CHARACTERS):
        stop_if_abandoned()
        stretch = model.vocabulary.encode(text[end - _STRETCH_CHARACTERS : end], add_special_tokens=False)
        fewest += len(stretch) - _TOKENS_PER_CUT
        _check_length(model, fewest, param, "at least ")


def _checked_ids(model: ServedModel, token_ids: list[Any], param: str) -> list[int]:
    stop_if_abandoned()
    _check_length(model, len(token_ids), param)
    if not token_ids:
        raise invalid(param, "it makes no tokens")
    if set(map(type, token_ids)) != {int} or min(token_ids) < 0 or max(token_ids) >= model.vocab_size:
        raise invalid(param, f"each token id must be an integer from 0 to {model.vocab_size - 1}")
    return token_ids


def make_spec(
    model: ServedModel,
    body: GenerationBody,
    prompts: list[list[int]],
    param: str,
    logprobs: int | None,
    default_max_tokens: int,
    grammar: Grammar | None,
) -> RequestSpec:
    if grammar and not model.end_tokens:
        raise invalid(grammar.schemas[0][0], "this model names no end token, so a grammar could not end its answer")
    if sum(map(len, prompts)) * body.n > MAX_PROMPT_TOKENS:
        raise invalid("n", f"the prompts' tokens times n must not pass {MAX_PROMPT_TOKENS:,}")
    sampling = replace(_sampling(model, body, logprobs), grammar=grammar.serialized if grammar else "")
    end_tokens = [] if body.ignore_eos and not grammar else model.end_tokens  # Nothing may follow a grammar's end.
    asked = body.max_completion_tokens or body.max_tokens
    most_tokens = _most_tokens_with_logprobs(body, prompts, logprobs)
    jobs = []
    for prompt in prompts:
        _check_length(model, len(prompt), param)
        room = model.max_model_len - len(prompt)
        if asked and asked > room:
            limit = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
            demand = f"you requested {len(prompt) + asked} tokens, {len(prompt)} in '{param}' and {asked} in '{limit}'"
            raise too_long(model.max_model_len, param, demand)
        if most_tokens < (asked or 1):
            raise invalid(
                "logprobs" if isinstance(body, CompletionBody) else "top_logprobs",
                f"a reply may hold at most {MAX_LOGPROBS:,} log-probabilities, counting each alternative of each "
                "token of each choice: ask for fewer of any of them",
                "reply_too_large",
            )
        max_tokens = asked or min(default_max_tokens, room, most_tokens)
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        for choice in range(body.n):
            jobs.append(
                Job(prompt, replace(sampling, seed=seed, choice=choice), max_tokens, end_tokens, body.cache_salt)
            )
    include_usage = body.stream_options is not None and body.stream_options.include_usage
    spec = RequestSpec(jobs, body.n, body.stop, body.stream, include_usage, body.return_token_ids, grammar)
    return replace(spec, skip_special_tokens=body.skip_special_tokens)


def _most_tokens_with_logprobs(body: GenerationBody, prompts: list[list[int]], logprobs: int | None) -> int:
    """How long each answer may be within `MAX_LOGPROBS`."""
    if logprobs is None:
        return sys.maxsize
    echoed = sum(map(len, prompts)) if isinstance(body, CompletionBody) and body.echo else 0
    return (MAX_LOGPROBS // (body.n * (logprobs + 1)) - echoed) // len(prompts)


def _sampling(model: ServedModel, body: GenerationBody, logprobs: int | None) -> Sampling:
    fields = {
        name: getattr(body, name) if name in body.model_fields_set else default
        for name, default in model.sampling_defaults.items()
    }
    if fields["temperature"] < _GREEDY_BELOW or fields["top_p"] == 0:
        fields |= {"temperature": 0.0, "top_p": 1.0}
    if not 0 < fields["top_k"] < model.vocab_size:
        fields["top_k"] = 0
    bias = _logit_bias(model, body.logit_bias)
    return Sampling(**fields, bias_tokens=list(bias), bias_values=list(bias.values()), logprobs=logprobs)


def _logit_bias(model: ServedModel, given: dict[str, Any]) -> dict[int, float]:
    bias = {}
    for key, value in given.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10 and int(key) < model.vocab_size):
            raise invalid("logit_bias", f"'{printable(key)}' is not a token id from 0 to {model.vocab_size - 1}")
        if type(value) not in (int, float) or not -100 <= value <= 100:
            raise invalid("logit_bias", f"the bias of token {key} must be a number from -100 to 100")
        bias[int(key)] = float(value)
    return bias
