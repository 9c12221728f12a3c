"""Attention in ordinary XLA ops, with one bias for all rows. It keeps its weights in memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshrun.kernels import relative_bias

# Below any real score, and finite, so that a query that sees no key gets weights of zero.
LOWEST_SCORE = -1e30
QUERY_BLOCK = 512


class Operands(NamedTuple):
    q: Any  # [batch, length, heads, d_kv]
    k: Any  # [batch, memory, heads, d_kv], as is v.
    v: Any
    q_segments: Any  # [batch, length]. A query sees the keys of its own segment.
    k_segments: Any
    bias: Any | None = None  # [heads, length + memory - 1], by the key's offset.
    # [batch, heads, memory]. Mesh-TF's dropout scales a key's weight alike for all queries.
    keep: Any | None = None


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any | None


def forward(x: Operands, causal: bool) -> tuple[Any, Any]:
    """Returns the result, and for `backward` the weights as [batch, heads, length, memory]."""
    scores = _product(_by_head(x.q), _by_head(x.k), (3, 3), jnp.float32)
    bias = relative_bias.causal_bias(x.bias, x.q, x.k) if causal else x.bias
    if bias is not None:
        scores += relative_bias.diagonals(bias, x.q.shape[1])
    visible = x.q_segments[:, None, :, None] == x.k_segments[:, None, None, :]
    scores = jnp.where(visible, scores, -jnp.inf)
    powers = jnp.exp(scores - scores.max(axis=-1, keepdims=True, initial=LOWEST_SCORE))
    # The largest power is 1, unless no key is visible.
    weights = (powers * (1 / jnp.maximum(powers.sum(axis=-1, keepdims=True), 1))).astype(x.v.dtype)
    return _by_head(_product(weights, _dropout(_by_head(x.v), x.keep), (3, 2))), weights


def in_blocks(x: Operands, causal: bool) -> Any:
    """Returns the result of `forward`, and holds the weights of only a block of queries at once."""
    length, memory = x.q.shape[1], x.k.shape[1]
    if length <= QUERY_BLOCK:
        return forward(x, causal)[0]
    bias = relative_bias.causal_bias(x.bias, x.q, x.k) if causal else x.bias

    def with_block(number: Any, out: Any) -> Any:
        start = jnp.minimum(number * QUERY_BLOCK, length - QUERY_BLOCK)  # The last may overlap.
        q, segments = (
            jax.lax.dynamic_slice_in_dim(y, start, QUERY_BLOCK, 1) for y in (x.q, x.q_segments)
        )
        block = x._replace(q=q, q_segments=segments)
        if bias is not None:
            offsets = length - QUERY_BLOCK - start, QUERY_BLOCK + memory - 1
            block = block._replace(bias=jax.lax.dynamic_slice_in_dim(bias, *offsets, 1))
        return jax.lax.dynamic_update_slice_in_dim(out, forward(block, False)[0], start, 1)

    return jax.lax.fori_loop(0, -(-length // QUERY_BLOCK), with_block, jnp.zeros_like(x.q))


def backward(x: Operands, out: Any, weights: Any, d_out: Any, causal: bool) -> Gradients:
    del causal  # The weights are zero wherever a key was hidden.
    q, k, v, out, d_out = map(_by_head, (x.q, x.k, x.v, out, d_out))
    d_weights = _product(d_out, _dropout(v, x.keep), (3, 3), jnp.float32)
    deltas = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)
    d_scores = (weights * (d_weights - deltas[..., None])).astype(x.q.dtype)
    d_bias = None
    if x.bias is not None:
        # As a product, since a CPU is slow to sum over a leading dimension.
        ones = jnp.ones(len(d_scores), d_scores.dtype)
        summed = jnp.einsum("b,bhlm->hlm", ones, d_scores, preferred_element_type=jnp.float32)
        spread = jax.vjp(
            lambda bias: relative_bias.diagonals(bias, x.q.shape[1]), x.bias.astype(jnp.float32)
        )[1]
        d_bias = spread(summed)[0].astype(x.bias.dtype)
    return Gradients(
        _by_head(_product(d_scores, k, (3, 2))),
        _by_head(_product(d_scores, q, (2, 2))),
        _by_head(_dropout(_product(weights, d_out, (2, 2)), x.keep)),
        d_bias,
    )


def _by_head(x: Any) -> Any:
    """Swaps positions and heads. That moves whole vectors, where `einsum` would move numbers."""
    return x.swapaxes(1, 2)


def _product(left: Any, right: Any, summed: tuple[int, int], dtype: Any = None) -> Any:
    """Multiplies the matrices of each row and head, summing over one axis of each."""
    axes = ((summed[:1], summed[1:]), ((0, 1), (0, 1)))
    return jax.lax.dot_general(left, right, axes, preferred_element_type=dtype)


def _dropout(by_head: Any, keep: Any | None) -> Any:
    return by_head if keep is None else by_head * keep[..., None]
