"""Every kernel version that this CPU runs, against Paddle's own ops and against itself."""

import math
import time
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest
from ml_dtypes import bfloat16

from ipc.errors import Refused
from worker.ops import choice, layout
from worker.ops.interface import Geometry, Linear, Rows
from worker.ops.upload import layer_caches, upload

VERSIONS = [name for name in choice.runnable() if name != "paddle"]
SMALL = Geometry(query_heads=2, kv_heads=1, head_dim=16, block_size=16, norm_epsilon=1e-5)

every_version = pytest.mark.parametrize("version", VERSIONS)


def assert_close(actual, expected, version):
    tolerance = 1e-2 if version.endswith("bf16") else 1e-5  # Those versions round activations to bfloat16.
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def result(ops, tensor):
    ops.wait()
    return np.array(tensor)


def make_linear(ops, seed, outputs, inputs, has_bias=True):
    memory = np.full(ops.matrix_bytes(outputs, inputs), 0xFF, np.uint8)
    ops.write_matrix((normal(seed, outputs, inputs) * inputs**-0.5).astype(bfloat16), memory)
    bias = paddle.to_tensor(normal(seed + 1, outputs)) if has_bias else None
    return Linear(outputs, inputs, ops.map_matrix(outputs, inputs, memory), bias)


def linear_results(name, x, outputs, threads=2):
    """Each kind of projection of x, stacked."""
    ops = choice.make_ops(name, SMALL, threads)
    rows, inputs = x.shape
    x, norm = paddle.to_tensor(x), paddle.to_tensor(normal(1, inputs))
    first, second = make_linear(ops, 2, outputs, inputs), make_linear(ops, 4, outputs, inputs)
    unbiased = make_linear(ops, 6, outputs, inputs, has_bias=False)
    return np.stack(
        [
            result(ops, ops.project(x, norm, first)),
            result(ops, ops.project_gated(x, norm, first, second)),
            result(ops, ops.project_into(x, first, paddle.to_tensor(np.tile(normal(8, outputs), (rows, 1))), True)),
            result(ops, ops.project_into(x, unbiased, paddle.full([rows, outputs], np.nan), False)),
        ]
    )


class Attention:
    """One layer's KV for some sequences, in scattered blocks of a pool that starts as NaN."""

    def __init__(self, name, geometry, lengths, threads=2, head_norms=True):
        self.ops, self.slides = choice.make_ops(name, geometry, threads), geometry.window > 0
        head_dim, block_size = geometry.head_dim, geometry.block_size
        width = (geometry.query_heads + 2 * geometry.kv_heads) * head_dim
        self.qkv = [normal(sequence, length, width) for sequence, length in enumerate(lengths)]
        self.norms = paddle.to_tensor(1 + normal(0, 2 * head_dim) / 4) if head_norms else None
        angles = 3 * normal(1, max(lengths), head_dim // 2)
        self.rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        blocks = len(lengths) * math.ceil(max(lengths) / block_size)
        self.tables = np.random.default_rng(0).permutation(blocks).astype(np.int32).reshape(len(lengths), -1)
        self.pool = np.full((2, blocks, geometry.kv_heads, block_size * head_dim), 0xFFFF, np.uint16)
        (self.cache,) = layer_caches(self.pool[None].view(np.uint8))

    def store(self, chunks):
        """`chunks` maps a sequence to a range of its positions."""
        positions = np.concatenate(list(chunks.values())).astype(np.int32)
        rows = Rows(positions, np.cumsum([0, *map(len, chunks.values())], dtype=np.int32), self.tables[list(chunks)])
        qkv = paddle.to_tensor(np.concatenate([self.qkv[sequence][chunk] for sequence, chunk in chunks.items()]))
        rotation, paging = paddle.to_tensor(self.rotation[positions]), self.ops.page(rows, upload)
        queries = self.ops.store_kv(qkv, self.norms, rotation, paging, self.cache)
        return result(self.ops, queries), rows

    def attend(self, queries, rows):
        paging = self.ops.page(rows, upload)
        return result(self.ops, self.ops.attend(paddle.to_tensor(queries), paging, self.cache, self.slides))

    def step(self, chunks):
        return self.attend(*self.store(chunks))


def test_the_extension_is_built_and_finds_the_versions_of_this_cpu():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512_bf16": "avx512_bf16", "avx512_vnni": "avx512_vnni", "avx512": "avx512bw", "avx2": "avx2"}
    assert [*(name for name, flag in needs.items() if flag in flags), "plain", "plain_bf16"] == VERSIONS


@every_version
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 576, 96), (2, 17, 33), (7, 53, 15), (12, 64, 32), (13, 130, 47), (37, 31, 100), (131, 3001, 70)],
)
def test_projections_match_paddle(version, rows, inputs, outputs):
    x = normal(0, rows, inputs)
    for actual, expected in zip(linear_results(version, x, outputs), linear_results("paddle", x, outputs), strict=True):
        assert_close(actual, expected, version)


@every_version
def test_a_row_projects_the_same_in_any_batch_on_any_threads(version):
    x = normal(0, 150, 2051)
    together = linear_results(version, x, 41, threads=3)
    for rows in range(1, 15):
        part = slice(7 * rows, 8 * rows)
        assert (linear_results(version, x[part], 41, threads=1 + rows % 2) == together[:, part]).all()


@every_version
def test_silu_holds_far_from_zero(version):
    gates = np.float32([-1e30, -200, -80, -20, -3, -0.5, 0, 0.5, 3, 20, 200, 1e30])
    ops = choice.make_ops(version, SMALL, 1)
    zero = make_linear(ops, 0, len(gates), 2).weight
    gate, up = (Linear(len(gates), 2, zero, paddle.to_tensor(bias)) for bias in (gates, np.ones_like(gates)))
    actual = result(ops, ops.project_gated(paddle.zeros([1, 2]), paddle.ones([2]), gate, up))[0]
    np.testing.assert_allclose(actual, gates * np.exp(-np.logaddexp(0, -gates.astype(float))), rtol=1e-5, atol=1e-25)


@pytest.mark.parametrize("name", ["plain", "paddle"])
def test_embedding_gives_rows_and_zeros_outside_the_table(name):
    ops = choice.make_ops(name, SMALL, 1)
    actual = result(ops, ops.embed(make_linear(ops, 0, 37, 21), upload(np.int32([36, 0, -1, 17, 37]))))
    table = (normal(0, 37, 21) * 21**-0.5).astype(bfloat16).astype(np.float32)
    assert (actual == [table[36], table[0], np.zeros(21), table[17], np.zeros(21)]).all()


@every_version
@pytest.mark.parametrize(
    ("geometry", "head_norms"),
    [
        (Geometry(9, 3, 64, 64, 1e-5), False),
        (Geometry(1, 1, 16, 16, 1e-5), True),
        (Geometry(14, 2, 80, 48, 1e-5), True),
        (Geometry(2, 2, 128, 320, 1e-5), False),
        (Geometry(50, 1, 16, 32, 1e-5), False),
    ],
)
def test_attention_matches_paddle(version, geometry, head_norms):
    lengths = [531, 1, 18, 257]
    native, oracle = (Attention(name, geometry, lengths, head_norms=head_norms) for name in (version, "paddle"))
    for chunks in (
        {0: range(251), 2: range(17), 3: range(256)},
        {3: range(256, 257), 0: range(251, 531), 1: range(1), 2: range(17, 18)},
    ):
        (actual, _), (queries, rows) = native.store(chunks), oracle.store(chunks)
        assert_close(actual, queries, "float")
        stored, expected = (side.pool.view(bfloat16).astype(np.float32) for side in (native, oracle))
        written = ~np.isnan(expected)
        np.testing.assert_allclose(stored[written], expected[written], rtol=2**-7, atol=1e-6)  # a last bit may differ
        assert not np.nan_to_num(stored[~written]).any()

        oracle.pool[:] = native.pool
        attended = oracle.attend(queries, rows)
        assert_close(native.attend(queries, rows), attended, version)
        wanted = np.int32([0, 5, 250, 251])
        assert_close(native.attend(queries[wanted], rows.select(wanted)), attended[wanted], version)


@every_version
def test_attention_is_the_same_in_any_chunks_on_any_threads(version):
    geometry, lengths = Geometry(6, 2, 48, 48, 1e-5), [530, 300]
    whole = Attention(version, geometry, lengths, threads=1).step({0: range(530)})
    chunked, start = Attention(version, geometry, lengths, threads=3), 0
    for step, size in enumerate([1, 1, 1, 2, 13, 235, 1, 1, 1, 1, 3, 245, 17, 1, 7]):
        attended = chunked.step({1: range(20 * step, 20 * step + 20), 0: range(start, start + size)})
        assert (attended[20:] == whole[start : start + size]).all()
        start += size


@every_version
@pytest.mark.parametrize("window", [0, 600])
def test_a_context_split_among_threads_gives_the_same_attention(version, window):
    """One thread never splits a context. Two cut these five spans into pieces of one or more, and five into ones."""
    geometry, lengths = Geometry(6, 2, 32, 48, 1e-5, window), [1100, 40]
    alone = Attention(version, geometry, lengths, threads=1)
    queries, rows = alone.store({0: range(1100), 1: range(40)})
    wanted = np.arange(1000, 1140, dtype=np.int32)
    expected = alone.attend(queries[wanted], rows.select(wanted))
    for threads in (2, 5):
        split = Attention(version, geometry, lengths, threads)
        split.pool[:] = alone.pool
        # One row, the last of a span, drafts across two spans, and tiles that end in different spans
        for chosen in ([1099], [1023], range(1021, 1027), range(1010, 1030)):
            picked = np.int32([*chosen, 1139])
            assert (split.attend(queries[picked], rows.select(picked)) == expected[picked - 1000]).all()


@every_version
def test_attention_survives_scores_far_apart(version):
    native, oracle = (Attention(name, SMALL, [600], head_norms=False) for name in (version, "paddle"))
    queries, rows = native.store({0: range(600)})
    oracle.pool[:] = native.pool
    # Each query is one element, so rounding it changes no score's rank.
    spikes = np.where(np.arange(queries.shape[1]) % 16 == 3, np.float32(1e4), np.float32(0)) * np.sign(queries)
    assert_close(native.attend(spikes, rows), oracle.attend(spikes, rows), "bf16")


def test_attention_is_the_same_when_its_parts_outgrow_their_room():
    """Each KV head's parts take 3 MB, so two heads are split and two are not."""
    geometry, length = Geometry(192, 4, 16, 256, 1e-5), 330 * 256
    queries, results = normal(0, 1, 192 * 16), []
    rows = Rows(np.int32([length - 1]), np.int32([0, 1]), np.arange(330, dtype=np.int32)[None] % 7)
    for threads in (1, 2):
        attention = Attention(VERSIONS[0], geometry, [7 * 256], threads)
        attention.store({0: range(7 * 256)})
        results.append(attention.attend(queries, rows))
    assert (results[0] == results[1]).all()


def test_the_layout_is_the_documented_one():
    offsets = layout.offsets(32, 6)
    assert [offsets[0, 1], offsets[1, 0], offsets[0, 2], offsets[16, 0]] == [1, 2, 32, 96]


def test_more_threads_than_cores_finish_every_small_job():
    ops = choice.make_ops("plain", SMALL, 8)
    memory = np.empty(ops.matrix_bytes(160, 2), np.uint8)
    ops.write_matrix(np.ones((160, 2), np.float32), memory)
    linear, x, total = Linear(160, 2, ops.map_matrix(160, 2, memory), None), paddle.ones([5, 2]), paddle.zeros([5, 160])
    for _ in range(5000):
        ops.project_into(x, linear, total, True)
    assert (result(ops, total) == 10000).all()


def test_idle_threads_sleep_and_end_with_their_ops():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    before = thread_ids()
    ops = choice.make_ops("plain", SMALL, 3)
    result(ops, ops.project(paddle.ones([40, 64]), paddle.ones([64]), make_linear(ops, 0, 640, 64)))
    started = thread_ids() - before
    assert len(started) == 2
    while any(psutil.Process(thread).status() != psutil.STATUS_SLEEPING for thread in started):
        time.sleep(0.01)
    del ops
    while started & thread_ids():
        time.sleep(0.01)


def test_an_error_in_a_callback_drops_the_rest_of_the_queue():
    ops, calls = choice.make_ops("plain", SMALL, 1), []
    ops.then(lambda: 1 / 0)
    ops.then(lambda: calls.append("dropped"))
    with pytest.raises(ZeroDivisionError):
        ops.wait()
    ops.then(lambda: calls.append("next"))
    ops.wait()
    assert calls == ["next"]


def test_the_fastest_version_is_the_default(monkeypatch):
    monkeypatch.delenv("PADDOCK_KERNELS", raising=False)
    assert choice.choose_ops(SMALL, 1)[1] == f"native {VERSIONS[0]} kernels"


@pytest.mark.parametrize("name", choice.runnable())
def test_any_runnable_op_set_can_be_forced(monkeypatch, name):
    monkeypatch.setenv("PADDOCK_KERNELS", name)
    description = choice.choose_ops(SMALL, 1)[1]
    assert name in description.lower()
    assert "PADDOCK_KERNELS" in description


def test_an_impossible_op_set_is_refused(monkeypatch):
    monkeypatch.setenv("PADDOCK_KERNELS", "neon")
    with pytest.raises(Refused, match=r"PADDOCK_KERNELS=neon .* plain"):
        choice.choose_ops(SMALL, 1)


def test_a_version_that_fails_its_check_is_passed_over(monkeypatch):
    small_layer = choice._small_layer
    monkeypatch.setattr(choice, "runnable", lambda: ["plain_bf16", "plain", "paddle"])
    monkeypatch.setattr(choice, "_small_layer", lambda name: small_layer(name) * (1 if name == "plain" else 1.1))
    monkeypatch.setattr(choice, "_agrees_with_plain_c", choice._agrees_with_plain_c.__wrapped__)
    monkeypatch.delenv("PADDOCK_KERNELS", raising=False)
    assert choice.choose_ops(SMALL, 1)[1].startswith("native plain kernels, as the plain_bf16 kernels gave wrong")
    monkeypatch.setenv("PADDOCK_KERNELS", "plain_bf16")
    with pytest.raises(Refused, match="wrong results"):
        choice.choose_ops(SMALL, 1)
