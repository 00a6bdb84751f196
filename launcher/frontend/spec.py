"""From a neutral request to the jobs that answer it. Workers trust the checks that are made here."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ipc.sampling import Sampling
from launcher.frontend.errors import ApiError, ContextOverflow, invalid, printable
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.grammar.build import Grammar, build_grammar
from launcher.frontend.prompt.token_rules import bad_word_tokens, check_min_tokens, end_tokens_with
from launcher.frontend.prompt.tokens import check_length, prompt_tokens
from launcher.frontend.reply.parser import ReplyRules
from launcher.frontend.reply.text import Echo, echo_of
from launcher.frontend.request import Continuation, Options
from launcher.protocol.jobs import Job

MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 1 << 25  # Each choice has its own copy of its prompt.
MAX_LOGPROBS = 1 << 20  # in a reply: one for each token and for each of its alternatives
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
    logprobs: int | None = None  # how many alternatives the reply shows. A job may have more, for `prompt_logprobs`.
    prompt_logprobs: int | None = None
    repeated_bytes: int = 0
    drops_first_space: bool = False  # The answer starts a text, and the tokenizer puts a space before each text.


def completion_spec(model: ServedModel, request: Continuation) -> RequestSpec:
    options = request.options
    check_model_name(model, options.model)
    if len(request.prompt) * options.n > MAX_CHOICES:
        raise invalid("n", f"the number of prompts times n must not pass {MAX_CHOICES}")
    prompts = [
        prompt_tokens(model, prompt, "prompt", options, add_special_tokens=request.add_special_tokens)
        for prompt in request.prompt
    ]
    prompt_only = options.max_tokens == 0
    if prompt_only and not request.echo:
        raise invalid("max_tokens", "it may be 0 only with 'echo'")
    grammar = None
    if form := options.response_format:
        grammar = build_grammar(
            model.vocabulary, form.definition, {}, ReplyRules(), may_think=False, strict=form.strict, field=form.origin
        )
    blank = blank_job(model, options, grammar, request.echo)
    spec = make_spec(model, options, blank, prompts, "prompt", 1 if prompt_only else _DEFAULT_TOKENS, grammar)
    if not request.echo:
        return spec
    is_whole = options.truncate_prompt_tokens is None
    echoes = [
        echo_of(model.vocabulary, token_ids, given if is_whole and isinstance(given, str) else None)
        for token_ids, given in zip(prompts, request.prompt, strict=True)
    ]
    return replace(spec, echoes=echoes, prompt_only=prompt_only)


def check_model_name(model: ServedModel, name: str | None) -> None:
    if name and name not in model.names:
        message = f"The model '{printable(name)}' does not exist. This server has {', '.join(map(repr, model.names))}."
        raise ApiError(404, message, param="model", code="model_not_found")


def blank_job(model: ServedModel, options: Options, grammar: Grammar | None, echo: bool = False) -> Job:
    """What a request's jobs share: all but the prompt, the seed and the length. It is slow if bad words are many."""
    if grammar and not model.end_tokens:
        raise invalid(grammar.schemas[0][0], "this model names no end token, so a grammar could not end its answer")
    own_ends = [] if options.ignore_eos and not grammar else model.end_tokens  # Nothing may follow a grammar's end.
    end_tokens = end_tokens_with(own_ends, options.stop_token_ids, model.vocab_size)
    sampling = replace(
        _sampling(model, options),
        grammar=grammar.serialized if grammar else "",
        score_prompt=options.prompt_logprobs is not None or (echo and options.logprobs is not None),
        bad_words=bad_word_tokens(
            model.vocabulary, model.vocab_size, end_tokens, options.bad_words, options.bad_words_token_ids
        ),
    )
    return Job([], sampling, 0, end_tokens, options.cache_salt, priority=options.priority)


def make_spec(
    model: ServedModel,
    options: Options,
    blank: Job,
    prompts: list[list[int]],
    param: str,
    default_max_tokens: int,
    grammar: Grammar | None,
) -> RequestSpec:
    if sum(map(len, prompts)) * options.n > MAX_PROMPT_TOKENS:
        raise invalid("n", f"the prompts' tokens times n must not pass {MAX_PROMPT_TOKENS:,}")
    most_tokens = _most_tokens_with_logprobs(blank.sampling, options.n, prompts)
    jobs = []
    for prompt in prompts:
        check_length(model, len(prompt), param)
        room = model.max_model_len - len(prompt)
        asked = min(options.max_tokens or 0, room if options.clamps_max_tokens else sys.maxsize)
        if asked > room:
            demand = (
                f"you requested {len(prompt) + asked} tokens, {len(prompt)} in '{param}' and {asked} in 'max_tokens'"
            )
            raise ContextOverflow(model.max_model_len, param, len(prompt), demand)
        if most_tokens < (asked or 1):
            raise invalid(
                "logprobs" if options.prompt_logprobs is None else "prompt_logprobs",
                f"a reply may hold at most {MAX_LOGPROBS:,} log-probabilities, counting each alternative of each "
                "token of each choice: ask for fewer of any of them",
                "reply_too_large",
            )
        max_tokens = asked or min(default_max_tokens, room, most_tokens)
        check_min_tokens(options.min_tokens, max_tokens)
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        for choice in range(options.n):
            sampling = replace(blank.sampling, seed=seed, choice=choice)
            jobs.append(replace(blank, prompt=prompt, sampling=sampling, max_tokens=max_tokens))
    return RequestSpec(
        jobs,
        options.n,
        options.stops,
        options.stream,
        options.include_usage,
        options.return_token_ids,
        grammar,
        skip_special_tokens=options.skip_special_tokens,
        includes_stop=options.includes_stop,
        logprobs=options.logprobs,
        prompt_logprobs=options.prompt_logprobs,
        repeated_bytes=options.repeated_bytes,
    )


def _most_tokens_with_logprobs(sampling: Sampling, n: int, prompts: list[list[int]]) -> int:
    """How long each answer may be within `MAX_LOGPROBS`."""
    if sampling.logprobs is None:
        return sys.maxsize
    scored = sum(map(len, prompts)) if sampling.score_prompt else 0
    return (MAX_LOGPROBS // (n * (sampling.logprobs + 1)) - scored) // len(prompts)


def _sampling(model: ServedModel, options: Options) -> Sampling:
    fields = {**model.sampling_defaults, **options.sampling}
    if fields["temperature"] < _GREEDY_BELOW or fields["top_p"] == 0:
        fields |= {"temperature": 0.0, "top_p": 1.0}
    if not 0 < fields["top_k"] < model.vocab_size:
        fields["top_k"] = 0
    bias = _logit_bias(model, options.logit_bias)
    logprobs = max((count for count in (options.logprobs, options.prompt_logprobs) if count is not None), default=None)
    return Sampling(
        **fields,
        bias_tokens=list(bias),
        bias_values=list(bias.values()),
        logprobs=logprobs,
        min_tokens=options.min_tokens,
    )


def _logit_bias(model: ServedModel, given: Mapping[str, Any]) -> dict[int, float]:
    bias = {}
    for key, value in given.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10 and int(key) < model.vocab_size):
            raise invalid("logit_bias", f"'{printable(key)}' is not a token id from 0 to {model.vocab_size - 1}")
        if type(value) not in (int, float) or not -100 <= value <= 100:
            raise invalid("logit_bias", f"the bias of token {key} must be a number from -100 to 100")
        bias[int(key)] = float(value)
    return bias
