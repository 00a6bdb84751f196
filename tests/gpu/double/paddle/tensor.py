"""Paddle's tensor, around one of PyTorch's."""

import operator

import numpy as np
import torch


def over_torch(function):
    """A function of PyTorch's tensors, as one of ours."""

    def call(*arguments, **options):
        return _wrap(function(*_unwrap(arguments), **options))

    return call


def _unwrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value.inner if isinstance(value, Tensor) else value


def _wrap(value):
    return Tensor(value) if isinstance(value, torch.Tensor) else [Tensor(each) for each in value]


class Tensor:
    def __init__(self, inner):
        self.inner = inner

    @property
    def shape(self):
        return list(self.inner.shape)

    @property
    def dtype(self):
        return str(self.inner.dtype).removeprefix("torch.")

    def data_ptr(self):
        assert self.inner.is_contiguous(), "a kernel would misread this tensor"
        return self.inner.data_ptr()

    def element_size(self):
        return self.inner.element_size()

    def get_tensor(self):
        return self

    def set(self, array, place):
        """As in Paddle, uint16 is bfloat16, memory that fits is kept, and a card is written on CUDA's legacy stream."""
        array = np.ascontiguousarray(array)
        dtype = torch.bfloat16 if array.dtype == np.uint16 else getattr(torch, array.dtype.name)
        if (self.inner.shape, self.inner.dtype, self.inner.device) != (array.shape, dtype, place.device):
            self.inner = torch.empty(array.shape, dtype=dtype, device=place.device)
        place.write(self.inner.data_ptr(), array)

    def numpy(self):
        values = self.inner.cpu()
        return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy().copy()

    def __array__(self, dtype=None, copy=None):
        return self.numpy().astype(dtype or self.dtype)

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    astype = over_torch(lambda x, dtype: x.to(getattr(torch, dtype)))
    view = over_torch(lambda x, dtype: x.view(getattr(torch, dtype)))
    transpose = over_torch(torch.permute)


for name in ("as_strided", "contiguous", "cpu", "flatten", "masked_fill", "mean", "reshape", "square", "unsqueeze"):
    setattr(Tensor, name, over_torch(getattr(torch.Tensor, name)))
for name in ("add", "sub", "mul", "floordiv", "mod", "gt", "ge", "getitem"):
    setattr(Tensor, f"__{name}__", over_torch(getattr(operator, name)))
