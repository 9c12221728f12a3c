"""One token's attention over a KV cache, which gains an entry for each beam and is otherwise read.

A cache is [slots, heads, entries, d_kv]. Queries, new keys and new values are
[slots, beams, heads, d_kv].
"""

import jax
import jax.numpy as jnp

_HIDDEN = -1e9  # Finite, since a slot that has not begun sees no entry.


def write(cache: jax.Array, new: jax.Array, places: jax.Array) -> jax.Array:
    """Writes each beam's entry, unless its place is -1. Backends scatter whole rows in place."""
    slots, heads, entries, size = cache.shape
    rows = jnp.arange(slots * heads).reshape(slots, 1, heads) * entries + places[..., None]
    beyond = slots * heads * entries + jnp.arange(rows.size).reshape(rows.shape)
    matrix = cache.reshape(-1, size).at[jnp.where(places[..., None] < 0, beyond, rows).ravel()]
    values = new.reshape(-1, size).astype(cache.dtype)
    return matrix.set(values, unique_indices=True, mode="drop").reshape(cache.shape)


def hiding_unseen(bias: jax.Array, seen: jax.Array) -> jax.Array:
    """Returns the bias for each beam, which reads only the entries of its own history."""
    return jnp.where(seen[:, None], bias, _HIDDEN)


def attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array, is_cpu: bool
) -> jax.Array:
    """Returns the attention's result. `bias` is [slots, heads, beams or 1, entries]."""
    queries = q.swapaxes(1, 2).astype(keys.dtype)
    if is_cpu and q.shape[1] == 1:  # With the keys on the right, it would repack them first.
        columns = jax.lax.optimization_barrier(queries.swapaxes(2, 3))
        scores = jnp.einsum("shtd,shdb->shtb", keys, columns, preferred_element_type="float32")
        scores = jax.lax.optimization_barrier(scores).swapaxes(2, 3)
    else:
        scores = jnp.einsum("shbd,shtd->shbt", queries, keys, preferred_element_type="float32")
    weights = jax.nn.softmax(scores + bias.astype("float32")).astype(values.dtype)
    out = jnp.einsum("shbt,shtd->shbd", weights, values, preferred_element_type=q.dtype)
    return out.swapaxes(1, 2)
