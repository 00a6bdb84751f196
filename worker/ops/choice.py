"""Which op set a worker runs: the fastest that works on this machine, unless PADDOCK_KERNELS names one."""

import os
from functools import cache
from importlib.util import find_spec

import numpy as np
import paddle
from numpy.typing import NDArray

from ipc.errors import Refused
from worker.ops.interface import Experts, Geometry, Linear, Mlp, Ops, Rows
from worker.ops.portable import PortableOps
from worker.ops.quantized import Quantized
from worker.ops.upload import layer_caches, upload

PADDLE = "paddle"
NOT_BUILT = "the native kernels were not built: install a C compiler, then install Paddock again"

_is_built = find_spec("worker.ops.native._kernels") is not None
if _is_built:
    from worker.ops.native._kernels import runnable_versions
    from worker.ops.native.ops import NativeOps


def runnable() -> list[str]:
    """The op sets that this machine can run, by name, in order of preference."""
    return [*runnable_versions(), PADDLE] if _is_built else [PADDLE]


def make_ops(name: str, geometry: Geometry, threads: int) -> Ops:
    return PortableOps(geometry, threads) if name == PADDLE else NativeOps(geometry, threads, name)


def choose_ops(geometry: Geometry, threads: int) -> tuple[Ops, str]:
    """The op set, and a few words on it for the start-up log."""
    forced, names = os.environ.get("PADDOCK_KERNELS"), runnable()
    if forced and forced not in names:
        why = f"this machine runs only {', '.join(names)}" if _is_built else NOT_BUILT
        raise Refused(f"PADDOCK_KERNELS={forced} is impossible, as {why}.")
    if forced and not _agrees_with_plain_c(forced):
        raise Refused(f"PADDOCK_KERNELS={forced} names kernels that gave wrong results on this machine: unset it.")
    name = forced or _fastest()

    description = "Paddle's own ops (slow)" if name == PADDLE else f"native {name} kernels"
    if forced:
        description += ", as PADDOCK_KERNELS asks"
    elif not _is_built:
        description += f", as {NOT_BUILT}"
    elif name != names[0]:
        description += f", as the {names[0]} kernels gave wrong results in the start-up check"
    return make_ops(name, geometry, threads), description


def warm_up() -> None:
    """Do now what the first `choose_ops` and the first calls of Paddle would do slowly."""
    paddle.gather(upload(_small_layer(_fastest())), upload(np.zeros(1, np.int32)))


def _fastest() -> str:
    return next(name for name in runnable() if _agrees_with_plain_c(name))


@cache
def _agrees_with_plain_c(name: str) -> bool:
    if name == PADDLE:
        return True
    expected = _small_layer("plain")
    # Some versions round the layer's activations to bfloat16. Not all round the mixture's to 8 bits in the same way.
    margins = np.array([0.02, 0.05])
    return bool((np.abs(_small_layer(name) - expected).max((1, 2)) < margins * np.abs(expected).max((1, 2))).all())


def _small_layer(name: str) -> NDArray[np.float32]:
    """A made-up decoder layer's output, and a mixture's, which pass through every kind of kernel."""
    count, width, head_dim, block_size = 23, 64, 32, 32
    ops = make_ops(name, Geometry(2, 1, head_dim, block_size, 1e-6), threads=1)
    random = np.random.default_rng(0)

    def linear(outputs: int, inputs: int) -> Linear:
        memory = np.empty(ops.matrix_bytes(outputs, inputs), np.uint8)
        ops.write_matrix(random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5, memory)
        return Linear(outputs, inputs, ops.map_matrix(outputs, inputs, memory), None)

    def quantized(outputs: int, bits: int) -> Linear:
        form = Quantized(bits, width, width)
        memory, halfway = np.empty(form.matrix_bytes(outputs), np.uint8), np.full((outputs, 1), 2**bits / 2, np.float32)
        form.write(random.integers(2**bits, size=(outputs, width), dtype=np.uint8), 0.2 / halfway, halfway, memory)
        return Linear(width, width, ops.map_bytes(memory), None, form)

    positions = np.arange(count, dtype=np.int32)
    rows = ops.page(Rows(positions, np.array([0, count], np.int32), np.zeros((1, 1), np.int32)), upload)
    (layer_cache,) = layer_caches(np.zeros((1, 2, 1, 1, 2 * block_size * head_dim), np.uint8))
    norm = paddle.from_dlpack(np.ones(width, np.float32))
    rotation = paddle.from_dlpack(random.random((count, head_dim), np.float32))

    hidden = ops.embed(linear(count, width), upload(positions))
    queries = ops.store_kv(ops.project(hidden, norm, linear(2 * width, width)), None, rotation, rows, layer_cache)
    hidden = ops.project_into(ops.attend(queries, rows, layer_cache), linear(width, width), hidden, True)
    activated = ops.project_gated(hidden, norm, linear(width, width), linear(width, width))
    # The experts get inputs of their own, and every row takes both. So no earlier rounding can change what they do.
    mlps = Mlp(quantized(2 * width, 4), quantized(2 * width, 4), quantized(2 * width, 8))
    experts = Experts(2, 2, upload(random.standard_normal(2 * width, np.float32) * width**-0.5), None, None, mlps)
    mixed = ops.mix_experts(upload(random.standard_normal((count, width), np.float32)), norm, experts, False)
    ops.wait()
    return np.stack([np.array(activated, np.float32), np.array(mixed, np.float32)])
