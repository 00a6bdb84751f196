"""Paddle's CUDAGraph, as the recorder that worker/graphs.py asks for."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.device.cuda import graphs

from worker.ops.cuda.sending import send_into
from worker.ops.cuda.transfers import Transfers
from worker.ops.upload import upload

Result = TypeVar("Result")
_graph_class: Any = graphs.CUDAGraph


class CudaRecorder:
    upload = staticmethod(upload)

    def __init__(self, card: int, transfers: Transfers) -> None:
        self._place, self._transfers = paddle.CUDAPlace(card), transfers
        # Graphs never run at once, and each result is used before the next replay begins, so they share working memory.
        self._memory_pool = paddle.base.core.CUDAGraph.gen_new_memory_pool_id()

    def overwrite(self, buffer: Tensor, array: NDArray[Any]) -> Tensor:
        return send_into(self._transfers, buffer, array)

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        run()  # A first call may load a kernel or make a handle, which a capture forbids.
        paddle.device.synchronize()
        graph = _graph_class(self._place, pool_id=self._memory_pool)
        graph.capture_begin()
        result = run()
        graph.capture_end()

        def replay() -> Result:
            graph.replay()
            return result

        return replay
