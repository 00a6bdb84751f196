"""PaddleRunner on the tiny checkpoints, and on made-up ones for the options that those lack."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from ipc.errors import Refused
from tests.unit.runner_harness import (
    DATA,
    EXPERT_MODELS,
    LONG_CONTEXT_MODELS,
    MEAN_TOLERANCE,
    PUBLISHED_MODELS,
    TINY_MODELS,
    TOLERANCE,
    Replica,
    Sequence,
    reference_errors,
)
from worker.ops.choice import runnable

LLAMA = DATA / "models" / "tiny-llama"
FASTEST = runnable()[0]
NATIVE = [name for name in runnable() if name != "paddle"]


@pytest.fixture
def kernels(request, monkeypatch):
    monkeypatch.setenv("PADDOCK_KERNELS", request.param)
    return request.param


def on(*names):
    return pytest.mark.parametrize("kernels", names, indirect=True)


def prompt(seed, length):
    return np.random.default_rng(seed).integers(100, size=length)


@pytest.mark.parametrize("model", TINY_MODELS)
@pytest.mark.parametrize(
    ("kernels", "ranks"),
    [(name, 1) for name in runnable()] + [(name, ranks) for name in (FASTEST, "paddle") for ranks in (2, 3)],
    indirect=["kernels"],
)
def test_the_tiny_models_give_their_reference_answers(kernels, ranks, model):
    errors = reference_errors(Replica(DATA / "models" / model, ranks), DATA / f"{model}.json")
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE / 3


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.parametrize("model", EXPERT_MODELS + LONG_CONTEXT_MODELS + PUBLISHED_MODELS)
@pytest.mark.parametrize(
    ("kernels", "ranks"),
    [(FASTEST, 1), (FASTEST, 2), ("paddle", 1), heavy("paddle", 2), heavy(FASTEST, 3)]
    + [heavy(name, 1) for name in NATIVE[1:]],
    indirect=["kernels"],
)
def test_experts_windows_and_published_formats_give_their_reference_answers(kernels, ranks, model):
    errors = reference_errors(Replica(DATA / "models" / model, ranks), DATA / f"{model}.json")
    assert errors.max() <= TOLERANCE
    assert errors.mean() <= MEAN_TOLERANCE / (1 if model in PUBLISHED_MODELS else 3)  # Those round activations.


@on(*NATIVE)
@pytest.mark.parametrize("ranks", [1, 3])
def test_logits_are_equal_whatever_the_batch_the_chunks_the_blocks_and_the_threads(kernels, ranks):
    assert_batches_do_not_matter(DATA / "models" / "tiny-qwen3", ranks)


@pytest.mark.parametrize(
    ("kernels", "ranks"),
    [(FASTEST, 2)] + [heavy(name, ranks) for name in NATIVE for ranks in (1, 3)],
    indirect=["kernels"],
)
@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ("models/tiny-granitemoe", None),
        ("models/tiny-ernie4_5_moe", "wint4"),
        ("models/tiny-gemma3", None),
        ("models/tiny-mistral", "wint8"),
        ("variants/w4a16-actorder", None),
    ],
)
def test_so_are_they_with_experts_windows_and_quantized_weights(kernels, ranks, model, quantization):
    assert_batches_do_not_matter(DATA / model, ranks, quantization)


def assert_batches_do_not_matter(folder, ranks, quantization=None):
    tokens = prompt(0, 300)
    alone = Replica(folder, ranks, quantization=quantization).step([(Sequence(), tokens)], logits="all")

    replica = Replica(folder, ranks, threads=3, block_size=48, quantization=quantization)
    sequence, others = Sequence(), [Sequence() for _ in range(31)]
    replica.step([(sequence, tokens[:100])], logits="none")
    for size in [1, 1, 2, 37, 114, 1, 1, 1, 42]:
        work = [(other, prompt(size + i, 1 + i % 3)) for i, other in enumerate(others)]
        work.insert(size % 32, (sequence, tokens[sequence.length : sequence.length + size]))
        assert (replica.step(work)[size % 32] == alone[sequence.length - 1]).all()


@on(FASTEST)
def test_a_step_of_512_sequences(kernels):
    replica = Replica(LLAMA, threads=2, blocks=1024)
    together = replica.step([(Sequence(), prompt(seed, 3)) for seed in range(512)])
    for seed in (0, 255, 511):
        assert (replica.step([(Sequence(), prompt(seed, 3))]) == together[seed]).all()


@on(*runnable())
def test_nan_in_one_sequence_reaches_no_other(kernels):
    def second_step(poison):
        replica, sequences = Replica(LLAMA), [Sequence() for _ in range(3)]
        replica.step([(sequence, prompt(i, 21)) for i, sequence in enumerate(sequences)])
        if poison:
            replica.pools[0][:, :, sequences[1].table] = 0xFF
        return replica.step([(sequence, prompt(i, 2)) for i, sequence in enumerate(sequences)])

    clean, poisoned = second_step(False), second_step(True)
    assert np.isnan(poisoned[1]).all()
    assert (poisoned[[0, 2]] == clean[[0, 2]]).all()


@on(FASTEST, "paddle")
def test_a_step_writes_only_its_own_blocks_and_reports_each_layer(kernels):
    replica, sequence = Replica(LLAMA), Sequence()
    replica.step([(sequence, prompt(0, 31))])
    before = replica.progress_calls
    assert replica.step([(sequence, [5])], logits="none").shape == (0, 384)
    assert replica.progress_calls - before >= 3
    assert np.flatnonzero((replica.pools[0] != 0xFF).any(axis=(0, 1, 3, 4))).tolist() == sorted(sequence.table)


@on(FASTEST, "paddle")
def test_a_restart_needs_no_files_and_goes_on_from_the_pool(kernels, tmp_path):
    unbroken, first, sequences = Replica(LLAMA, 2), Replica(LLAMA, 2), [Sequence(), Sequence()]
    for replica, sequence in zip((unbroken, first), sequences, strict=True):
        replica.step([(sequence, prompt(0, 21))])
    config = json.loads((LLAMA / "config.json").read_text())
    restarted = Replica(tmp_path / "gone", 2, config=config, weights=first.weights, pools=first.pools)
    assert (restarted.step([(sequences[1], [7])]) == unbroken.step([(sequences[0], [7])])).all()


@pytest.mark.parametrize(("writer", "reader"), [("plain", "paddle"), ("paddle", FASTEST)])
def test_one_op_set_reads_the_kv_that_another_wrote(monkeypatch, writer, reader):
    monkeypatch.setenv("PADDOCK_KERNELS", writer)
    first, sequence, tokens = Replica(LLAMA), Sequence(), prompt(0, 41)
    expected = first.step([(Sequence(), tokens)])
    first.step([(sequence, tokens[:40])])
    monkeypatch.setenv("PADDOCK_KERNELS", reader)
    actual = Replica(LLAMA, pools=first.pools).step([(sequence, tokens[40:])])
    np.testing.assert_allclose(actual, expected, atol=0.1)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("block_tables", [[256]], "outside the pool"),
        ("block_tables", [[-1]], "outside the pool"),
        ("positions", [14, 15, 16], "outside its block table"),
        ("positions", [2, 1, 0], "consecutive"),
        ("starts", [0, 4], "starts"),
    ],
)
def test_a_batch_that_would_stray_in_memory_is_an_error(field, value, message):
    replica = Replica(LLAMA)
    batch = replace(replica.batch([(Sequence(), [1, 2, 3])]), **{field: np.int32(value)})
    with pytest.raises(ValueError, match=message):
        replica.runners[0].forward(batch)


def made_up_checkpoint(folder, architecture, dtype):
    """One layer with every bias, tied embeddings, and sizes that divide by nothing."""
    hidden, width, vocab = 37, 53, 101
    config = {
        "architectures": [architecture],
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": width,
        "vocab_size": vocab,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 16,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "mlp_bias": True,
        "use_bias": True,
        "tie_word_embeddings": True,
        "rope_theta": 100,
        "rope_scaling": {"type": "linear", "factor": 2},
    }
    shapes = {"embed_tokens.weight": (vocab, hidden)}
    shapes |= {f"{n}norm.weight": (hidden,) for n in ("", "layers.0.input_layer", "layers.0.post_attention_layer")}
    attention = {"q": (144, hidden), "k": (48, hidden), "v": (48, hidden), "o": (hidden, 144)}
    mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    for module, matrices in (("self_attn", attention), ("mlp", mlp)):
        for name, shape in matrices.items():
            shapes[f"layers.0.{module}.{name}_proj.weight"] = shape
            shapes[f"layers.0.{module}.{name}_proj.bias"] = shape[:1]
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}": (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(bfloat16).astype(dtype)
        for name, shape in shapes.items()
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return {name.removeprefix("model.").removeprefix("layers.0."): t.astype(float) for name, t in tensors.items()}


def made_up_logits(tensors, tokens, interleaved):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}_proj.weight"].T + tensors[f"{name}_proj.bias"]

    def rope(x):
        pairs = x[..., ::2] + 1j * x[..., 1::2] if interleaved else x[..., :8] + 1j * x[..., 8:]
        return pairs * np.exp(1j * np.arange(len(x))[:, None, None] / 2 * 100 ** (-np.arange(8) / 8))

    x = tensors["embed_tokens.weight"][tokens]
    q, k, v = (linear(norm(x, "input_layernorm"), f"self_attn.{name}").reshape(len(x), -1, 16) for name in "qkv")
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", rope(q), rope(k).repeat(3, 1).conj()).real / 4))
    mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v.repeat(3, 1))
    x = x + linear(mixed.reshape(len(x), -1), "self_attn.o")
    gate, up = (linear(norm(x, "post_attention_layernorm"), f"mlp.{name}") for name in ("gate", "up"))
    x = x + linear(gate / (1 + np.exp(-gate)) * up, "mlp.down")
    return norm(x, "norm") @ tensors["embed_tokens.weight"].T


@on(FASTEST, "plain_bf16", "paddle")
@pytest.mark.parametrize(
    ("architecture", "dtype", "ranks"),
    [
        ("LlamaForCausalLM", np.float32, 1),
        ("LlamaForCausalLM", np.float16, 2),
        ("LlamaForCausalLM", bfloat16, 7),
        ("Ernie4_5ForCausalLM", bfloat16, 3),
    ],
)
def test_biases_tied_embeddings_and_odd_sizes_match_numpy(kernels, tmp_path, architecture, dtype, ranks):
    tensors, tokens = made_up_checkpoint(tmp_path, architecture, dtype), np.arange(101)[::-1]
    actual = Replica(tmp_path, ranks).step([(Sequence(), tokens)], logits="all")
    np.testing.assert_allclose(actual, made_up_logits(tensors, tokens, "Ernie" in architecture), atol=0.04)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, r"no tensor model\.layers\.1\.mlp\.up_proj\.weight"),
        (np.zeros((64, 160), bfloat16), r"up_proj\.weight has shape \[64, 160\].*\[160, 64\]"),
        (np.zeros((160, 64), np.int8), r"up_proj\.weight is I8"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, tensor, message):
    shutil.copy(LLAMA / "config.json", tmp_path)
    tensors = load_file(LLAMA / "model.safetensors") | {"model.layers.1.mlp.up_proj.weight": tensor}
    save_file({name: t for name, t in tensors.items() if t is not None}, tmp_path / "model.safetensors")
    with pytest.raises(Refused, match=message):
        Replica(tmp_path)


def test_a_corrupt_file_is_named(tmp_path):
    shutil.copy(LLAMA / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes((LLAMA / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(Refused, match=r"model\.safetensors is corrupt"):
        Replica(tmp_path)


def test_without_the_extension_it_runs_on_paddle_and_says_why():
    script = """
import sys
sys.modules["worker.ops.native._kernels"] = None
from tests.unit.runner_harness import DATA, Replica, Sequence
replica = Replica(DATA / "models" / "tiny-llama")
print(replica.step([(Sequence(), [279, 282, 32])]).argmax(), replica.runners[0].description)
"""
    environment = os.environ | {"PADDOCK_KERNELS": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=DATA.parents[1], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith("108 Paddle's own ops (slow), as the native kernels were not built")
    assert "ccache" not in done.stderr
