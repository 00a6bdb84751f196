"""The XPU's op set on the CPU, over strict doubles of its kernels, and the trials of `paddock check` for cards."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from ipc.errors import Refused
from tests.cluster.replayer import StrictRecorder
from tests.doubles.xpu_kernels import MOST_GATHERED, only_xpu_kernels, supply_xpu_kernels
from tests.emulation.backends import supply_bfloat16
from tests.emulation.kernel_contract import DECODE, GROUPED, MIXED
from tests.emulation.sampling_contract import HARD_STEPS, failing_step, random_step
from tests.gpu.references import SPECIAL_CASES
from tests.unit.runner_harness import DATA, MEAN_TOLERANCE, TOLERANCE, Replica, reference_errors
from tests.unit.sampling import assert_same_tokens
from worker import sampler, trials
from worker.backend import Backend
from worker.ops import dequantize, fused, xpu_sampler
from worker.ops.bfloat16 import widen
from worker.ops.comparisons import compare_quantized, linear_of
from worker.ops.interface import Geometry
from worker.ops.portable import PortableOps
from worker.ops.quantized import Quantized
from worker.ops.reference import AttentionCase
from worker.ops.reference_weights import MatrixCase
from worker.ops.upload import layer_caches, overwrite, upload
from worker.ops.xpu import FusedOps, XpuOps, choose_xpu_ops
from worker.paddle_runner import PaddleRunner


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.delenv("PADDOCK_KERNELS", raising=False)
    supply_bfloat16(monkeypatch)
    with only_xpu_kernels():
        yield supply_xpu_kernels(monkeypatch)


def open_xpu(device, geometry, threads, group):
    ops, description = choose_xpu_ops(geometry, threads)
    return Backend(ops, description, lambda _: None, ops.wait, make_sampler=partial(xpu_sampler.XpuSampler, ops.wait))


def stored(ops, case):
    pool, plan = case.pool.copy(), ops.page(case.rows, upload)
    (cache,) = layer_caches(pool[None].view(np.uint8))
    return pool, cache, ops.store_kv(*map(upload, (widen(case.qkv), case.head_norms, case.rotation)), plan, cache)


def attended(ops, queries, rows, cache):
    return ops.attend(queries, ops.page(rows, upload), cache).astype("float32").numpy()


@pytest.mark.parametrize("chunks", [MIXED, DECODE, [range(3, 200)]], ids=["mixed", "decode", "long"])
@pytest.mark.parametrize("call_tokens", [1, 300, fused.CALL_TOKENS])
def test_fused_attention_matches_numpy_in_calls_of_any_size(calls, monkeypatch, chunks, call_tokens):
    monkeypatch.setattr(fused, "CALL_TOKENS", call_tokens)
    ops, case = FusedOps(GROUPED, 1), AttentionCase(GROUPED, chunks)
    pool, cache, queries = stored(ops, case)
    assert case.check(pool, attended(ops, queries, case.rows, cache)) < 0.012
    assert all(tokens <= call_tokens or tokens in {chunk.stop for chunk in chunks} for _, tokens in calls)
    assert len(calls) == 1 or call_tokens <= 300


def test_any_rows_may_be_chosen_for_the_last_layer(calls):
    ops, case = FusedOps(GROUPED, 1), AttentionCase(GROUPED, [range(5, 40), range(9), range(70, 73)])
    _, cache, queries = stored(ops, case)
    wanted = np.array([0, 1, 20, 34, 46], np.int32)
    some = attended(ops, paddle.gather(queries, upload(wanted)), case.rows.select(wanted), cache)
    assert np.allclose(some, attended(ops, queries, case.rows, cache)[wanted], atol=0.01)


@pytest.mark.parametrize(
    ("make_ops", "chunks"),
    [(PortableOps, [range(64)] * 70), (FusedOps, [range(MOST_GATHERED + 5, MOST_GATHERED + 7)])],
    ids=["many queries", "a long context"],
)
def test_no_gather_has_more_indices_than_the_card_takes(calls, make_ops, chunks):
    geometry = Geometry(8, 1, 16, 16, 1e-6)
    ops, case = make_ops(geometry, 1), AttentionCase(geometry, chunks)
    pool, cache, queries = stored(ops, case)
    case.check(pool, attended(ops, queries, case.rows, cache))


@pytest.mark.parametrize("model", ["tiny-llama", "tiny-qwen3"])
def test_a_model_gives_its_reference_answers_with_fused_attention(calls, model):
    replica = Replica(DATA / "models" / model, runner=partial(PaddleRunner, open_backend=open_xpu), max_num_seqs=4)
    assert "fused attention" in replica.runners[0].description
    calls.clear()
    errors = reference_errors(replica, DATA / f"{model}.json")
    assert calls and errors.max() <= TOLERANCE and errors.mean() <= MEAN_TOLERANCE


@pytest.mark.parametrize("model", SPECIAL_CASES)
def test_experts_codes_and_windows_give_their_reference_answers(calls, model):
    replica = Replica(DATA / "models" / model, runner=partial(PaddleRunner, open_backend=open_xpu), max_num_seqs=4)
    assert ("no sliding windows" in replica.runners[0].description) == (model in ("tiny-gemma3", "tiny-mistral"))
    errors = reference_errors(replica, DATA / f"{model}.json")
    assert errors.max() <= TOLERANCE and errors.mean() <= MEAN_TOLERANCE


@pytest.mark.parametrize("form", [Quantized(8, 32, 32), Quantized(4, 32, 32), Quantized(4, 128, 256)])
def test_widening_is_exact_in_bands_of_one_panel(calls, monkeypatch, form):
    monkeypatch.setattr(dequantize, "BAND_WEIGHTS", 1)
    ops, case = PortableOps(GROUPED, 1), MatrixCase(37, form.columns - 3, form)
    linear, ids = linear_of(ops, case), np.array([36, 1, 16], np.int32)
    identity = upload(np.eye(case.inputs, dtype=np.float32))
    assert (ops.project_into(identity, linear, None, False).numpy() == case.weights[0].T).all()
    assert (ops.embed(linear, upload(ids)).numpy() == case.weights[0, ids]).all()


def test_quantized_weights_are_refused_at_the_start_if_the_card_widens_them_wrongly(calls, monkeypatch):
    assert compare_quantized(XpuOps(GROUPED, 1)) < 0.01
    monkeypatch.setattr(paddle, "floor", lambda x: x)
    runner = partial(PaddleRunner, open_backend=open_xpu)
    with pytest.raises(Refused, match=r"Quantized weights do not work on this XPU.*differs.*without --quantization"):
        Replica(DATA / "models" / "tiny-gptq", runner=runner)
    assert all(paddle.get_flags("FLAGS_enable_api_kernel_fallback").values())


@pytest.mark.parametrize(("vocab_size", "slab_rows"), [(3, 150), (256, 1), (1021, 150), (5000, 16)])
def test_the_sampler_draws_what_numpy_does_in_slabs_of_any_size(calls, monkeypatch, vocab_size, slab_rows):
    monkeypatch.setattr(xpu_sampler, "SLAB_LOGITS", slab_rows * vocab_size)
    draws, logits = random_step(vocab_size, 150)
    drawn = xpu_sampler.sample(upload(logits), draws)
    assert_same_tokens(draws, drawn, sampler.sample(logits, draws), vocab_size)


@pytest.mark.parametrize("name", HARD_STEPS)
def test_the_sampler_draws_what_numpy_does_at_the_edges_and_reads_no_logits_back(calls, monkeypatch, name):
    (draws, logits), widths, read = HARD_STEPS[name], [], paddle.Tensor.numpy
    monkeypatch.setattr(paddle.Tensor, "numpy", lambda values: widths.append(values.shape[1]) or read(values))
    drawn = xpu_sampler.sample(upload(logits), draws)
    assert_same_tokens(draws, drawn, sampler.sample(logits, draws), logits.shape[1])
    assert max(widths) == 1 + drawn.top_ids.shape[1]


def test_a_row_fails_alone_if_its_logits_are_not_finite_or_its_mask_allows_nothing(calls):
    draws, logits = failing_step()
    assert xpu_sampler.sample(upload(logits), draws).ids.tolist() == sampler.sample(logits, draws).ids.tolist()


def test_the_double_notices_a_kernel_that_the_card_lacks():
    words = upload(np.ones(3, np.int32))
    with pytest.raises(AssertionError, match="no bitwise_and for integer"), only_xpu_kernels():
        paddle.bitwise_and(words, words)


@pytest.mark.parametrize(
    ("cause", "words"), [("mask", "differs from the plain"), ("no kernel", "flash_attn_unpadded"), ("asked", "asks")]
)
def test_the_plain_attention_is_the_fallback_and_the_log_says_why(monkeypatch, cause, words):
    monkeypatch.setenv("PADDOCK_KERNELS", "paddle" if cause == "asked" else "")
    if cause != "no kernel":  # The CPU build really has none.
        supply_xpu_kernels(monkeypatch, aligns_ends=cause != "mask")
    ops, description = choose_xpu_ops(GROUPED, 1)
    assert type(ops) is XpuOps and "plain attention (slow)" in description and words in description


def test_the_fused_attentions_trial_compares_it_with_the_plain_one(monkeypatch):
    with monkeypatch.context() as patch:
        supply_xpu_kernels(patch)
        assert "of the plain attention" in trials.fused_attention("cpu:0")
    supply_xpu_kernels(monkeypatch, aligns_ends=False)
    with pytest.raises(ArithmeticError):
        trials.fused_attention("cpu:0")


def test_the_matmuls_trial_needs_a_right_product_in_bfloat16(monkeypatch):
    monkeypatch.setattr(trials, "open_backend", open_xpu)
    with pytest.raises(RuntimeError, match="`matmul` is not registered"):
        trials.matmul("xpu:0")
    supply_bfloat16(monkeypatch)
    assert "of numpy" in trials.matmul("xpu:0")
    right = paddle.matmul
    monkeypatch.setattr(paddle.Tensor, "matmul", lambda x, y, **options: right(x[:, 64:], y[:, 64:], **options))
    with pytest.raises(ArithmeticError):
        trials.matmul("xpu:0")


def test_the_ops_trial_runs_them_with_the_fallback_off(calls, monkeypatch, request):
    flag, seen, gelu = "FLAGS_enable_api_kernel_fallback", [], paddle.nn.functional.gelu
    request.addfinalizer(partial(paddle.set_flags, paddle.get_flags(flag)))
    monkeypatch.setattr(trials, "open_backend", open_xpu)
    monkeypatch.setattr(paddle.nn.functional, "gelu", lambda *both: seen.append(paddle.get_flags(flag)) or gelu(*both))
    assert "fallback to the CPU off" in trials.ops_on_the_card("xpu:0")
    assert calls and seen == [{flag: False}] * 2


def test_the_trial_of_a_captured_sum_passes_only_if_the_replay_sums(monkeypatch):
    def add_rank_1(values):
        overwrite(values, values.numpy() + trials._share(1))
        return values

    def open_recorded(*arguments):
        return StrictRecorder(Backend(None, "", add_rank_1, lambda: None)).backend

    monkeypatch.setattr(trials, "open_backend", open_recorded)
    trials._reduce_in_a_graph("gpu:0", SimpleNamespace(rank=0, size=2))
    monkeypatch.setattr(StrictRecorder, "capture", lambda _, run: partial(lambda result: result, run()))
    with pytest.raises(ArithmeticError):
        trials._reduce_in_a_graph("gpu:0", SimpleNamespace(rank=0, size=2))
