"""Uploads of a step's inputs that, unlike those of worker/ops/upload.py, do not wait for the card."""

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.ops.cuda.transfers import Transfers


def send(transfers: Transfers, array: NDArray[Any]) -> Tensor:
    """Paddle's allocator reuses memory in the order of the stream, on which the copy takes its turn too."""
    dtype: Any = array.dtype.name
    return send_into(transfers, paddle.empty(list(array.shape), dtype), array)


def send_into(transfers: Transfers, tensor: Tensor, array: NDArray[Any]) -> Tensor:
    """The ops so far still see what the tensor held."""
    if (tuple(tensor.shape), tensor.element_size()) != (array.shape, array.itemsize):
        raise ValueError(f"{array.dtype} {list(array.shape)} does not fit a buffer of {tensor.dtype} {tensor.shape}")
    transfers.send(tensor.data_ptr(), array)
    return tensor
