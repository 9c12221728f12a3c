"""Which entry of its slot's KV cache each beam writes, and which ones it reads.

No cache is ever reordered: a beam that grows from another takes over the entries that it sees.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Entries(NamedTuple):
    seen: jax.Array  # [slots, beams, entries]: whether the entry is of the beam's own history.
    positions: jax.Array  # [slots, entries]: of the token that each holds.


def of_prompts(lengths: jax.Array, beams: int, width: int, count: int) -> Entries:
    """Returns new slots' entries. A prompt fills `width` for each token, and one is read."""
    positions, copies = jnp.divmod(jnp.arange(count), width)
    seen = (positions < lengths[:, None, None]) & (copies == 0)
    return Entries(jnp.repeat(seen, beams, axis=1), jnp.tile(positions, (len(lengths), 1)))


def allot(
    old: Entries, position: jax.Array, is_running: jax.Array, width: int, reuses: bool
) -> tuple[Entries, jax.Array]:
    """Gives each running beam an entry for `position`, and returns those too, as [slots, beams].

    With `reuses`, they are the first that no beam reads any more. Without it, beam b writes
    position t to entry `t * width + b`. A beam that has stopped gets -1.
    """
    _, beams, count = old.seen.shape
    if reuses:
        is_free = ~old.seen.any(1)
        takers = jnp.where(is_free, is_free.cumsum(-1) - 1, -1)
    else:
        takers = jnp.arange(count) - position[:, None] * width
    is_new = (takers[:, None] == jnp.arange(beams)[:, None]) & is_running[:, None, None]
    positions = jnp.where(is_new.any(1), position[:, None], old.positions)
    return Entries(old.seen | is_new, positions), jnp.where(is_new, jnp.arange(count), -1).max(-1)


def needed(entries: Entries) -> jax.Array:
    """Returns how many each slot must have, to keep those in use and to write one more position."""
    _, beams, count = entries.seen.shape
    is_used = entries.seen.any(1)
    return jnp.maximum(is_used.sum(-1) + beams, (is_used * (jnp.arange(count) + 1)).max(-1))
