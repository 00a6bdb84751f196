"""The drafter around a draft model, and the launcher's checks and sums for that model."""

import json
import shutil

import numpy as np
import pytest

from ipc.errors import Refused
from ipc.leases import Place
from ipc.sampling import Sampling, Token
from launcher.cli.dry_run import make_plan
from launcher.model.files import prepare_model, speculation_settings
from launcher.planning.packed_weights import packed_bytes
from launcher.planning.sizing import BlockCost, kv_shapes, size_pools
from launcher.settings.config import make_config
from launcher.settings.rules import resolve
from tests.cluster.harness import DATA, HASH_RUNNER, TINY
from worker.draft_model import ModelDrafter
from worker.models.spec import describe
from worker.scheduler import Scheduler
from worker.sequence import Chunk
from worker.stepping import HostSampling

BLOCK, VOCAB, BUDGET = 16, 100, 40


def after(tokens):
    return sum(int(token) * (index + 1) for index, token in enumerate(tokens)) % 97


class Summing:
    """A model whose next token depends on all that its blocks hold. Each step takes it one second."""

    def __init__(self):
        self.pool, self.now, self.widest, self.spoil = np.zeros((64, BLOCK), int), 0.0, 0, lambda logits: None

    def forward(self, batch):
        self.now, self.widest = self.now + 1, max(self.widest, len(batch.tokens))
        tables = batch.block_tables.repeat(np.diff(batch.starts), axis=0)
        blocks = tables[np.arange(len(tables)), batch.positions // BLOCK]
        assert blocks.all()
        self.pool[blocks, batch.positions % BLOCK] = batch.tokens
        logits = np.zeros((len(batch.logit_rows), VOCAB + 28), np.float32)
        for index, row in enumerate(batch.logit_rows):
            logits[index, after(self.pool[tables[row]].ravel()[: batch.positions[row] + 1])] = 1
        self.spoil(logits)
        return logits


class Bench:
    def __init__(self, blocks=60, positions=900):
        self.model, self.scheduler = Summing(), Scheduler(BLOCK, 64, 4096)
        limits = {"max_model_len": positions, "max_num_batched_tokens": BUDGET, "vocab_size": VOCAB}
        stepper = HostSampling(self.model, VOCAB + 28)
        self.drafter = ModelDrafter(stepper, blocks=blocks, block_size=BLOCK, clock=lambda: self.model.now, **limits)

    def add(self, length, max_len=5000, **sampling):
        lease = len(self.scheduler.sequences)
        tokens = np.random.default_rng(lease).integers(VOCAB, size=length).tolist()
        self.scheduler.handle(Place(lease, tokens, length, max_len, [], Sampling(**sampling), [1], length - 1, False))
        return self.scheduler.sequences[lease]

    def step(self, *sequences, right=4):
        """Each asks for four tokens, and goes on with so many of them and one other. Returns the drafts."""
        drafts = self.drafter.draft({each: count for each in sequences if (count := len(self.drafter.odds(each, 4)))})
        for sequence in sequences:
            tokens, draft, known = list(sequence.tokens), drafts.get(sequence, []), len(sequence.tokens)
            for token in draft:
                assert token == after(tokens)
                tokens.append(token)
            del tokens[known + right :]
            tokens.append(after(tokens) + (right < len(draft)))
            self.scheduler.complete(
                Chunk(sequence, known - 1, known, [], True, drafts=[]), list(map(Token, tokens[known:]))
            )
        return [drafts.get(each, []) for each in sequences]


def test_drafts_follow_the_real_tokens_however_much_was_kept():
    bench = Bench()
    sequences = [bench.add(length) for length in (1, 15, 16)]
    for right in np.random.default_rng(0).integers(5, size=40):
        assert list(map(len, bench.step(*sequences, right=right))) == [4] * 3


def test_a_long_prompt_is_read_in_pieces_while_others_get_drafts_and_not_for_a_short_answer():
    bench = Bench()
    long, short, ending = bench.add(130), bench.add(3), bench.add(200, max_len=205)
    lengths = [list(map(len, bench.step(long, short))) for _ in range(4)]
    assert lengths == [[0, 4]] * 3 + [[4, 4]] and bench.model.widest == BUDGET
    assert bench.drafter.odds(ending, 4) == []


def test_a_sequence_without_room_gets_drafts_once_another_is_gone():
    bench = Bench(blocks=3)
    first, second = bench.add(20), bench.add(21)
    assert list(map(len, bench.step(first, second))) == [4, 0]
    bench.scheduler.let_go(first)
    assert len(bench.step(second)[0]) == 4


def test_drafts_end_with_the_models_positions_and_free_their_blocks():
    bench = Bench(blocks=2, positions=32)
    sequence = bench.add(26)
    assert [len(bench.step(sequence)[0]) for _ in range(3)] == [4, 2, 0]
    assert len(bench.step(bench.add(20))[0]) == 4


@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (VOCAB, 9)], ids=["not finite", "padding"])
def test_a_failure_is_no_draft_and_lowers_the_odds_for_a_while(column, value):
    bench = Bench()
    sequence = bench.add(5, bias_tokens=[VOCAB + 50], bias_values=[1.0])
    (first,) = bench.drafter.odds(sequence, 1)
    bench.model.spoil = lambda logits: logits[:, column].fill(value)
    assert [bench.step(sequence) for _ in range(20)] == [[[]]] * 20
    odds = [bench.drafter.odds(sequence, 1)[0] for _ in range(400)]
    assert odds[10] < 0.2 and odds == sorted(odds) and 0.8 * first < odds[-1] < first


def test_the_time_of_a_token_is_measured_and_in_the_end_doubted():
    bench = Bench()
    sequence = bench.add(5)
    bench.step(sequence)
    assert bench.drafter.token_seconds == 1
    bench.model.now += 4000
    bench.drafter.odds(sequence, 1)
    assert bench.drafter.token_seconds < 0.01
    bench.step(sequence)
    assert bench.drafter.token_seconds == 1


def resolved(draft=None, **settings):
    wanted = {"speculative_config": {"model": str(draft)}} if draft else {}
    return resolve(make_config({"model": str(TINY), "device": "cpu"} | wanted | settings))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, ("ngram", 16, True)),
        ({"device": "gpu"}, None),
        ({"runner": HASH_RUNNER}, None),
        ({"speculative_config": {"method": "none"}}, None),
        ({"device": "xpu", "speculative_config": {"method": "ngram"}}, ("ngram", 16, False)),
        ({"draft": TINY}, ("draft_model", 6, False)),
    ],
)
def test_only_the_default_is_optional(settings, wanted):
    found = speculation_settings(prepare_model(resolved(**settings)))
    assert (found and (found.method, found.most_tokens, found.is_optional)) == wanted


def test_another_vocabulary_is_refused_but_other_padding_is_not(tmp_path):
    copy = shutil.copytree(TINY, tmp_path / "draft", ignore=shutil.ignore_patterns("*.safetensors"))
    (copy / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | {"vocab_size": 448}))
    assert prepare_model(resolved(copy), weights=False).settings.draft.vocab_size == 448
    with pytest.raises(Refused, match=r"The draft model .* cannot be used.*safetensors"):
        prepare_model(resolved(copy))
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(Refused, match=r"another vocabulary, in which token \d+ is 'b' and not 'a'"):
        prepare_model(resolved(copy))


def test_the_plan_counts_the_draft_model_where_it_runs():
    draft, layout = DATA / "models/tiny-qwen2", {"prefill": 1, "decode": 1, "decode_tp": 2, "max_model_len": 640}
    without, plan = make_plan(resolved(**layout)), make_plan(resolved(draft, **layout))
    assert [(pool["owner"], pool["mapped_by"]) for pool in plan["pools"] if pool["tier"] == "draft"] == [
        ("cache-decode", ["decode-0.0"])
    ]
    config = json.loads((draft / "config.json").read_text())
    more = {
        "weight_bytes": packed_bytes(config, "cpu", 1)[0],
        "request_kv_bytes": describe(config).kv_shape(0, 1).block_bytes(640),
    }
    for key, size in more.items():
        devices = zip(plan["memory"]["devices"], without["memory"]["devices"], strict=True)
        assert [ours[key] - theirs[key] for ours, theirs in devices] == [0, size, 0]
        assert plan["memory"]["host"][key] - without["memory"]["host"][key] == size


def test_draft_pools_come_out_of_the_same_budget_and_stop_growing():
    files = prepare_model(resolved(TINY, gpu_memory_utilization=1))
    shapes = kv_shapes(files.settings, describe(files.config))
    shape = shapes["mixed"][0]
    for room, blocks in ((200, 100), (2000, 2000 - 512)):
        budget = room * shape.block_bytes(64)
        assert size_pools(files.settings, shapes, budget).device_blocks == blocks
        assert size_pools(files.settings, shapes, 0, [(shape, budget)]).device_blocks == blocks
    cost = BlockCost(4096, 5, 3)
    assert all(cost.bytes(cost.blocks(each)) <= each < cost.bytes(cost.blocks(each) + 1) for each in range(200))
