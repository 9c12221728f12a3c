"""Adafactor's update of one matrix, in fewer passes over it than Mesh-TF's ops take.

The unclipped update is the gradient scaled by row and by column. So its size follows from the
squared gradient, which the statistics need anyway, and the update itself is never stored.
"""

from typing import Any

import jax
import jax.numpy as jnp


def update(
    weights: Any,
    gradient: Any,
    by_row: Any,
    by_column: Any,
    decay: Any,
    rate: Any,
    *,
    epsilon: float,
    least_scale: float | None,
    clipping_threshold: float | None,
    sums_as_products: bool,
) -> tuple[Any, Any, Any]:
    """Returns what to subtract from the weights, and the new mean squares by row and by column.

    With `least_scale`, the step is in proportion to the weights' size, or to that if it is more.
    """
    rows, columns = gradient.shape
    squares = gradient * gradient

    def summed(axis: int, factors: Any) -> Any:
        if sums_as_products:  # Faster on a CPU. An accelerator would round the operands.
            return squares @ factors if axis else factors @ squares
        return (squares * jnp.expand_dims(factors, 1 - axis)).sum(axis)

    by_row = decay * by_row + (1 - decay) * (summed(1, jnp.ones(columns)) / columns + epsilon)
    by_column = decay * by_column + (1 - decay) * (summed(0, jnp.ones(rows)) / rows + epsilon)
    # Mesh-TF normalizes the statistic that runs along the shorter side.
    row_factor = jax.lax.rsqrt(by_row / by_row.mean() if rows < columns else by_row)
    column_factor = jax.lax.rsqrt(by_column if rows < columns else by_column / by_column.mean())
    if least_scale is not None:
        rate = rate * jnp.maximum(jnp.sqrt(jnp.mean(weights * weights)), least_scale)
    if clipping_threshold is not None:
        size = jnp.sqrt(jnp.mean(summed(1, column_factor**2) * row_factor * row_factor) / columns)
        rate = rate / jnp.maximum(1, size / clipping_threshold)
    return gradient * row_factor[:, None] * column_factor * rate, by_row, by_column
