"""This is not Paddle. It is a double, over PyTorch, of the calls that Paddock makes of Paddle on a GPU or a CPU.

With its parent folder first on PYTHONPATH, Paddock's own decoder, kernels, pools and graph logic run unchanged on a
machine that has a card and PyTorch. It keeps to Paddle's signatures, and has nothing that Paddock does not call.
"""

from types import SimpleNamespace

import torch

from paddle import device, distributed, nn  # noqa: F401
from paddle.device import CPUPlace, CUDAPlace  # noqa: F401
from paddle.tensor import Tensor, over_torch

torch.set_grad_enabled(False)
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # Paddle sums in float32.

uint8 = "uint8"


def empty(shape, dtype, place=None):
    return Tensor(torch.empty(shape, dtype=getattr(torch, dtype), device=(place or device.current_place()).device))


def zeros(shape, dtype):
    return Tensor(empty(shape, dtype).inner.zero_())


def arange(end, dtype):
    return Tensor(torch.arange(end, dtype=getattr(torch, dtype), device=device.current_place().device))


def from_dlpack(source):
    if isinstance(source, Tensor) or source.__dlpack_device__()[0] != 1:
        return Tensor(torch.from_dlpack(source))
    return Tensor(torch.from_numpy(source))  # PyTorch's DLPack refuses memory that is read-only.


@over_torch
def matmul(x, y, transpose_y=False):
    return x @ (y.mT if transpose_y else y)


@over_torch
def split(x, num_or_sections, axis=0):
    if isinstance(num_or_sections, int):
        assert x.shape[axis] % num_or_sections == 0
        return x.chunk(num_or_sections, axis)
    return x.split(num_or_sections, axis)


@over_torch
def concat(x, axis=0):
    return torch.cat(x, axis)


@over_torch
def gather(x, index, axis=0):
    return x.index_select(axis, index)


@over_torch
def scatter(x, index, updates):
    return x.index_copy(0, index.long(), updates)


@over_torch
def index_add(x, index, axis, value):
    return x.index_add(axis, index, value)


clip, equal, rsqrt, where = map(over_torch, (torch.clamp, torch.eq, torch.rsqrt, torch.where))
floor, zeros_like, index_put_ = map(over_torch, (torch.floor, torch.zeros_like, torch.index_put_))
Tensor.matmul = matmul

_C_ops = SimpleNamespace(empty=empty)
framework = SimpleNamespace(_current_expected_place=device.current_place)
base = SimpleNamespace(
    core=SimpleNamespace(
        set_num_threads=torch.set_num_threads,
        CUDAGraph=SimpleNamespace(gen_new_memory_pool_id=torch.cuda.graph_pool_handle),
    )
)
