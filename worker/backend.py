"""All that the runner does differently on a CPU, a GPU and an XPU."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from ipc.errors import Refused
from worker.collectives import Collectives
from worker.graphs import Recorder
from worker.ops.choice import choose_ops
from worker.ops.interface import Geometry, Ops
from worker.runner import Group


@dataclass(frozen=True)
class Backend:
    ops: Ops
    description: str
    all_reduce: Callable[[Tensor], None]  # in place, and in order with the ops
    finish: Callable[[], None]  # returns when the device has done all that it was given, and raises if it failed
    recorder: Recorder[Tensor] | None = None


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

        ops, description = choose_xpu_ops(geometry, threads)
        return Backend(ops, description, all_reduce, paddle.device.synchronize)

    # These need the gpu extra.
    from worker.ops.cuda.loader import WeightLoader
    from worker.ops.cuda.module import load_kernels
    from worker.ops.cuda.ops import CudaOps
    from worker.ops.cuda.recorder import CudaRecorder

    stream = paddle.device.current_stream().stream_base.cuda_stream  # type: ignore[union-attr]
    ops = CudaOps(geometry, threads, load_kernels(geometry, int(index), stream), WeightLoader(int(index), threads).copy)
    description = "Paddle's GPU ops and CUDA kernels in bfloat16"
    return Backend(ops, description, all_reduce, paddle.device.synchronize, CudaRecorder(int(index)))


def _reduce_in_shared_memory(ops: Ops, group: Group, share: Tensor) -> None:
    if group.size > 1:
        ops.then(partial(group.all_reduce, np.asarray(np.from_dlpack(share), np.float32)))
