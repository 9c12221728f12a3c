"""Moves unfinished sequences between slots of any sizes, so that none has to start again.

What is in use lies at the start of each array, so it is only cut or padded at its end.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshrun.inference.decoding.search import Sequences, Status
from meshrun.inference.decoding.slots import Slots, State


def copy_out(slots: Slots, state: State, slot: int) -> State:
    """Returns one slot's state. The caller must not read that slot's results any more."""
    layout = {name: slots.mesh.sharding(["", *s.names[1:]]) for name, s in slots.caches.items()}
    return State(*_copy_out(state, slot, tuple(layout.items()), slots.mesh.sharding()))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _copy_out(state: State, slot: Any, layout: Any, whole: Any) -> Any:
    caches, sequences = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, slot, 1), state)
    return lax.with_sharding_constraint((caches, sequences), (dict(layout), whole))


def copy_in(slots: Slots, state: State, copied: State, slot: int) -> State:
    new: State = _copy_in(state, copied, slot, tuple(jax.tree.leaves(slots.layout)))
    return new


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _copy_in(state: State, copied: State, slot: Any, layout: Any) -> State:
    def write(whole: jax.Array, one: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(whole, _fit(one, (1, *whole.shape[1:])), slot, 0)

    running = jnp.full(1, Status.RUNNING.value, "int32")
    copied = copied._replace(sequences=copied.sequences._replace(status=running))
    leaves, tree = jax.tree.flatten(jax.tree.map(write, state, copied))
    new: State = jax.tree.unflatten(tree, lax.with_sharding_constraint(leaves, list(layout)))
    return new


def resize(slots: Slots, state: State, kept: Sequence[int]) -> State:
    """Returns a state for `slots`, with the `kept` ones first. It empties the old state.

    Caches go one at a time, so that the old and the new are never both held in full.
    """
    picks = np.zeros(slots.count, "int32")
    picks[: len(kept)] = kept
    caches = {}
    for name, spec in slots.caches.items():
        new = _pick(state.caches.pop(name), picks, spec.shape, slots.layout.caches[name])
        caches[name] = new.block_until_ready()
    shapes = tuple(one.shape for one in jax.tree.leaves(slots.abstract_state.sequences))
    by_slot = slots.layout.sequences.status
    return State(caches, _pick_sequences(state.sequences, picks, len(kept), shapes, by_slot))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pick(values: jax.Array, picks: Any, shape: tuple[int, ...], sharding: Any) -> jax.Array:
    picked = _fit(values, (len(values), *shape[1:]))[picks]
    return jnp.asarray(lax.with_sharding_constraint(picked, sharding))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _pick_sequences(
    old: Sequences, picks: Any, count: Any, shapes: Any, sharding: Any
) -> Sequences:
    status = jnp.where(jnp.arange(len(picks)) < count, Status.RUNNING.value, Status.ENDED.value)
    leaves, tree = jax.tree.flatten(old)
    pairs = zip(leaves, shapes, strict=True)
    new: Sequences = jax.tree.unflatten(
        tree, [_pick(x, picks, shape, sharding) for x, shape in pairs]
    )
    return new._replace(status=lax.with_sharding_constraint(status.astype("int32"), sharding))


def _fit(values: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cuts an array, or pads it with zeros, at the end of each axis."""
    changes = [(0, new - old, 0) for old, new in zip(values.shape, shape, strict=True)]
    return lax.pad(values, jnp.zeros((), values.dtype), changes)
