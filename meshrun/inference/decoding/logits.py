"""What a search reads from a step's logits, without moving them.

A CPU computes them with the vocabulary as the first axis, and transposing would take a tenth of
its step.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax


class Logits:
    def __init__(self, scores: jax.Array, lie_transposed: bool = False, chunk: int = 128) -> None:
        """`scores` is [slots, beams, vocabulary], and each result starts with [slots, beams]."""
        self.scores = scores
        *self._rows, size = scores.shape
        self._width = math.gcd(size, chunk)
        self._lie_transposed = lie_transposed
        flat = scores.reshape(-1, size)
        # XLA cancels this transpose against the step's own.
        if lie_transposed:
            self._chunks, self._axes = flat.T.reshape(-1, self._width, len(flat)), (0, 1)
        else:
            self._chunks, self._axes = flat.reshape(len(flat), -1, self._width), (1, 2)

    @functools.cached_property
    def _chunk_maxima(self) -> jax.Array:
        """[rows, chunks]"""
        maxima = self._chunks.max(self._axes[1])
        return maxima.T if self._lie_transposed else maxima

    def sums(self) -> jax.Array:
        return self._chunks.sum(self._axes).reshape(self._rows)

    def log_sums(self) -> jax.Array:
        """Returns what a logit exceeds its log-probability by."""
        largest = self._chunk_maxima.max(-1)
        powers = jnp.exp(self._chunks - jnp.expand_dims(largest, self._axes))
        return (largest + jnp.log(powers.sum(self._axes))).reshape(self._rows)

    def of(self, ids: jax.Array, beams: jax.Array | None = None) -> jax.Array:
        """Returns the logits of `ids`, which is [slots, n], each in its own beam or in `beams`."""
        slots, count = self._rows
        rows = jnp.arange(slots)[:, None] * count + (jnp.arange(count) if beams is None else beams)
        return self._at(rows, ids // self._width, ids % self._width)

    def top(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Equals `lax.top_k`, ten times as fast on a CPU. It searches only the best chunks."""
        size, width = self.scores.shape[-1], self._width
        if size <= count * width:
            values, ids = lax.top_k(self.scores, min(count, size))
            return values, ids
        _, best = lax.top_k(self._chunk_maxima, count)
        rows = jnp.arange(len(best))[:, None]
        found = self._at(rows[..., None], best[..., None], jnp.arange(width))
        values, picks = lax.top_k(found.reshape(len(best), -1), count)
        ids = best[rows, picks // width] * width + picks % width
        return values.reshape(*self._rows, count), ids.reshape(*self._rows, count)

    def _at(self, row: jax.Array, chunk: jax.Array, offset: jax.Array) -> jax.Array:
        return self._chunks[(chunk, offset, row) if self._lie_transposed else (row, chunk, offset)]
