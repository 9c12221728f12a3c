"""Finds each row's likeliest token exactly, without the whole output layer.

A product in int8 gives each logit roughly, and Cauchy-Schwarz bounds its error. Only the tokens
whose bounds reach highest are computed in float32. If another could still be the best, all are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from meshrun.inference import quantization
from meshrun.inference.decoding.logits import Logits
from meshrun.layout.precision import UINT8, UINT8_ZERO, Int8Parts

CANDIDATES = 48
SMALLEST_VOCABULARY = 8192  # Below it, there is little to save.
_CHUNK, _FEWEST_ROWS = 16, 2
_SLACK = 1e-3  # For float32's own rounding, of a bound and of the logit that it must stay under.


class Screen(NamedTuple):
    values: Any  # [vocabulary, d_model] in uint8.
    parts: Int8Parts
    norms: Any  # Of each rounded row.
    error_norms: Any  # Of what rounding changed in it.


@jax.jit
def of_table(table: jax.Array) -> Screen:
    values, parts = quantization.quantize(table, True, UINT8)

    # Row by row, so that no second table is ever held in floats.
    def norms_of(row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        exact, integers, scale = row
        rounded = (integers.astype("float32") - UINT8_ZERO) * scale
        error = (exact - parts.mean) / parts.input_scale - rounded
        return jnp.linalg.norm(rounded), jnp.linalg.norm(error)

    return Screen(values, parts, *lax.map(norms_of, (table, values, parts.scale), batch_size=1024))


class Likeliest(NamedTuple):
    """All that a plain greedy search reads of the logits. It stands in for `Logits`."""

    logits: jax.Array  # [slots, 1], as are the ids.
    ids: jax.Array

    def top(self, _one: int) -> tuple[jax.Array, jax.Array]:
        return self.logits[..., None], self.ids[..., None]

    def sums(self) -> jax.Array:
        return self.logits

    def of(self, _ids: jax.Array) -> jax.Array:
        return self.logits


def likeliest(
    hidden: jax.Array, table: jax.Array, screen: Screen, matters: jax.Array, tries: jax.Array
) -> tuple[Likeliest, jax.Array]:
    """Returns the best token of each row that `matters`, and whether the screen was enough."""

    def unknown() -> tuple[jax.Array, jax.Array, jax.Array]:
        return jnp.zeros(len(hidden)), jnp.zeros(len(hidden), "int32"), jnp.zeros_like(matters)

    def from_all() -> tuple[jax.Array, jax.Array]:
        scores = lax.optimization_barrier(jnp.einsum("vd,rd->vr", table, hidden))
        every = Logits(scores.T[:, None], lie_transposed=True)
        return every.sums()[:, 0], every.top(1)[1][:, 0, 0]  # The sums show what is not finite.

    logits, ids, is_sure = lax.cond(tries, lambda: _screened(hidden, table, screen), unknown)
    is_enough = (is_sure | ~matters).all()
    logits, ids = lax.cond(is_enough, lambda: (logits, ids), from_all)
    return Likeliest(logits[:, None], ids[:, None]), is_enough


def _screened(
    hidden: jax.Array, table: jax.Array, screen: Screen
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row's best logit and token among the candidates, and whether none is better."""
    from meshrun.kernels.mixed_product import unsigned_by_signed  # Not every jax can import it.

    balanced = hidden * screen.parts.input_scale
    integers, scale = quantization.rounded_by_row(balanced)
    # For a single row, XLA would convert the whole table to int32.
    rows = jnp.pad(integers.astype("int8"), [(0, max(0, _FEWEST_ROWS - len(hidden))), (0, 0)])
    sums = lax.optimization_barrier(unsigned_by_signed(screen.values, rows))[:, : len(hidden)]
    sums -= UINT8_ZERO * integers.sum(-1).astype("int32")
    norm, error_norm = (
        jnp.linalg.norm(x, axis=-1) * (1 + _SLACK)
        for x in (balanced, balanced - integers * scale[:, None])
    )
    bounds = sums * jnp.outer(screen.parts.scale, scale)
    bounds += jnp.outer(screen.error_norms, norm) + jnp.outer(screen.norms, error_norm)
    top = Logits(bounds.T[:, None], True, _CHUNK).top(CANDIDATES)
    # Were the slice below merged into the search for these, XLA would sort all that it searches.
    highest, ids = (x[:, 0] for x in lax.optimization_barrier(top))
    ids = jnp.sort(ids)  # So that of equals the first wins, as among all.
    exact = jnp.einsum("rcd,rd->rc", table[ids], hidden)
    best, others = exact.max(-1), highest[:, -1] + hidden @ screen.parts.mean
    chosen = jnp.take_along_axis(ids, exact.argmax(-1)[:, None], -1)[:, 0]
    return best, chosen, others < best - _SLACK * (1 + jnp.abs(best))
