"""From a neutral request to the jobs that answer it. Nothing that a worker could choke on gets past this file."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ipc.sampling import Sampling
from launcher.frontend.errors import ApiError, ContextOverflow, invalid, printable
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.grammar.build import Grammar, build_grammar
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.reply.text import Echo, echo_of
from launcher.frontend.request import Continuation, Options
from launcher.frontend.turns import stop_if_abandoned
from launcher.protocol.jobs import Job

MAX_CHOICES = 1024  # prompts times n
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
    stops: Sequence[str]
    stream: bool
    include_usage: bool
    return_token_ids: bool
    grammar: Grammar | None  # It must pass a `GrammarChecker` before the jobs are submitted.
    reply: ReplyRules | None = None  # for a chat
    echoes: Sequence[Echo] = ()  # of each prompt, under `echo`
    prompt_only: bool = False  # `max_tokens` is 0: each job's one token is thrown away.
    skip_special_tokens: bool = True
    includes_stop: bool = False  # The text keeps the stop string or the token that ends it.
    repeated_bytes: int = 0
    drops_first_space: bool = False  # The answer starts a text, and the tokenizer puts a space before each text.


def completion_spec(model: ServedModel, request: Continuation) -> RequestSpec:
    options = request.options
    check_model_name(model, options.model)
    if len(request.prompt) * options.n > MAX_CHOICES:
        raise invalid("n", f"the number of prompts times n must not pass {MAX_CHOICES}")
    prompts = [
        tokenize(model, prompt, "prompt", add_special_tokens=request.add_special_tokens)
        if isinstance(prompt, str)
        else _checked_ids(model, prompt, "prompt")
        for prompt in request.prompt
    ]
    prompt_only = options.max_tokens == 0
    if prompt_only and not request.echo:
        raise invalid("max_tokens", "it may be 0 only with 'echo'")
    grammar = None
    if form := options.response_format:
        grammar = build_grammar(model.vocabulary, form.schema, {}, ReplyRules(), may_think=False, strict=form.strict)
    spec = make_spec(model, options, prompts, "prompt", 1 if prompt_only else _DEFAULT_TOKENS, grammar, request.echo)
    if not request.echo:
        return spec
    scored = options.logprobs is not None
    jobs = [replace(job, sampling=replace(job.sampling, score_prompt=scored)) for job in spec.jobs]
    echoes = [
        echo_of(model.vocabulary, token_ids, given if isinstance(given, str) else None)
        for token_ids, given in zip(prompts, request.prompt, strict=True)
    ]
    return replace(spec, jobs=jobs, echoes=echoes, prompt_only=prompt_only)


def check_model_name(model: ServedModel, name: str | None) -> None:
    if name and name not in model.names:
        message = f"The model '{printable(name)}' does not exist. This server has {', '.join(map(repr, model.names))}."
        raise ApiError(404, message, param="model", code="model_not_found")


def _check_length(model: ServedModel, length: int, param: str, qualifier: str = "") -> None:
    if length >= model.max_model_len:
        demand = f"'{param}' takes {qualifier}{length} tokens, which leaves none for an answer"
        raise ContextOverflow(model.max_model_len, param, length, demand)


def tokenize(
    model: ServedModel, text: str, param: str, *, add_special_tokens: bool, may_be_empty: bool = False
) -> list[int]:
    _check_length(model, model.vocabulary.fewest_tokens(text), param, "at least ")
    _check_in_stretches(model, text, param)
    encoding = model.vocabulary.encode(text, add_special_tokens=add_special_tokens)
    _check_length(model, len(encoding), param)  # before a Python object is made of each id
    return [] if may_be_empty and not len(encoding) else _checked_ids(model, encoding.ids, param)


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
    check_token_ids(model, token_ids, param)
    return token_ids


def check_token_ids(model: ServedModel, token_ids: list[Any], param: str) -> None:
    if token_ids and (set(map(type, token_ids)) != {int} or min(token_ids) < 0 or max(token_ids) >= model.vocab_size):
        raise invalid(param, f"each token id must be an integer from 0 to {model.vocab_size - 1}")


def make_spec(
    model: ServedModel,
    options: Options,
    prompts: list[list[int]],
    param: str,
    default_max_tokens: int,
    grammar: Grammar | None,
    echo: bool = False,
) -> RequestSpec:
    if grammar and not model.end_tokens:
        raise invalid(grammar.schemas[0][0], "this model names no end token, so a grammar could not end its answer")
    if sum(map(len, prompts)) * options.n > MAX_PROMPT_TOKENS:
        raise invalid("n", f"the prompts' tokens times n must not pass {MAX_PROMPT_TOKENS:,}")
    sampling = replace(_sampling(model, options), grammar=grammar.serialized if grammar else "")
    end_tokens = [] if options.ignore_eos and not grammar else model.end_tokens  # Nothing may follow a grammar's end.
    most_tokens = _most_tokens_with_logprobs(options, prompts, echo)
    jobs = []
    for prompt in prompts:
        _check_length(model, len(prompt), param)
        room = model.max_model_len - len(prompt)
        asked = min(options.max_tokens or 0, room if options.clamps_max_tokens else sys.maxsize)
        if asked > room:
            demand = (
                f"you requested {len(prompt) + asked} tokens, {len(prompt)} in '{param}' and {asked} in 'max_tokens'"
            )
            raise ContextOverflow(model.max_model_len, param, len(prompt), demand)
        if most_tokens < (asked or 1):
            raise invalid(
                "logprobs",
                f"a reply may hold at most {MAX_LOGPROBS:,} log-probabilities, counting each alternative of each "
                "token of each choice: ask for fewer of any of them",
                "reply_too_large",
            )
        max_tokens = asked or min(default_max_tokens, room, most_tokens)
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        for choice in range(options.n):
            jobs.append(
                Job(prompt, replace(sampling, seed=seed, choice=choice), max_tokens, end_tokens, options.cache_salt)
            )
    return RequestSpec(
        jobs,
        options.n,
        options.stops,
        options.stream,
        options.include_usage,
        options.return_token_ids,
        grammar,
        skip_special_tokens=options.skip_special_tokens,
        repeated_bytes=options.repeated_bytes,
    )


def _most_tokens_with_logprobs(options: Options, prompts: list[list[int]], echo: bool) -> int:
    """How long each answer may be within `MAX_LOGPROBS`."""
    if options.logprobs is None:
        return sys.maxsize
    echoed = sum(map(len, prompts)) if echo else 0
    return (MAX_LOGPROBS // (options.n * (options.logprobs + 1)) - echoed) // len(prompts)


def _sampling(model: ServedModel, options: Options) -> Sampling:
    fields = {**model.sampling_defaults, **options.sampling}
    if fields["temperature"] < _GREEDY_BELOW or fields["top_p"] == 0:
        fields |= {"temperature": 0.0, "top_p": 1.0}
    if not 0 < fields["top_k"] < model.vocab_size:
        fields["top_k"] = 0
    bias = _logit_bias(model, options.logit_bias)
    return Sampling(**fields, bias_tokens=list(bias), bias_values=list(bias.values()), logprobs=options.logprobs)


def _logit_bias(model: ServedModel, given: Mapping[str, Any]) -> dict[int, float]:
    bias = {}
    for key, value in given.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10 and int(key) < model.vocab_size):
            raise invalid("logit_bias", f"'{printable(key)}' is not a token id from 0 to {model.vocab_size - 1}")
        if type(value) not in (int, float) or not -100 <= value <= 100:
            raise invalid("logit_bias", f"the bias of token {key} must be a number from -100 to 100")
        bias[int(key)] = float(value)
    return bias
