"""T5's relative bias, kept as one value for each head and each offset of a key from a query."""

from typing import Any

import jax.numpy as jnp


def diagonals(values: Any, rows: int) -> Any:
    """[heads, n] -> [heads, rows, n - rows + 1], with `values[c - r + rows - 1]` at [r, c].

    By reshaping and not by a gather, whose gradient would be a scatter in no fixed order.
    """
    heads, count = values.shape
    repeated = jnp.tile(jnp.pad(values, [(0, 0), (0, 1)]), (1, rows))
    return repeated[:, : rows * count].reshape(heads, rows, count)[:, :, rows - 1 :]


def causal_bias(by_offset: Any | None, q: Any, k: Any) -> Any:
    """Hides later keys. `by_offset[h, j - i + length - 1]` is the bias for query i and key j."""
    (_, length, heads, _), memory = q.shape, k.shape[1]
    offsets = jnp.arange(1 - length, memory)
    if by_offset is None:
        by_offset = jnp.zeros((heads, offsets.size), q.dtype)
    return jnp.where(offsets > 0, -jnp.inf, by_offset)
