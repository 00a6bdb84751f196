"""The op set made of the C kernels, which work on the tensors' memory.

Ops are queued, and run together in `wait`. A matmul streams enough weights to push the interpreter out of the core's
caches, so Python between the kernels would take several times as long as the same Python in one go.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.draws import Drawn, Draws
from worker.ops import layout
from worker.ops.bfloat16 import narrow
from worker.ops.interface import Experts, Gelu, Geometry, LayerCache, LayerNorm, Linear, Rows, Upload
from worker.ops.native._kernels import Kernels, mixture_bytes
from worker.ops.upload import upload

if TYPE_CHECKING:
    from worker.ops.native._kernels import Paging, Quantization, Weights

T = TypeVar("T")
GELU_CODES = {None: 0, "erf": 1, "tanh": 2}  # as in kernels.h
TOWER_BLOCK_SIZE = 256  # attention.h's span, so that a block never cuts a product short
SPLIT_ATTENTION_BYTES = 8 << 20  # the most that attention.h keeps while threads share a long context
TOWER_SLAB = 1024  # queries between two reports of progress


class ResultBuffer:
    """The memory of one op's results. Allocating it for each call would cost more than a small step's kernel."""

    def __init__(self) -> None:
        self._shape = (0, 0)
        self._memory = self._tensor = paddle.empty([0], "float32")

    def shaped(self, rows: int, width: int) -> Tensor:
        if (rows, width) != self._shape:
            if rows * width > self._memory.shape[0]:
                self._memory = paddle.empty([rows * width], "float32")
            self._shape = (rows, width)
            self._tensor = self._memory.as_strided([rows, width], [width, 1])
        return self._tensor


@dataclass(frozen=True)
class _Queue:
    kernels: Kernels
    calls: bytes
    arguments: list[object]

    def run(self) -> None:
        self.kernels.run(self.calls)


class NativeOps:
    def __init__(self, geometry: Geometry, threads: int, version: str) -> None:
        self._kernels = Kernels(version, threads)
        self._geometry = geometry
        self._embedded, self._projected, self._gated, self._queries, self._attended = (ResultBuffer() for _ in range(5))
        self._branch, self._workspace = ResultBuffer(), ResultBuffer()
        self._normalised, self._dense, self._tower_queries, self._tower_kv = (ResultBuffer() for _ in range(4))
        self._queued_arguments: list[object] = []  # kept alive, since the queue holds only addresses
        self._recording: list[_Queue] | None = None

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return layout.matrix_bytes(outputs, inputs)

    def write_matrix(self, values: NDArray[Any], memory: NDArray[np.uint8]) -> None:
        outputs, inputs = values.shape
        padded_outputs, padded_inputs = layout.padded_shape(outputs, inputs)
        if (padded_outputs, padded_inputs) != (outputs, inputs):
            values = np.pad(values, ((0, padded_outputs - outputs), (0, padded_inputs - inputs)))
        pairs = layout.pack(np.ascontiguousarray(narrow(values))).view(np.uint32)  # Whole pairs move much faster.
        memory.view(np.uint32).reshape(pairs.shape)[:] = pairs

    def map_matrix(self, outputs: int, inputs: int, memory: NDArray[np.uint8]) -> Tensor:
        return self.map_bytes(memory)

    def map_bytes(self, memory: NDArray[np.uint8]) -> Tensor:
        return paddle.from_dlpack(memory)

    def mixture_bytes(self, rows: int, experts: Experts) -> int:
        widest = max(experts.mlps.up.inputs, experts.mlps.up.outputs)
        return _workspace_bytes(rows, experts) + self.scratch_bytes(rows * experts.chosen, widest, 0)

    def scratch_bytes(self, rows: int, widest: int, context: int) -> int:
        return max(4 * rows * (widest + layout.PANEL), SPLIT_ATTENTION_BYTES)

    def page(self, rows: Rows, upload: Upload) -> tuple["Paging", list[Tensor]]:
        tensors = [upload(array) for array in (rows.positions, rows.starts, rows.block_tables)]
        return _paging(self._geometry, *tensors), tensors

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        count = ids.shape[0]
        out = self._embedded.shaped(count, table.inputs)
        self._queued_arguments += (table, ids, out)
        addresses = ids.data_ptr(), table.weight.data_ptr()
        self._kernels.embed(count, table.inputs, table.outputs, *addresses, _quantization(table), scale, out.data_ptr())
        return out

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self._linear(x, norm, linear, None, False, self._projected.shaped(x.shape[0], linear.outputs))

    def project_gated(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear) -> Tensor:
        return self._linear(x, norm, up, gate, False, self._gated.shaped(x.shape[0], up.outputs))

    def project_into(self, x: Tensor, linear: Linear, target: Tensor | None, add: bool) -> Tensor:
        out = self._branch.shaped(x.shape[0], linear.outputs) if target is None else target
        return self._linear(x, None, linear, None, add, out)

    def mix_experts(self, x: Tensor, norm: Tensor, experts: Experts, add: bool) -> Tensor:
        rows, mlps = x.shape[0], experts.mlps
        workspace = self._workspace.shaped(1, _workspace_bytes(rows, experts) // 4)
        self._queued_arguments += (x, norm, experts, workspace)
        least_sum = -1 if experts.least_sum is None else experts.least_sum
        self._kernels.mix_experts(
            rows,
            x.data_ptr(),
            (experts.count, experts.chosen, experts.router.data_ptr(), _address(experts.choice_bias), least_sum),
            self._weights(mlps.up, norm, mlps.gate),
            mlps.up.weight.shape[0] // experts.count,
            self._weights(mlps.down),
            mlps.down.weight.shape[0] // experts.count,
            workspace.data_ptr(),
            add,
            x.data_ptr(),
        )
        return x

    def add_normed(self, x: Tensor, norm: Tensor, target: Tensor) -> Tensor:
        rows, width = x.shape
        self._queued_arguments += (x, norm, target)
        epsilon = self._geometry.norm_epsilon
        self._kernels.add_normed(rows, width, x.data_ptr(), norm.data_ptr(), epsilon, target.data_ptr())
        return target

    def store_kv(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor, paging: Any, cache: LayerCache
    ) -> Tensor:
        geometry = self._geometry
        queries = self._queries.shaped(qkv.shape[0], geometry.query_heads * geometry.head_dim)
        self._queued_arguments += (qkv, head_norms, rotation, paging, cache, queries)
        self._kernels.store_kv(
            paging[0],
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            qkv.data_ptr(),
            rotation.data_ptr(),
            _address(head_norms),
            geometry.norm_epsilon,
            queries.data_ptr(),
        )
        return queries

    def attend(self, queries: Tensor, paging: Any, cache: LayerCache, slides: bool = False) -> Tensor:
        out = self._attended.shaped(*queries.shape)
        self._queued_arguments += (queries, paging, cache, out)
        keys, values = cache.keys.data_ptr(), cache.values.data_ptr()
        window = self._geometry.window if slides else 0
        self._kernels.attend(paging[0], window, keys, values, queries.data_ptr(), out.data_ptr())
        return out

    def encoder_scratch_bytes(self, rows: int, widest: int, heads: int, head_dim: int) -> int:
        keys_and_values = 4 * (rows + TOWER_BLOCK_SIZE) * heads * (head_dim + layout.PANEL)
        outgrown = 4 * rows * (widest + 8 * heads * head_dim)  # malloc may keep the results of smaller pictures
        return self.scratch_bytes(rows, widest, rows) + keys_and_values + outgrown

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        rows, width = x.shape
        out = self._normalised.shaped(rows, width)
        self._queued_arguments += (x, norm, out)
        weight, bias = norm.weight.data_ptr(), norm.bias.data_ptr()
        self._kernels.layer_norm(rows, width, x.data_ptr(), weight, bias, norm.epsilon, out.data_ptr())
        return out

    def dense(self, x: Tensor, linear: Linear, gelu: Gelu | None = None, onto: Tensor | None = None) -> Tensor:
        rows = x.shape[0]  # The kernel has copied all of x before it writes any result.
        out = self._dense.shaped(rows, linear.outputs) if onto is None else onto
        self._queued_arguments += (x, linear, out)
        weights = self._weights(linear, gelu=gelu)
        self._kernels.tower_linear(rows, x.data_ptr(), weights, onto is not None, out.data_ptr())
        return out

    def attend_all(self, qkv: Tensor, heads: int, rotation: Tensor | None, progress: Callable[[], None]) -> Tensor:
        """The decoder's two kernels, on a cache of their own. Each query poses as the last, so it sees all keys."""
        count, head_dim = qkv.shape[0], qkv.shape[1] // (3 * heads)
        blocks = math.ceil(count / TOWER_BLOCK_SIZE)
        table, last = upload(np.arange(blocks, dtype=np.int32)[None]), upload(np.full(count, count - 1, np.int32))
        written = upload(np.arange(count, dtype=np.int32)), upload(np.array([0, count], np.int32)), table
        geometry = Geometry(heads, heads, head_dim, TOWER_BLOCK_SIZE, 0)

        tiles_bytes = 2 * blocks * TOWER_BLOCK_SIZE * heads * (head_dim + -head_dim % layout.PANEL)
        cache, out = self._tower_kv.shaped(2, tiles_bytes // 4), self._tower_queries.shaped(count, heads * head_dim)
        self._queued_arguments += (qkv, rotation, written, last, cache, out)
        keys, values, queries = cache.data_ptr(), cache.data_ptr() + tiles_bytes, out.data_ptr()
        turns = _address(rotation)
        self._kernels.store_kv(_paging(geometry, *written), keys, values, qkv.data_ptr(), turns, 0, 0, queries)
        for first in range(0, count, TOWER_SLAB):
            slab = upload(np.array([first, min(first + TOWER_SLAB, count)], np.int32))
            self._queued_arguments.append(slab)
            # A task reads its queries before it writes their results.
            self._kernels.attend(_paging(geometry, last, slab, table), 0, keys, values, queries, queries)
            self.then(progress)
        return out

    def sample(self, logits: NDArray[np.float32], draws: Draws) -> Drawn:
        """It waits, and writes over the logits, which must be contiguous."""
        drawn = Drawn.empty(draws)
        self._kernels.sample(
            len(logits),
            logits.shape[1],
            logits.ctypes.data,
            draws.rows.ctypes.data,
            draws.edits.ctypes.data,
            len(draws.edits),
            draws.masks.ctypes.data,
            draws.masks.shape[1],
            drawn.ids.ctypes.data,
            drawn.logprobs.ctypes.data,
            drawn.top_ids.ctypes.data,
            drawn.top_logprobs.ctypes.data,
            drawn.top_ids.shape[1],
        )
        self.wait()
        return drawn

    def then(self, callback: Callable[[], None]) -> None:
        self._queued_arguments.append(callback)
        self._kernels.call(callback)

    def wait(self) -> None:
        queue = _Queue(self._kernels, self._kernels.take(), self._queued_arguments)
        self._queued_arguments = []
        if self._recording is not None:
            self._recording.append(queue)
        queue.run()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        self._recording = queues = list[_Queue]()
        try:
            result = work()
        finally:
            self._recording = None
        (queue,) = queues  # Between two waits, Paddle's own ops may have run, and they are not recorded.
        return result, queue.run

    def _linear(
        self, x: Tensor, norm: Tensor | None, linear: Linear, gate: Linear | None, add: bool, out: Tensor
    ) -> Tensor:
        self._queued_arguments += (x, norm, linear, gate, out)
        self._kernels.linear(x.shape[0], x.data_ptr(), self._weights(linear, norm, gate), add, out.data_ptr())
        return out

    def _weights(
        self, linear: Linear, norm: Tensor | None = None, gate: Linear | None = None, gelu: Gelu | None = None
    ) -> "Weights":
        if gate and self._geometry.activation == "gelu_tanh":
            gelu = "tanh"
        return (
            linear.inputs,
            linear.outputs,
            _address(norm),
            self._geometry.norm_epsilon,
            linear.weight.data_ptr(),
            _address(linear.bias),
            gate.weight.data_ptr() if gate else 0,
            _address(gate.bias) if gate else 0,
            _quantization(linear),
            GELU_CODES[gelu],
        )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else int(tensor.data_ptr())


def _quantization(linear: Linear) -> "Quantization":
    form = linear.quantized
    return (form.bits, form.group, form.columns, _address(linear.order)) if form else (0, 0, 0, 0)


def _workspace_bytes(rows: int, experts: Experts) -> int:
    up = experts.mlps.up
    return mixture_bytes(rows, up.inputs, up.outputs, experts.count, experts.chosen)


def _paging(geometry: Geometry, positions: Tensor, starts: Tensor, tables: Tensor) -> "Paging":
    sequences, table_width = tables.shape
    shape = (geometry.query_heads, geometry.kv_heads, geometry.head_dim, geometry.block_size, sequences, table_width)
    return (*shape, positions.data_ptr(), starts.data_ptr(), tables.data_ptr())
