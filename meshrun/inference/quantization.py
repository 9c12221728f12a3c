"""Rounds a matrix of weights to int8."""

import functools

import jax
import jax.numpy as jnp

from meshrun.layout.precision import INT8_LARGEST, UINT8, UINT8_ZERO, Int8Parts


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(matrix: jax.Array, balances_columns: bool, dtype: str) -> tuple[jax.Array, Int8Parts]:
    """Returns an [outputs, inputs] matrix in int8, and the parts that make it floats again."""
    matrix, input_scale, mean = matrix.astype("float32"), None, None
    if balances_columns:
        # The root shares a column's spread between the weights and the activations.
        mean, spread = matrix.mean(0), jnp.sqrt(matrix.std(0))
        input_scale = jnp.where(spread > 0, spread, 1)
        matrix = (matrix - mean) / input_scale
    values, scale = rounded_by_row(matrix)
    values += UINT8_ZERO if dtype == UINT8 else 0
    return values.astype(dtype), Int8Parts(scale, input_scale, mean)


def rounded_by_row(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whole numbers that fit in int8, still as floats, and each row's scale."""
    scale = jnp.abs(matrix).max(-1) / INT8_LARGEST
    return jnp.round(matrix / jnp.where(scale > 0, scale, 1)[:, None]), scale
