"""Strict doubles of the XPU kernels whose limits matter, under the real Paddle's Python on the CPU.

`flash_attn_unpadded` follows Paddle's kernel for that device. Where the kernel trusts its caller, this asserts.
"""

from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import paddle

MOST_GATHERED = 32768

# The kernels that a P800 has, of those that Paddock may call, by their names in Paddle's xpu3_op_list.cc. "integer" is
# int32 and int64. `view_dtype` only relabels memory, on any device.
_FLOAT32 = "argsort cumsum exp floor gelu log reduce_max reduce_sum top_k_v2"
_FLOATS = "flash_attn_unpadded layer_norm matmul_v2 reduce_mean rsqrt silu softmax square"
_NUMBERS = """
    cast clip concat elementwise_add elementwise_floordiv elementwise_mul elementwise_sub empty equal expand_v2
    fill_any_like fill_constant flatten_contiguous_range gather greater_equal greater_than index_add index_put range
    reshape scale scatter slice split split_with_num transpose2 unsqueeze2 view_dtype where
"""
KERNELS = {
    "bfloat16": f"{_FLOATS} {_NUMBERS}".split(),
    "float32": f"{_FLOAT32} {_FLOATS} {_NUMBERS} elementwise_mod".split(),
    "integer": f"{_NUMBERS} elementwise_mod".split(),
}


@contextmanager
def only_xpu_kernels():
    """Fails if Paddle ran any other kernel meanwhile. Its own counts say which it ran, and on what kind of number."""
    core = paddle.base.core
    core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    try:
        yield
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    for name, counts in core.get_low_precision_op_list().items():
        for kind, count in zip(("float16", "bfloat16", "float32", "integer"), counts.split(","), strict=True):
            assert count == "0" or name in KERNELS.get(kind, ()), f"an XPU has no {name} for {kind}"


def supply_xpu_kernels(monkeypatch, *, aligns_ends=True):
    """Returns a list that gets the rows and tokens of each fused call. The vendor does not say how its mask aligns."""
    calls, real_gather = [], paddle.gather

    def gather(x, index, axis=0):
        assert index.shape[0] <= MOST_GATHERED, "the XPU's gather would crash"
        assert x.dtype != paddle.uint8, "the XPU has no gather for bytes"
        return real_gather(x, index, axis)

    def flash_attn_unpadded(q, k, v, q_starts, k_starts, seed, mask, most_q, most_k, scale, dropout, causal, *rest):
        assert (seed, mask, dropout, rest) == (None, None, 0, (False, True, ""))
        assert type(most_q) is type(most_k) is int and type(scale) is float and type(causal) is bool
        assert q.dtype == k.dtype == v.dtype == paddle.bfloat16 and q.ndim == k.ndim == 3 and k.shape == v.shape
        assert q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0 and q_starts.shape == k_starts.shape
        spans = []
        for starts, packed, most in ((q_starts, q, most_q), (k_starts, k, most_k)):
            assert starts.dtype == paddle.int32 and starts.ndim == 1
            edges = starts.numpy()
            assert edges[0] == 0 and edges[-1] == packed.shape[0]
            assert np.diff(edges).min() > 0 and np.diff(edges).max() == most
            spans.append([slice(*pair) for pair in pairwise(edges)])
        queries, keys, values = (x.astype("float32").numpy() for x in (q, k, v))
        assert np.isfinite(keys).all() and np.isfinite(values).all(), "an unwritten slot reached the kernel"
        keys, values = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (keys, values))
        out = np.empty_like(queries)
        for rows, tokens in zip(*spans, strict=True):
            scores = scale * queries[rows].transpose(1, 0, 2) @ keys[tokens].transpose(1, 2, 0)
            _, height, length = scores.shape
            if causal:
                scores[:, ~np.tri(height, length, length - height if aligns_ends else 0, bool)] = -np.inf
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[rows] = (weights / weights.sum(-1, keepdims=True) @ values[tokens].transpose(1, 0, 2)).swapaxes(0, 1)
        calls.append((q.shape[0], k.shape[0]))
        return paddle.to_tensor(out).astype("bfloat16"), None

    monkeypatch.setattr(paddle, "gather", gather)
    monkeypatch.setattr(paddle._C_ops, "flash_attn_unpadded", flash_attn_unpadded)
    monkeypatch.delattr(paddle._C_ops, "masked_fill")
    return calls
