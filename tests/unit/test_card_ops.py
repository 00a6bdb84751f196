"""What a card runs, on the CPU: whole models in bfloat16, the batched attention, and `paddock check`'s trials."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from ipc.errors import Refused
from tests.cluster.replayer import ReplayingRunner, StrictRecorder
from tests.emulation.backends import open_gpu, open_xpu, supply_bfloat16
from tests.emulation.grouped_contract import draw
from tests.emulation.kernel_contract import DECODE, GROUPED, MIXED
from tests.gpu.references import SPECIAL_CASES
from tests.unit import test_towers
from tests.unit.runner_harness import DATA, MEAN_TOLERANCE, TOLERANCE, Replica, Sequence, log_softmax, reference_errors
from worker import trials
from worker.backend import use_device
from worker.ops import paged
from worker.ops.bfloat16 import widen
from worker.ops.comparisons import experts_of, linear_of
from worker.ops.cuda import kernels, sampling
from worker.ops.cuda import ops as cuda_ops
from worker.ops.cuda.grouped import GroupedKernels
from worker.ops.cuda.kernels import Kernels
from worker.ops.portable import PortableOps
from worker.ops.quantized import Quantized
from worker.ops.reference import AttentionCase
from worker.ops.reference_weights import MatrixCase, MixtureCase, activate, compare, rms_norm
from worker.ops.upload import layer_caches, overwrite, upload
from worker.paddle_runner import PaddleRunner

RUNNERS = {"gpu": partial(ReplayingRunner, open_backend=open_gpu), "xpu": partial(PaddleRunner, open_backend=open_xpu)}


@pytest.fixture
def bfloat16(monkeypatch):
    supply_bfloat16(monkeypatch)
    monkeypatch.setattr(kernels, "MOST_PARTS", 2)  # An emulated warp is slow, even with nothing to do.
    monkeypatch.setattr(sampling, "ROW_WARPS", 2)


@pytest.mark.parametrize("card", RUNNERS)
@pytest.mark.parametrize("model", ["tiny-qwen2", "tiny-qwen3"])  # biases, and head norms
def test_text_models_give_their_reference_answers(bfloat16, card, model):
    replica = Replica(DATA / "models" / model, runner=RUNNERS[card], max_num_seqs=4)
    errors = reference_errors(replica, DATA / f"{model}.json")
    assert errors.max() <= TOLERANCE and errors.mean() <= MEAN_TOLERANCE
    assert card == "xpu" or replica.runners[0].recorder.replayed


@pytest.mark.parametrize("model", SPECIAL_CASES)
def test_experts_codes_and_windows_give_their_reference_answers_on_a_gpu(bfloat16, model):
    replica = Replica(DATA / "models" / model, runner=RUNNERS["gpu"], max_num_seqs=4)
    errors = reference_errors(replica, DATA / f"{model}.json")
    assert errors.max() <= TOLERANCE and errors.mean() <= MEAN_TOLERANCE
    assert replica.runners[0].recorder.replayed


@pytest.mark.parametrize("quantization", [pytest.param("wint8", marks=pytest.mark.heavy), "wint4"])
def test_experts_quantized_as_they_load_answer_on_a_gpu_as_in_float32(bfloat16, monkeypatch, quantization):
    monkeypatch.setenv("PADDOCK_KERNELS", "paddle")
    results = []
    for runner in (RUNNERS["gpu"], PaddleRunner):
        replica = Replica(DATA / "models/tiny-granitemoe", runner=runner, max_num_seqs=1, quantization=quantization)
        sequence = Sequence()
        steps = [replica.step([(sequence, tokens)], "all") for tokens in (range(5, 25), [7], [300])]
        results.append(log_softmax(np.concatenate(steps)))
    errors = np.abs(results[0] - results[1])
    assert errors.max() <= TOLERANCE and errors.mean() <= MEAN_TOLERANCE


@pytest.mark.parametrize("rows", [1, 9, 140])
def test_a_gpus_quantized_layer_matches_numpy_in_bands_and_with_biases(bfloat16, monkeypatch, rows):
    monkeypatch.setattr(cuda_ops, "BAND_WEIGHTS", 16 * 100)
    ops, form = open_gpu("gpu:0", GROUPED, 1, SimpleNamespace(size=1)).ops, Quantized(4, 64, 128, True)
    cases, x, norm, bias = (
        [MatrixCase(37, 100, form, seed=seed) for seed in (1, 2)],
        draw(rows, 100),
        draw(100),
        draw(37),
    )
    gate, up = (replace(linear_of(ops, case), bias=upload(bias)) for case in cases)
    gates, ups = (rms_norm(x, norm, GROUPED) @ case.weights[0].T + bias for case in cases)
    results = [
        (ops.project(upload(x), upload(norm), up), ups),
        (ops.project_gated(upload(x), upload(norm), gate, up), activate(gates, GROUPED) * ups),
        (ops.project_into(upload(x), up, upload(gates), True), gates + x @ cases[1].weights[0].T + bias),
    ]
    for result, expected in results:
        compare("the product", result.astype("float32").numpy(), expected)


def test_a_gpus_launches_for_experts_do_not_depend_on_the_routing_and_it_reads_nothing_back(monkeypatch):
    """The kernels never run here, so the ops have nothing to learn the routing from."""
    launches = []
    recorded = Kernels(GROUPED, lambda _: lambda name, grid, arguments: launches.append((name, grid)))
    ops = cuda_ops.CudaOps(GROUPED, 1, recorded, lambda *_: None)
    case = MixtureCase(GROUPED, (64, 64), (Quantized(4, 64, 64),) * 2, count=64, chosen=6)
    experts, norm, inputs = experts_of(ops, case), upload(case.norm), [upload(draw(4, 64) * each) for each in (0, 1)]
    monkeypatch.setattr(paddle.Tensor, "numpy", None)
    for x in inputs:
        ops.mix_experts(x, norm, experts, True)
    assert len(launches) == 14 and launches[:7] == launches[7:]
    sizes = [ops.mixture_bytes(rows, experts) for rows in range(1, 80)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("trial", [trials.quantized_matmul, trials.mixture])
def test_the_trials_of_codes_and_experts_pass_on_a_gpu_only_if_its_matmul_runs(bfloat16, monkeypatch, trial):
    monkeypatch.setattr(trials, "GEOMETRY", GROUPED)
    monkeypatch.setattr(trials, "open_backend", open_gpu)
    assert "of numpy" in trial("gpu:0")
    right = GroupedKernels.multiply

    def without_the_last_output(self, matrices, *arguments, **options):
        shorter = [each._replace(form=each.form._replace(outputs=each.form.outputs - 1)) for each in matrices]
        right(self, shorter, *arguments, **options)

    monkeypatch.setattr(GroupedKernels, "multiply", without_the_last_output)
    with pytest.raises(ArithmeticError):
        trial("gpu:0")


@pytest.mark.parametrize("card", RUNNERS)
def test_a_vision_model_gives_its_reference_answers(bfloat16, monkeypatch, card):
    monkeypatch.setattr(test_towers, "Replica", partial(Replica, runner=RUNNERS[card], max_num_seqs=1))
    errors = test_towers.reference_errors(test_towers.OCR, test_towers.cases_of("tiny-paddleocr_vl")[:1], 1)
    assert errors.max() <= TOLERANCE and errors.mean() <= MEAN_TOLERANCE


@pytest.mark.parametrize("chunks", [MIXED, DECODE, [range(3, 200)]], ids=["mixed", "decode", "long"])
@pytest.mark.parametrize("slab_elements", [1, 40_000, paged.SLAB_ELEMENTS])
def test_the_portable_attention_matches_numpy_in_slabs_of_any_size(monkeypatch, chunks, slab_elements):
    monkeypatch.setattr(paged, "SLAB_ELEMENTS", slab_elements)
    ops, case = PortableOps(GROUPED, 1), AttentionCase(GROUPED, chunks)
    pool, plan = case.pool.copy(), ops.page(case.rows, upload)
    (cache,) = layer_caches(pool[None].view(np.uint8))
    queries = ops.store_kv(*map(upload, (widen(case.qkv), case.head_norms, case.rotation)), plan, cache)
    assert case.check(pool, ops.attend(queries, plan, cache).numpy()) < 0.002
    for slab in plan.slabs:
        elements = slab.slots.shape[0] * slab.queries.shape[0] + slab.tiles.shape[0] * pool.shape[-1]
        assert elements <= slab_elements or slab.positions.shape[0] == 1


def test_the_number_of_slabs_does_not_follow_the_number_of_requests():
    case = AttentionCase(GROUPED, [range(length, length + 1) for length in range(180)])
    assert len(PortableOps(GROUPED, 1).page(case.rows, upload).slabs) == 3  # of 1, 2, and 3 or 4 blocks


@pytest.mark.parametrize("open_card", [open_gpu, open_xpu])
@pytest.mark.parametrize("logits", ["last", "none"])
def test_a_step_uploads_before_its_first_op_and_waits_once_after_its_last(bfloat16, monkeypatch, open_card, logits):
    events = []

    def noting(name, function):
        return lambda *arguments, **options: (events.append(name), function(*arguments, **options))[1]

    def open_noted(*arguments):
        backend = open_card(*arguments)
        for name in ("embed", "store_kv", "project"):
            setattr(backend.ops, name, noting("op", getattr(backend.ops, name)))
        return replace(backend, finish=noting("finish", backend.finish), upload=noting("upload", backend.upload))

    replica = Replica(DATA / "models" / "tiny-qwen3", runner=partial(PaddleRunner, open_backend=open_noted))
    monkeypatch.setattr("worker.ops.upload.overwrite", noting("upload", overwrite))
    replica.step([(Sequence(), [1, 2, 3]), (Sequence(), [4])], logits)
    assert [name for name, _ in groupby(events)] == ["upload", "op", "finish"]


@pytest.mark.parametrize("device", ["gpu:0", "xpu:1"])
def test_a_card_that_this_paddle_was_not_built_for_is_refused(monkeypatch, device):
    monkeypatch.setattr("paddle.device.is_compiled_with_cuda", lambda: False)
    monkeypatch.setattr("paddle.device.is_compiled_with_xpu", lambda: False)
    with pytest.raises(Refused, match=f"cannot use {device}: install"):
        use_device(device)


def test_the_attention_trial_passes_on_the_cpu():
    assert "of numpy" in trials.attention("cpu:0")


def test_the_graph_trial_passes_only_if_the_replay_does_the_work(monkeypatch):
    monkeypatch.setattr(trials, "GEOMETRY", GROUPED)
    monkeypatch.setattr(trials, "open_backend", lambda *arguments: StrictRecorder(open_gpu(*arguments)).backend)
    assert "replayed" in trials.graph_replay("gpu:0")
    monkeypatch.setattr(StrictRecorder, "capture", lambda _, run: partial(lambda result: result, run()))
    with pytest.raises(ArithmeticError):
        trials.graph_replay("gpu:0")
