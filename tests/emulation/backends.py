"""A card's backends on the CPU: the same op sets in bfloat16, with the two ops that Paddle's CPU build lacks."""

import ctypes
import math
from contextlib import contextmanager
from functools import partial

import paddle

from tests.emulation.card import load_emulated
from tests.emulation.stream import EmulatedStream
from worker.backend import Backend
from worker.ops import portable
from worker.ops.cuda.kernels import Kernels, needed_programs
from worker.ops.cuda.ops import CudaOps
from worker.ops.cuda.sampler import CudaSampler
from worker.ops.cuda.sending import send
from worker.ops.cuda.transfers import Transfers
from worker.ops.upload import upload
from worker.ops.xpu_sampler import XpuSampler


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


def _all_reduce(group, values):
    if group.size > 1:
        total = values.astype("float32").numpy()
        group.all_reduce(total)
        total = upload(total).astype(values.dtype)
        ctypes.memmove(values.data_ptr(), total.data_ptr(), math.prod(values.shape) * values.element_size())


def open_gpu(device, geometry, threads, group):
    foreseen = []

    @contextmanager
    def compiling(plan):
        """From then on, a launch of a program that was not foreseen fails."""
        yield
        foreseen.extend(needed_programs(geometry, plan))

    def load(program):
        assert not foreseen or program in foreseen, f"{program} would be compiled in a step"
        return load_emulated(program)

    kernels, transfers = Kernels(geometry, load), Transfers(EmulatedStream())
    return Backend(
        CudaOps(geometry, threads, kernels, _copy),
        "an emulated GPU",
        partial(_all_reduce, group),
        transfers.finish,
        make_sampler=partial(CudaSampler, kernels.sampling, transfers),
        upload=partial(send, transfers),
        compiling=compiling,
    )


def open_xpu(device, geometry, threads, group):
    from worker.ops.xpu import XpuOps  # The double of Paddle over PyTorch lacks what this imports.

    ops, all_reduce = XpuOps(geometry, threads), partial(_all_reduce, group)
    return Backend(ops, "an emulated XPU", all_reduce, ops.wait, make_sampler=partial(XpuSampler, ops.wait))
