"""All that the runner does differently on a CPU, a GPU and an XPU."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from ipc.errors import Refused
from worker.card_sampling import CardSampler
from worker.collectives import Collectives
from worker.graphs import Recorder
from worker.models.plan import Plan
from worker.ops.choice import choose_ops
from worker.ops.interface import Geometry, Ops, Upload
from worker.ops.upload import upload
from worker.runner import Group


@dataclass(frozen=True)
class Backend:
    ops: Ops
    description: str
    all_reduce: Callable[[Tensor], None]  # in place, and in order with the ops
    finish: Callable[[], None]  # returns when the device has done all that it was given, and raises if it failed
    recorder: Recorder[Tensor] | None = None
    make_sampler: Callable[[int, int], CardSampler] | None = None  # from the most rows and the vocabulary's size
    upload: Upload = upload  # for a step's inputs
    # Compiles the kernels that a plan's tensors need, while the body of the `with` loads the weights.
    compiling: Callable[[Plan], AbstractContextManager[object]] = nullcontext


def use_device(device: str) -> None:
    """Until this call a worker is on the CPU, and has no context on any card."""
    kind, _, index = device.partition(":")
    if kind == "cpu":
        paddle.device.set_device(kind)
        return
    if not (paddle.device.is_compiled_with_cuda() if kind == "gpu" else paddle.device.is_compiled_with_xpu()):
        raise Refused(f"This build of Paddle cannot use {device}: install one for {kind.upper()}, or use --device cpu.")
    if kind == "gpu":
        from cache_manager.pools.driver import enter

        enter(int(index))  # Paddle's guards restore the thread's earlier card, which must never be card 0 by default.
    os.environ[f"FLAGS_selected_{kind}s"] = index  # The collectives read this, and not the current device.
    paddle.device.set_device(device)


def open_backend(device: str, geometry: Geometry, threads: int, group: Group) -> Backend:
    use_device(device)
    kind, _, index = device.partition(":")
    if kind == "cpu":
        ops, description = choose_ops(geometry, threads)
        return Backend(ops, description, partial(_reduce_in_shared_memory, ops, group), ops.wait)

    all_reduce = Collectives(device, group).all_reduce if group.size > 1 else lambda _: None
    if kind == "xpu":
        from worker.ops.xpu import choose_xpu_ops  # It needs more of Paddle than the other devices do.
        from worker.ops.xpu_sampler import XpuSampler

        ops, description = choose_xpu_ops(geometry, threads)
        finish = paddle.device.synchronize
        return Backend(ops, description, all_reduce, finish, make_sampler=partial(XpuSampler, finish))
    return _open_gpu(int(index), geometry, threads, all_reduce)


def _open_gpu(card: int, geometry: Geometry, threads: int, all_reduce: Callable[[Tensor], None]) -> Backend:
    # Some of these need the gpu extra.
    from worker.ops.cuda.kernels import Kernels, needed_programs
    from worker.ops.cuda.loader import WeightLoader
    from worker.ops.cuda.module import Modules
    from worker.ops.cuda.ops import CudaOps
    from worker.ops.cuda.recorder import CudaRecorder
    from worker.ops.cuda.sampler import CudaSampler
    from worker.ops.cuda.sending import send
    from worker.ops.cuda.stream import CudaStream
    from worker.ops.cuda.transfers import Transfers

    stream = paddle.device.current_stream().stream_base.cuda_stream  # type: ignore[union-attr]
    modules = Modules(card, stream)
    kernels, transfers = Kernels(geometry, modules.load), Transfers(CudaStream(stream))
    return Backend(
        CudaOps(geometry, threads, kernels, WeightLoader(card, threads).copy),
        "Paddle's GPU ops and CUDA kernels in bfloat16",
        all_reduce,
        transfers.finish,
        CudaRecorder(card, transfers),
        partial(CudaSampler, kernels.sampling, transfers),
        partial(send, transfers),
        lambda plan: modules.compiling(needed_programs(geometry, plan)),
    )


def _reduce_in_shared_memory(ops: Ops, group: Group, share: Tensor) -> None:
    if group.size > 1:
        ops.then(partial(group.all_reduce, np.asarray(np.from_dlpack(share), np.float32)))
