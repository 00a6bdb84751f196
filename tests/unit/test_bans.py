"""`min_tokens`, `bad_words` and `stop_token_ids`, from their checks to the tokens that a worker draws."""

import numpy as np
import pytest
from llguidance import LLMatcher

from ipc.codec import decode, encode
from ipc.leases import Place
from ipc.sampling import Sampling
from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.token_rules import bad_word_tokens, check_min_tokens, end_tokens_with
from launcher.frontend.vocabulary import Vocabulary
from tests.unit.test_grammar import TOKENIZER_JSON, VOCAB_SIZE
from tests.unit.test_sampler import using  # noqa: F401 (a fixture)
from worker import sampler
from worker.choosing import prepare_draws, read_tokens
from worker.matcher import Compiler
from worker.scheduler import Scheduler

VOCABULARY, COMPILER = Vocabulary(TOKENIZER_JSON), Compiler(TOKENIZER_JSON, VOCAB_SIZE)
A, B, C = map(VOCABULARY.id_of, "abc")
END, PROMPT = 2, [A, A]


def place(sampling, answer=(), end_tokens=(END,)):
    tokens = [*PROMPT, *answer]
    return decode(encode(Place(1, tokens, len(PROMPT), 42, list(end_tokens), sampling, [1], len(tokens) - 1, False)))


def generate(sampling, liked, *, sample=sampler.sample, journal=(), guess=lambda answer: [], end_tokens=(END,)):
    """The answer of a model that always prefers the tokens `liked`, in that order; or its grammar's error."""
    logits = np.zeros(VOCAB_SIZE, np.float32)
    logits[liked] = 20 - np.arange(len(liked)) / 2
    scheduler = Scheduler(64, 4, 64)
    scheduler.handle(place(sampling, journal, end_tokens))
    sequence = scheduler.sequences[1]
    if sampling.grammar:
        sequence.matcher = COMPILER.compile(sampling.grammar)
        for token in journal:
            sequence.matcher.consume(token)
    while chunks := scheduler.plan():
        [chunk] = chunks
        chunk.drafts = [token for token in guess(sequence.tokens[len(PROMPT) :]) if token != END][: 41 - chunk.end]
        draws = prepare_draws(chunks)
        if chunk.error:
            return str(chunk.error)
        drawn = sample(np.tile(logits, (len(draws.rows), 1)), draws)
        kept = chunk.keep(read_tokens(draws, drawn, range(len(draws.rows)), VOCAB_SIZE))
        for token in kept:
            if sequence.matcher and token.id not in end_tokens:
                sequence.matcher.consume(token.id)
        if not (len(kept) == 1 and scheduler.take_plain(chunk, kept[0].id)):
            scheduler.complete(chunk, kept)
    return sequence.tokens[len(PROMPT) :]


def test_no_end_token_comes_before_min_tokens(using):  # noqa: F811
    assert generate(Sampling(min_tokens=3), [END, A], sample=using) == [A, A, A, END]
    favoured = Sampling(min_tokens=2, bias_tokens=[B], bias_values=[100], repetition_penalty=1.01)
    assert generate(favoured, [B, END, A], sample=using, end_tokens=[END, B]) == [A, A, B]


def test_a_bad_word_is_never_completed_and_does_not_start_in_the_prompt(using):  # noqa: F811
    assert generate(Sampling(bad_words=[[A]]), [A, B], sample=using) == [B] * 40
    assert generate(Sampling(bad_words=[[A, A, A], [A, B]]), [A, B, C], sample=using)[:6] == [A, A, C] * 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "more", [{}, {"repetition_penalty": 1.02}, {"grammar": LLMatcher.grammar_from_regex("[abc]*")}], ids=range(3)
)
def test_an_answer_is_the_same_with_drafts_and_from_any_point_of_its_journal(seed, more):
    words, liked = [[A, A], [B, C, A], [C, B]], [END, A, B, C]
    sampling = Sampling(seed, temperature=1, min_tokens=17, bad_words=words, **more)
    answer, random = generate(sampling, liked), np.random.default_rng(seed)
    assert len(answer) > 17 and set(answer) == set(liked)
    assert not any(answer[start : start + len(word)] == word for word in words for start in range(len(answer)))
    assert generate(sampling, liked, guess=lambda known: answer[len(known) :][:6]) == answer
    assert generate(sampling, liked, guess=lambda known: random.choice([A, B, C], 3).tolist()) == answer
    assert all(generate(sampling, liked, journal=answer[:count]) == answer for count in range(len(answer)))


def test_a_step_is_launched_ahead_unless_a_bad_word_needs_the_last_token():
    def next_step(**settings):
        scheduler = Scheduler(64, 4, 64)
        scheduler.handle(place(Sampling(**settings)))
        return prepare_draws(scheduler.plan(scheduler.plan()))

    assert next_step(bad_words=[[A, B]]) is None
    assert next_step(bad_words=[[A]], min_tokens=2).edits["token"].tolist() == [END, A]
    assert next_step(bad_words=[[A]], min_tokens=1).edits["token"].tolist() == [A]


def test_a_grammars_end_overrules_min_tokens_and_a_dead_end_is_the_requests_error():
    grammar = LLMatcher.grammar_from_regex("b{1,3}")
    assert generate(Sampling(grammar=grammar, min_tokens=9), [END, B]) == [B, B, B, END]
    assert "bad_words or stop_token_ids" in generate(Sampling(grammar=grammar, bad_words=[[B]]), [END, B])
    assert "bad_words or stop_token_ids" in generate(Sampling(grammar=grammar), [END, B], end_tokens=[END, B])


def test_a_word_is_banned_with_and_without_a_space_before_it():
    runs = bad_word_tokens(VOCABULARY, VOCAB_SIZE, [END], [" the", "the", "\n"], [7])
    texts = [b"".join(map(VOCABULARY.bytes_of, run)) for run in runs if run != [7]]
    assert sorted(texts) == [b"\n", b" the", b"the"] and [7] in runs
    assert end_tokens_with([END], [9, END], VOCAB_SIZE) == [END, 9]


@pytest.mark.parametrize(
    ("check", "field"),
    [
        (lambda: check_min_tokens(5, 4), "min_tokens"),
        (lambda: check_min_tokens(-1, 4), "min_tokens"),
        (lambda: end_tokens_with([], [VOCAB_SIZE], VOCAB_SIZE), "stop_token_ids"),
        (lambda: end_tokens_with([], [1] * 257, VOCAB_SIZE), "stop_token_ids"),
        (lambda: bad_word_tokens(VOCABULARY, VOCAB_SIZE, [], [""]), "bad_words"),
        (lambda: bad_word_tokens(VOCABULARY, VOCAB_SIZE, [], ["马" * 40]), "bad_words"),
        (lambda: bad_word_tokens(VOCABULARY, VOCAB_SIZE, [], ["a"] * 1025), "bad_words"),
        (lambda: bad_word_tokens(VOCABULARY, VOCAB_SIZE, [0], [], range(1, VOCAB_SIZE)), "bad_words"),
        (lambda: bad_word_tokens(VOCABULARY, VOCAB_SIZE, [], [], [-1]), "bad_words_token_ids"),
    ],
)
def test_what_is_out_of_bounds_is_refused(check, field):
    with pytest.raises(ApiError) as raised:
        check()
    assert (raised.value.status, raised.value.param) == (400, field)
