"""A card's backends on the CPU: the same op sets in bfloat16, with the two ops that Paddle's CPU build lacks."""

import ctypes

import paddle

from tests.emulation.card import emulated_kernels
from worker.backend import Backend
from worker.ops import portable
from worker.ops.cuda.ops import CudaOps
from worker.ops.upload import upload


def supply_bfloat16(monkeypatch):
    """As on a card, operands must have one dtype, sums are in float32, and the result is rounded."""

    def widened(function):
        def call(*operands, **options):
            (dtype,) = {operand.dtype for operand in operands}
            return function(*(operand.astype("float32") for operand in operands), **options).astype(dtype)

        return call

    monkeypatch.setattr(paddle, "matmul", widened(paddle.matmul))
    monkeypatch.setattr(paddle.Tensor, "matmul", paddle.matmul)
    monkeypatch.setattr(paddle.nn.functional, "softmax", widened(paddle.nn.functional.softmax))
    monkeypatch.setattr(portable, "place_weights", upload)


def _copy(target, source):
    ctypes.memmove(target, source.ctypes.data, source.nbytes)


def open_gpu(device, geometry, threads, group):
    assert group.size == 1
    ops = CudaOps(geometry, threads, emulated_kernels(geometry), _copy)
    return Backend(ops, "an emulated GPU", lambda _: None, ops.wait)


def open_xpu(device, geometry, threads, group):
    assert group.size == 1
    from worker.ops.xpu import XpuOps  # The double of Paddle over PyTorch lacks what this imports.

    ops = XpuOps(geometry, threads)
    return Backend(ops, "an emulated XPU", lambda _: None, ops.wait)
