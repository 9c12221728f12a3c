"""One token's attention over a KV cache, which gains one position and is otherwise only read.

A cache is [slots, heads, entries, d_kv], and position t of beam b is entry `t * beams + b`.
Queries, new keys and new values are [slots, beams, heads, d_kv].
"""

import jax
import jax.numpy as jnp


def write(cache: jax.Array, new: jax.Array, position: jax.Array) -> jax.Array:
    """Adds a position to a cache, as a scatter of whole rows, which backends do in place."""
    slots, heads, entries, size = cache.shape
    beams = new.shape[1]
    firsts = jnp.arange(slots * heads).reshape(slots, 1, heads) * entries
    rows = firsts + position[:, None, None] * beams + jnp.arange(beams)[:, None]
    matrix = cache.reshape(-1, size).at[rows.ravel()]
    values = new.reshape(-1, size).astype(cache.dtype)
    return matrix.set(values, unique_indices=True, mode="drop").reshape(cache.shape)


def over_ancestors(bias: jax.Array, origins: jax.Array) -> jax.Array:
    """Widens a bias to all beams' entries, and hides from each beam all but its own history.

    `origins` says which beam wrote each position of each beam, so no cache is ever reordered.
    """
    slots, beams, _ = origins.shape
    is_own = (origins[..., None] == jnp.arange(beams)).reshape(slots, 1, beams, -1)
    return jnp.where(is_own, jnp.repeat(bias, beams, axis=-1), -jnp.inf)


def attend(q: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array) -> jax.Array:
    """Returns the attention's result. `bias` is [slots, heads, beams or 1, entries]."""
    queries = q.swapaxes(1, 2).astype(keys.dtype)
    scores = jnp.einsum("shbd,shtd->shbt", queries, keys, preferred_element_type="float32")
    weights = jax.nn.softmax(scores + bias.astype("float32")).astype(values.dtype)
    out = jnp.einsum("shbt,shtd->shbd", weights, values, preferred_element_type=q.dtype)
    return out.swapaxes(1, 2)
