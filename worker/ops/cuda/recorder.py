"""Paddle's CUDAGraph, as the recorder that worker/graphs.py asks for."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.device.cuda import graphs

from worker.ops.upload import overwrite, upload

Result = TypeVar("Result")
_graph_class: Any = graphs.CUDAGraph


class CudaRecorder:
    upload = staticmethod(upload)

    def __init__(self, card: int) -> None:
        self._place = paddle.CUDAPlace(card)
        # Graphs never run at once, and each result is read before the next replay, so they share their working memory.
        self._memory_pool = paddle.base.core.CUDAGraph.gen_new_memory_pool_id()

    def overwrite(self, buffer: Tensor, array: NDArray[Any]) -> Tensor:
        """The copy is on CUDA's legacy stream, for which Paddle's stream waits."""
        address = buffer.data_ptr()
        if overwrite(buffer, array).data_ptr() != address:
            raise RuntimeError("a buffer of a captured graph has moved")
        return buffer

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
