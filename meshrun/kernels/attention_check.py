"""Compares the fused kernels with plain attention, on a small input shaped like a layer's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshrun.kernels import fused_attention, plain_attention
from meshrun.layout.forms import AttentionShape

_LARGEST_BLOCK = 128
_HEADS = 2


def largest_error(layer: AttentionShape, interpret: bool) -> Any:
    """Returns the worst error of the result and the gradients, each relative to its maximum."""
    x, d_out = sample(layer, _short_length(layer.length), _short_length(layer.memory))
    out, log_sums = fused_attention.forward(x, layer.causal, interpret)
    fused = (out, fused_attention.backward(x, out, log_sums, d_out, layer.causal, interpret))
    x, d_out = jax.tree.map(lambda a: a if a.dtype == "int32" else a.astype("float32"), (x, d_out))
    with jax.default_matmul_precision("highest"):
        out, weights = plain_attention.forward(x, layer.causal)
        plain = (out, plain_attention.backward(x, out, weights, d_out, layer.causal))
    # With one key, some gradients are zero. All others are far above 1.
    errors = jax.tree.map(
        lambda a, b: jnp.nan_to_num(abs(a - b), nan=jnp.inf).max() / abs(b).max(initial=1),
        fused,
        plain,
    )
    return jnp.stack(jax.tree.leaves(errors)).max()


def _short_length(length: int) -> int:
    """Returns a length of a few blocks, whose last block is as long as the real length's."""
    return min(length, 2 * _LARGEST_BLOCK + length % _LARGEST_BLOCK)


def sample(layer: AttentionShape, length: int, memory: int) -> tuple[plain_attention.Operands, Any]:
    """Returns operands and a result's gradient, for a packed row, a full one and an empty one."""

    def segments(size: int) -> Any:
        share = np.arange(size) / size
        packed = np.select([share < 0.2, share < 0.55, share < 0.9], [1, 2, 3])
        return jnp.array([packed, np.ones(size), np.zeros(size)], jnp.int32)

    keys = iter(jax.random.split(jax.random.key(0), 6))

    def normal(*shape: int, scale: float = 1.0) -> Any:
        return (scale * jax.random.normal(next(keys), shape)).astype(layer.dtype)

    q, k, v, d_out = (
        normal(3, size, _HEADS, layer.head_size, scale=scale)
        for size, scale in [(length, layer.head_size**-0.5), (memory, 1), (memory, 1), (length, 1)]
    )
    bias = normal(_HEADS, length + memory - 1) if layer.has_bias else None
    keep = (normal(3, _HEADS, memory) > -1).astype(q.dtype) * 1.25 if layer.has_dropout else None
    return plain_attention.Operands(q, k, v, segments(length), segments(memory), bias, keep), d_out
