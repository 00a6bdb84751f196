"""What `paddock check` tries on a device. Each raises with the cause, or says in a few words what it saw."""

import os
import pkgutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ipc.command import python_command, running
from ipc.group import SharedGroup, create_group
from ipc.memory import Handle
from worker.backend import Backend, open_backend, use_device
from worker.collectives import Collectives
from worker.graphs import Recorder
from worker.ops.bfloat16 import narrow, widen
from worker.ops.comparisons import compare_mixtures, compare_quantized
from worker.ops.interface import Geometry, LayerNorm, Linear, Ops, Upload
from worker.ops.portable import PortableOps
from worker.ops.reference import AttentionCase
from worker.ops.reference_draws import SamplingCase
from worker.ops.reference_weights import compare
from worker.ops.upload import layer_caches, upload
from worker.runner import Group

GEOMETRY = Geometry(query_heads=8, kv_heads=2, head_dim=128, block_size=64, norm_epsilon=1e-6)
ALL_REDUCE_DEADLINE_S = 40.0
_REDUCED_FLOATS = 1 << 20


def attention(device: str) -> str:
    """A worker's own KV write and attention, for prefill and decode together, against numpy."""
    backend = _open_alone(device)
    layer = _Layer(backend, [range(70), range(700, 701), range(60, 69), range(1)], upload)
    return f"{backend.description}: within {layer.check(layer.run()):.1%} of numpy"


def matmul(device: str) -> str:
    """The inputs are exact in bfloat16, so only the sum and its rounding can differ from numpy."""
    ops, random = _open_alone(device).ops, np.random.default_rng(0)
    x, weights = (widen(narrow(random.standard_normal((rows, 4096), np.float32))) for rows in (256, 1024))
    product = ops.dense(upload(x), _linear(ops, weights))
    ops.wait()
    error = compare("the product", product.numpy(), x @ weights.T)
    return f"{x.shape} by {weights.T.shape}: within {error:.1%} of numpy"


def quantized_matmul(device: str) -> str:
    return f"8 and 4 bits: within {compare_quantized(_open_alone(device).ops):.1%} of numpy"


def mixture(device: str) -> str:
    return f"16 and 4 bits: within {compare_mixtures(_open_alone(device).ops, GEOMETRY):.1%} of numpy"


def sampling(device: str) -> str:
    """A card's sampler and its copies, against numpy. Where steps overlap, the next one must get the tokens too."""
    return _sample(_open_alone(device))


def fused_attention(device: str) -> str:
    from worker.ops.xpu import compare_attention  # A GPU's trials need none of its imports.

    use_device(device)
    return f"within {compare_attention(GEOMETRY):.1%} of the plain attention"


def ops_on_the_card(device: str) -> str:
    """Every op of a decoder, a sampler and a vision tower, while Paddle may not move to the CPU one that it lacks."""
    paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
    backend, heads, width = _open_alone(device), 2, 2 * GEOMETRY.head_dim
    for each in (backend, replace(backend, ops=PortableOps(GEOMETRY, 1, "bfloat16"))):  # and the plain attention
        layer = _Layer(each, [range(70), range(700, 701)], upload)
        layer.check(layer.run())

    sliding = replace(GEOMETRY, window=40)
    layer = _Layer(replace(backend, ops=PortableOps(sliding, 1, "bfloat16")), [range(70)], upload, sliding)
    layer.check(layer.run())
    compare_quantized(backend.ops)
    compare_mixtures(backend.ops, GEOMETRY)
    _sample(backend)

    ops, ids, ones = backend.ops, upload(np.arange(4, dtype=np.int32)), upload(np.ones(width, np.float32))
    linear = _linear(ops, np.eye(width, dtype=np.float32))
    x = ops.embed(linear, ids)
    x = paddle.gather(paddle.scatter(x, ids, x), ids)
    x = ops.project_into(ops.project_gated(x, ones, linear, linear), replace(linear, bias=ones), x, True)
    x = ops.add_normed(x, ones, x)
    x = ops.layer_norm(ops.project(x, ones, linear).astype("float32"), LayerNorm(ones, ones, 1e-6))
    x = ops.dense(ops.dense(x, linear, "erf"), linear, "tanh", x)
    x = ops.attend_all(paddle.concat([x] * 3, 1), heads, upload(np.ones((4, width // heads), np.float32)), lambda: None)
    if not np.isfinite(x.numpy()).all():
        raise ArithmeticError("the result is not finite")
    return "a decoder's, a sampler's and a vision tower's ops ran with Paddle's fallback to the CPU off"


def graph_replay(device: str) -> str:
    """The graph is captured over buffers of zeros, as padding is, and only its replay sees the real step."""
    backend, inputs = _open_alone(device), []
    recorder = _recorder(backend, device)

    def upload_zeros(array: NDArray[Any]) -> Tensor:
        inputs.append((recorder.upload(np.zeros_like(array)), array))
        return inputs[-1][0]

    layer = _Layer(backend, [range(length, length + 1) for length in (0, 63, 64, 700)], upload_zeros)
    replay = recorder.capture(layer.run)
    for buffer, array in [*inputs, (layer.pool, layer.pool_before)]:
        recorder.overwrite(buffer, array)
    return f"replayed with new inputs: within {layer.check(replay()):.1%} of numpy"


def all_reduce(devices: list[str]) -> str:
    _run_ranks(_reduce, devices)
    return f"{len(devices)} ranks summed {4 * _REDUCED_FLOATS >> 20} MiB exactly"


def all_reduce_in_a_graph(devices: list[str]) -> str:
    _run_ranks(_reduce_in_a_graph, devices)
    return f"{len(devices)} ranks replayed a sum with new inputs, exactly"


def _sample(backend: Backend) -> str:
    assert backend.make_sampler
    case = SamplingCase()
    sampler = backend.make_sampler(*case.logits.shape)
    sampler.begin(case.draws)
    sampler.draw(backend.upload(case.logits), lambda logits: logits, backend.all_reduce)
    finish = sampler.end()
    awaited = backend.upload(-1 - np.arange(len(case.logits), dtype=np.int32))
    sampler.fill_in(awaited, 0)
    drawn = finish()
    assert drawn
    error = case.check(drawn)
    backend.finish()
    if sampler.overlaps and (awaited.numpy() != drawn.ids.clip(0)).any():
        raise ArithmeticError("the next step did not get the tokens that were drawn")
    return f"{len(case.logits)} rows got numpy's tokens, with log-probabilities within {error:.0e}"


def _run_ranks(work: Callable[[str, Group], None], devices: list[str]) -> None:
    """One process for each device. They meet as a replica's ranks do."""
    group, deadline = create_group(len(devices)), time.monotonic() + ALL_REDUCE_DEADLINE_S
    handle, name = group.handle, f"{work.__module__}:{work.__name__}"
    with ExitStack() as stack:
        ranks = []
        for rank, device in enumerate(devices):
            log = stack.enter_context(tempfile.TemporaryFile())
            numbers = map(str, (handle.pid, handle.fd, handle.inode, rank, len(devices)))
            process = stack.enter_context(
                running(python_command(__name__, name, device, *numbers), stdout=log, stderr=log)
            )
            ranks.append((device, process, log))
        while any(process.poll() != 0 for _, process, _ in ranks):
            for device, process, log in ranks:
                if process.poll():
                    log.seek(0)
                    ending = " ".join(log.read().decode(errors="replace").split())[-400:]
                    raise RuntimeError(f"the rank on {device} ended with status {process.returncode}: {ending}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the ranks did not finish within {ALL_REDUCE_DEADLINE_S:.0f} s")
            time.sleep(0.02)


def _reduce(device: str, group: Group) -> None:
    use_device(device)
    values = upload(_share(group.rank))
    Collectives(device, group).all_reduce(values)
    _check_sum(values, group.size)


def _reduce_in_a_graph(device: str, group: Group) -> None:
    backend = open_backend(device, GEOMETRY, 1, group)
    recorder = _recorder(backend, device)
    values = recorder.upload(np.zeros(_REDUCED_FLOATS, np.float32))
    replay = recorder.capture(partial(backend.all_reduce, values))
    recorder.overwrite(values, _share(group.rank))
    replay()
    backend.finish()
    _check_sum(values, group.size)


def _share(rank: int) -> NDArray[np.float32]:
    return np.arange(_REDUCED_FLOATS, dtype=np.float32) % 1021 + rank


def _check_sum(values: Tensor, ranks: int) -> None:
    if (values.numpy() != sum(map(_share, range(ranks)))).any():
        raise ArithmeticError("the sum is wrong")


def _recorder(backend: Backend, device: str) -> Recorder[Tensor]:
    if backend.recorder is None:
        raise ValueError(f"{device} has no graphs")
    return backend.recorder


def _linear(ops: Ops, weights: NDArray[np.float32]) -> Linear:
    outputs, inputs = weights.shape
    memory = np.empty(ops.matrix_bytes(outputs, inputs), np.uint8)
    ops.write_matrix(weights, memory)
    return Linear(outputs, inputs, ops.map_matrix(outputs, inputs, memory), None)


def _open_alone(device: str) -> Backend:
    group = create_group(1)
    return open_backend(device, GEOMETRY, 1, SharedGroup(group.handle, 0, 1, lambda: None))


class _Layer:
    def __init__(
        self, backend: Backend, chunks: list[range], upload_input: Upload, geometry: Geometry | None = None
    ) -> None:
        geometry = geometry or GEOMETRY
        self._backend, self._case = backend, AttentionCase(geometry, chunks, slides=geometry.window > 0)
        assert self._case.head_norms is not None
        self.pool_before = self._case.pool[None].view(np.uint8)
        self.pool = upload(self.pool_before)
        (self._cache,) = layer_caches(self.pool)
        self._paging = backend.ops.page(self._case.rows, upload_input)
        self._inputs = [upload_input(x) for x in (widen(self._case.qkv), self._case.head_norms, self._case.rotation)]

    def run(self) -> Tensor:
        ops, (qkv, head_norms, rotation) = self._backend.ops, self._inputs
        queries = ops.store_kv(qkv, head_norms, rotation, self._paging, self._cache)
        return ops.attend(queries, self._paging, self._cache, self._case.slides)

    def check(self, attended: Tensor) -> float:
        self._backend.finish()
        return self._case.check(self.pool.numpy()[0].view(np.uint16), attended.astype("float32").numpy())


if __name__ == "__main__":
    pid, fd, inode, own_rank, size = map(int, sys.argv[3:])
    own_group = SharedGroup(Handle(pid, fd, inode), own_rank, size, lambda: None)
    pkgutil.resolve_name(sys.argv[1])(sys.argv[2], own_group)
    own_group.barrier()  # Rank 0 holds the rendezvous.
    os._exit(0)  # as a worker ends: a collective library's own teardown may wait for ranks that have gone
