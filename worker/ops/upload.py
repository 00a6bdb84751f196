"""From numpy to Paddle, for whatever a step makes."""

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor


def upload(array: NDArray[Any]) -> Tensor:
    """A copy. In Paddle 3.3, `to_tensor` and `from_dlpack` each leak about 100 bytes a call, and this does not."""
    tensor = paddle.empty([0], array.dtype)
    place = paddle.framework._current_expected_place()  # type: ignore[attr-defined, no-untyped-call]
    tensor.get_tensor().set(array, place)
    return tensor
