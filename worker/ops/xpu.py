"""The op set of an XPU: Paddle's ops in bfloat16, with its fused attention if that agrees with the plain one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ipc.errors import Refused
from worker.ops.bfloat16 import widen
from worker.ops.choice import PADDLE
from worker.ops.comparisons import compare_quantized
from worker.ops.fused import FusedAttention
from worker.ops.interface import Geometry, Ops
from worker.ops.portable import PortableOps
from worker.ops.reference import TOLERANCE, AttentionCase
from worker.ops.upload import layer_caches, upload

_CHUNKS = [range(70), range(300, 301), range(60, 69), range(1)]  # a prompt, a decode, a prompt's later part, one token


class XpuOps(PortableOps):
    def __init__(self, geometry: Geometry, threads: int) -> None:
        super().__init__(geometry, threads, "bfloat16")
        self._has_tried_quantized = False

    def map_bytes(self, memory: NDArray[np.uint8]) -> Tensor:
        """The first call tries the ops that widen such matrices. They take integers, for which an XPU has few."""
        if not self._has_tried_quantized:
            self._has_tried_quantized = True
            try:
                with without_fallback():
                    compare_quantized(self)
            except Exception as error:
                raise Refused(
                    f"Quantized weights do not work on this XPU with this build of Paddle ({_in_brief(error)}): serve "
                    "a 16-bit checkpoint without --quantization."
                ) from error
        return super().map_bytes(memory)


class FusedOps(XpuOps):
    def __init__(self, geometry: Geometry, threads: int) -> None:
        super().__init__(geometry, threads)
        self._paged = FusedAttention(geometry)


def choose_xpu_ops(geometry: Geometry, threads: int) -> tuple[Ops, str]:
    """The op set, and a few words on it for the start-up log.

    The kernel lies in a closed library, so only a trial tells whether it takes this geometry, and how it masks.
    """
    why = "PADDOCK_KERNELS asks"
    if geometry.window:
        why = "the fused one has no sliding windows"
    elif os.environ.get("PADDOCK_KERNELS") != PADDLE:
        try:
            compare_attention(geometry)
        except Exception as error:  # Paddle raises many kinds. If the card itself is at fault, the next op fails too.
            why = f"the fused one failed the start-up check ({_in_brief(error)})"
        else:
            return FusedOps(geometry, threads), "Paddle's XPU ops and fused attention in bfloat16"
    description = f"Paddle's XPU ops in bfloat16, with plain attention (slow), as {why}"
    return XpuOps(geometry, threads), description


def compare_attention(geometry: Geometry) -> float:
    """Raise unless the fused attention agrees with the plain one. Give the relative difference."""
    case, results = AttentionCase(geometry, _CHUNKS, head_norms=False), []
    for ops in (PortableOps(geometry, 1, "bfloat16"), FusedOps(geometry, 1)):
        (cache,) = layer_caches(upload(case.pool[None].view(np.uint8)))
        paging = ops.page(case.rows, upload)
        queries = ops.store_kv(upload(widen(case.qkv)), None, upload(case.rotation), paging, cache)
        results.append(ops.attend(queries, paging, cache).astype("float32").numpy())
    plain, fused = results
    difference = float((np.abs(fused - plain).max(1) / np.abs(plain).max(1)).max())
    if not difference < TOLERANCE:
        raise ArithmeticError(f"it differs from the plain attention by {difference:.1%} of a row's largest value")
    return difference


@contextmanager
def without_fallback() -> Iterator[None]:
    """An op that the card lacks raises, where Paddle would otherwise run it on the CPU in silence."""
    flag = "FLAGS_enable_api_kernel_fallback"
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: False})
    try:
        yield
    finally:
        paddle.set_flags(before)


def _in_brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
