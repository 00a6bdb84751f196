import json
from concurrent.futures import wait

import numpy as np
import pytest
from llguidance import LLMatcher

from ipc.leases import Place, Withdraw
from ipc.sampling import Sampling
from tests.cluster.harness import TINY
from tests.unit.sampling import sample
from worker.grammar import Grammars
from worker.matcher import Compiler, GrammarError
from worker.models.tokenizer import load_tokenizer
from worker.scheduler import Scheduler

FILE = TINY / "tokenizer.json"
TOKENIZER_JSON = FILE.read_text(encoding="utf-8")
TOKENIZER = load_tokenizer(TOKENIZER_JSON)
VOCAB_SIZE = json.loads((TINY / "config.json").read_text())["vocab_size"]
END_TOKENS = [2, 3]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "kind": {"enum": ["a", "b"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})


def place(lease, tokens, grammar):
    return Place(lease, tokens, 3, 500, END_TOKENS, Sampling(grammar=grammar), list(range(1, 33)), 0, False)


def placed(*places):
    scheduler, grammars = Scheduler(16, 4, 512), Grammars(FILE.parent, VOCAB_SIZE)
    for each in places:
        scheduler.handle(each)
        if each.sampling.grammar:
            grammars.begin(each)
    wait(grammars.building.values())
    return scheduler, grammars


@pytest.mark.parametrize("seed", range(5))
def test_random_logits_make_valid_json_and_the_journal_rebuilds_each_mask(seed):
    matcher, random = Compiler(TOKENIZER_JSON, VOCAB_SIZE).compile(GRAMMAR), np.random.default_rng(seed)
    tokens, sampling = [10, 11, 12], Sampling(seed, temperature=seed % 2, top_p=0.9, repetition_penalty=1.1)
    while True:
        allowed = matcher.allowed(END_TOKENS)
        scheduler, grammars = placed(place(1, tokens, GRAMMAR))
        assert not grammars.deliver(scheduler.sequences)
        assert (scheduler.sequences[1].matcher.allowed(END_TOKENS) == allowed).all()
        token = sample(random.normal(size=VOCAB_SIZE).astype(np.float32), sampling, tokens, 3, matcher).id
        if token in END_TOKENS:
            break
        matcher.consume(token)
        tokens = [*tokens, token]
    assert np.flatnonzero(allowed).tolist() == END_TOKENS
    answer = json.loads(TOKENIZER.decode(tokens[3:]))
    assert list(answer) == ["name", "kind"] and len(answer["name"]) <= 5 and answer["kind"] in ("a", "b")


def test_a_sequence_waits_for_its_matcher_only_to_sample_and_others_do_not_wait():
    scheduler, grammars = placed(place(1, [10, 11, 12], GRAMMAR), place(2, [10, 11, 12], ""))
    assert [chunk.samples for chunk in scheduler.plan()] == [False, True]
    grammars.deliver(scheduler.sequences)
    assert [chunk.samples for chunk in scheduler.plan()] == [True, True]


def test_a_bad_grammar_is_reported_and_a_withdrawn_one_is_dropped():
    scheduler, grammars = placed(place(1, [1, 1, 1], LLMatcher.grammar_from_regex("(")), place(2, [1, 1, 1], GRAMMAR))
    scheduler.handle(Withdraw(2))
    ((sequence, error),) = grammars.deliver(scheduler.sequences)
    assert sequence.placed.lease == 1 and "regex" in error and not grammars.building


def test_a_token_outside_the_grammar_is_an_error_and_spoils_no_copy():
    matcher = Compiler(TOKENIZER_JSON, VOCAB_SIZE).compile(GRAMMAR)
    copy = matcher.copy()
    with pytest.raises(GrammarError):
        matcher.consume(TOKENIZER.token_to_id("x"))
    assert copy.allowed([])[TOKENIZER.token_to_id("{")]
