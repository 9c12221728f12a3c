"""What changes a token's score before it is chosen, in Transformers' order and arithmetic.

Scores are [rows, vocabulary]. The settings are traced, so other values need no compiling.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from meshrun.data.tokenizers import EOS
from meshrun.inference.decoding.bans import Bans, banned_tokens


class Controls(NamedTuple):
    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    repetition_penalty: jax.Array
    no_repeat_ngram_size: jax.Array
    min_length: jax.Array
    bans: Bans | None


def restrict(
    scores: jax.Array, tokens: jax.Array, last: jax.Array, written: jax.Array, controls: Controls
) -> jax.Array:
    """Applies the repetition penalty, and bans words, repeated n-grams and an early EOS.

    `tokens` has each row's sequence up to index `last`, then zeros. `written` counts those decoded.
    """
    rows, size = jnp.arange(len(scores))[:, None], scores.shape[-1]
    # The zeros are the start token's id, which Transformers counts as seen.
    seen, penalty = scores[rows, tokens], controls.repetition_penalty
    scores = scores.at[rows, tokens].set(jnp.where(seen < 0, seen * penalty, seen / penalty))
    banned = jnp.where(_would_repeat(tokens, last, controls.no_repeat_ngram_size), tokens, size)
    too_early = jnp.where(written < controls.min_length, EOS, size)[:, None]
    of_words = [banned_tokens(controls.bans, tokens, last)] if controls.bans else []
    return scores.at[rows, jnp.hstack([banned, too_early, *of_words])].set(-jnp.inf, mode="drop")


def _would_repeat(tokens: jax.Array, last: jax.Array, size: jax.Array) -> jax.Array:
    """Marks each token that ends an n-gram whose other tokens are the sequence's last ones."""
    index = jnp.arange(tokens.shape[-1])

    def also_matches(back: jax.Array, matches: jax.Array) -> jax.Array:
        recent = jnp.take_along_axis(tokens, (last + 1 - back)[:, None], -1, mode="clip")
        return matches & (jnp.roll(tokens, back, -1) == recent)

    ends_one = (size > 0) & (index >= size - 1) & (index <= last[:, None])
    return jnp.asarray(lax.fori_loop(1, size, also_matches, ends_one))


def with_noise(scores: jax.Array, keys: jax.Array, controls: Controls) -> jax.Array:
    """Returns scores whose argmax is a sample. Rounding changes it less than a cumulative sum."""
    scores = scores / controls.temperature
    scores = lax.cond(
        controls.top_k > 0,
        lambda: _best_up_to(scores, jnp.ones_like(scores), controls.top_k),
        lambda: scores,
    )
    scores = lax.cond(
        controls.top_p < 1,
        lambda: _best_up_to(scores, jax.nn.softmax(scores), controls.top_p),
        lambda: scores,
    )
    return scores + jax.vmap(lambda key: jax.random.gumbel(key, scores.shape[-1:]))(keys)


def _best_up_to(scores: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """Keeps the fewest best scores whose weights reach `total`.

    The threshold is found a bit at a time, which is far quicker than sorting a vocabulary.
    """
    sign = jnp.uint32(2**31)
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # Integers in the order of the scores.

    def with_next_bit(count: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (sign >> jnp.uint32(count))
        kept = jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True)
        return jnp.where(kept >= total, higher, threshold)

    threshold = lax.fori_loop(0, 32, with_next_bit, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks >= threshold, scores, -jnp.inf)
