"""Bytes on a GPU, in a form that Paddle, PyTorch and CuPy wrap without a copy."""

import ctypes
from typing import Any

import numpy as np

_DL_CUDA = 2
_DEVICE_OFFSET = 8  # in a DLTensor, the device's type and index follow the data pointer
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CardArray:
    """Contiguous uint8. The pointer is valid in the card's primary context, while this object or a wrapper lives."""

    def __init__(self, index: int, pointer: int, shape: tuple[int, ...]) -> None:
        self.index, self.shape, self._pointer = index, shape, pointer

    def data_ptr(self) -> int:
        return self._pointer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self._pointer, False), "shape": self.shape, "typestr": "|u1"}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, self.index

    def __dlpack__(self, *, stream: object = None, max_version: object = None) -> Any:
        """Numpy builds the capsule and its deleter, and never reads the memory. Only the device is then wrong."""
        capsule = np.asarray(_Disguise(self)).__dlpack__()
        device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_OFFSET)
        device[0], device[1] = self.__dlpack_device__()
        return capsule


class _Disguise:
    def __init__(self, array: CardArray) -> None:
        self.keeps, self.__array_interface__ = array, array.__cuda_array_interface__
