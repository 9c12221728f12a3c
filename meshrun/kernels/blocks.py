"""Which blocks of scores hold anything, and the bias of each, worked out ahead of the kernels."""

from typing import Any

import jax.numpy as jnp

from meshrun.kernels import relative_bias

_AFTER_ALL = 2**30  # Padding is segment 0, yet comes last in a row.


def count(length: int, block: int) -> int:
    return -(-length // block)


def nonempty(q_segments: Any, k_segments: Any, q_block: int, k_block: int, causal: bool) -> Any:
    """Returns [batch, query blocks, key blocks], false only where no query sees any key."""
    q_low, q_high = (bound[:, :, None] for bound in _segment_bounds(q_segments, q_block))
    k_low, k_high = (bound[:, None, :] for bound in _segment_bounds(k_segments, k_block))
    overlap = (q_low <= k_high) & (k_low <= q_high)
    if causal:
        after_last_query = (jnp.arange(overlap.shape[1])[:, None] + 1) * q_block
        overlap &= jnp.arange(overlap.shape[2]) * k_block < after_last_query
    return overlap


def _segment_bounds(segments: Any, block: int) -> tuple[Any, Any]:
    rows, length = segments.shape
    ordered = jnp.where(segments == 0, _AFTER_ALL, segments)
    blocks = jnp.pad(ordered, [(0, 0), (0, -length % block)], mode="edge").reshape(rows, -1, block)
    return blocks.min(axis=-1), blocks.max(axis=-1)


def by_diagonal(nonempty: Any) -> Any:
    """Returns [batch, diagonals, query blocks]. Diagonal d pairs block i with d + i - (n - 1)."""
    _, q_blocks, k_blocks = nonempty.shape
    queries = jnp.arange(q_blocks)
    keys = jnp.arange(q_blocks + k_blocks - 1)[:, None] + queries - (q_blocks - 1)
    return nonempty[:, queries, keys.clip(0, k_blocks - 1)] & (keys >= 0) & (keys < k_blocks)


def spans(nonempty: Any) -> Any:
    """Replaces the last dimension by the first true index, and one past the last."""
    indices = jnp.arange(nonempty.shape[-1])
    stop = jnp.where(nonempty, indices + 1, 0).max(axis=-1)
    start = jnp.where(nonempty, indices, stop[..., None]).min(axis=-1)
    return jnp.stack([start, stop], axis=-1)


def bias_strip(by_offset: Any, own_length: int, own: int, other: int) -> Any:
    """Returns [heads, own, columns], of which each block's bias is a slice at `strip_column`.

    So the bias takes memory in proportion to the length, and stays in the GPU's cache.
    """
    other_length = by_offset.shape[1] + 1 - own_length
    padded = jnp.pad(by_offset, [(0, 0), (-own_length % own, -other_length % other)])
    return relative_bias.diagonals(padded, own)


def strip_column(own_index: Any, other_index: Any, own_length: int, own: int, other: int) -> Any:
    return (count(own_length, own) - 1 - own_index) * own + other_index * other
