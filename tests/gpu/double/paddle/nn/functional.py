from torch.nn import functional

from paddle.tensor import over_torch

silu = over_torch(functional.silu)


@over_torch
def softmax(x):
    return x.softmax(-1)


@over_torch
def gelu(x, approximate=False):
    return functional.gelu(x, approximate="tanh" if approximate else "none")


@over_torch
def layer_norm(x, normalized_shape, weight, bias, epsilon):
    return functional.layer_norm(x, [normalized_shape], weight, bias, epsilon)
