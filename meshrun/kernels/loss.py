"""Softmax cross-entropy with its gradients, a slice of the tokens at a time.

The loss is a sum over tokens, so each slice's gradients can be taken as soon as its logits are
known. The logits are then neither kept nor computed twice.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshrun.layout.memory import loss_slices

_PARTS = 4  # Of the tokens, that `of_real_tokens` can leave out. Each is compiled.
# A table's letters and dimensions, by whether its vocabulary comes first.
_TABLES = {True: ("vd", ("vocab", "d_model")), False: ("dv", ("d_model", "vocab"))}


class Teacher(NamedTuple):
    """What makes a teacher's logits, and how they count."""

    hidden: Any
    table: Any
    vocabulary_first: bool
    temperature: float
    true_target_share: float


def of_real_tokens(
    hidden: Any,
    table: Any,
    targets: Any,
    weights: Any,
    teacher: Teacher | None = None,
    **options: Any,
) -> tuple[Any, Any, Any]:
    """Returns what `loss_and_gradients` does, and computes few logits for padding.

    Shapes are fixed, so the real tokens are moved to the front, and the step picks the smallest of
    a few sizes that holds them all.
    """
    tokens, is_real = hidden.shape[1], weights != 0
    order = jnp.argsort(~is_real, axis=1, stable=True)
    place = jnp.argsort(order, axis=1)

    def gather(values: Any, indices: Any) -> Any:
        return jax.vmap(lambda row, chosen: row[chosen])(values, indices)

    def of_first(count: int) -> tuple[Any, Any, Any]:
        first, *rest = (gather(values, order[:, :count]) for values in (hidden, targets, weights))
        theirs = teacher and teacher._replace(hidden=gather(teacher.hidden, order[:, :count]))
        loss, d_first, d_table = loss_and_gradients(first, table, *rest, teacher=theirs, **options)
        d_hidden = gather(d_first, jnp.minimum(place, count - 1))
        return loss, jnp.where(is_real[..., None], d_hidden, 0), d_table

    counts = sorted({-(-tokens * part // _PARTS) for part in range(1, _PARTS + 1)})
    too_small = jnp.sum(jnp.array(counts) < is_real.sum(axis=1).max())
    branches = [functools.partial(of_first, count) for count in counts]
    return jax.lax.switch(too_small, branches)


def loss_and_gradients(
    hidden: Any,
    table: Any,
    targets: Any,
    weights: Any,
    *,
    vocabulary_first: bool,
    label_smoothing: float,
    z_loss: float,
    lay_out: Callable[..., Any],
    teacher: Teacher | None = None,
) -> tuple[Any, Any, Any]:
    """Returns the sum of `weights * loss`, and its gradients for `hidden` and for the `table`.

    `hidden` is [replicas, tokens, d_model]. Each replica sums the table's gradient by itself, so
    that devices exchange it once. `lay_out(x, *names)` shards x by the names of its dimensions.
    """
    replicas, tokens, width = hidden.shape
    table_letters, table_names = _TABLES[vocabulary_first]
    table = lay_out(table, *table_names)  # With FSDP, gathered once and not for each slice.
    by_token = [hidden, targets, weights]
    if teacher:
        teachers_letters, teachers_names = _TABLES[teacher.vocabulary_first]
        teachers_table = lay_out(teacher.table, *teachers_names)
        by_token.append(teacher.hidden)
    count = loss_slices(tokens, width)
    size = -(-tokens // count)

    def in_slices(values: Any) -> Any:
        padding = [(0, 0), (0, count * size - tokens), *[(0, 0)] * (values.ndim - 2)]
        return jnp.pad(values, padding).reshape(replicas, count, size, *values.shape[2:])

    def logits_of(hidden: Any, table: Any, letters: str) -> Any:
        return lay_out(jnp.einsum(f"rtd,{letters}->rtv", hidden, table), "batch", "tokens", "vocab")

    def one_slice(
        hidden: Any, targets: Any, weights: Any, teachers_hidden: Any = None
    ) -> tuple[Any, Any, Any]:
        logits = logits_of(hidden, table, table_letters)
        loss, d_logits = _cross_entropy(logits, targets, weights, label_smoothing, z_loss)
        if teacher:
            taught = logits_of(teachers_hidden, teachers_table, teachers_letters)
            soft, d_soft = _divergence(logits, taught, weights, teacher.temperature)
            share = teacher.true_target_share
            loss = share * loss + (1 - share) * soft
            d_logits = share * d_logits + (1 - share) * d_soft
        d_logits = d_logits.astype(logits.dtype)
        d_table = jnp.einsum(
            f"rtd,rtv->r{table_letters}", hidden, d_logits, preferred_element_type=jnp.float32
        )
        d_hidden = jnp.einsum(f"rtv,{table_letters}->rtd", d_logits, table)
        return loss, d_hidden, lay_out(d_table, "batch", *table_names)

    def add_slice(sums: tuple[Any, Any], parts: Any) -> tuple[tuple[Any, Any], Any]:
        loss, d_hidden, d_table = one_slice(*parts)
        return (sums[0] + loss, sums[1] + d_table), d_hidden

    if count == 1:
        loss, d_hidden, d_table = one_slice(*by_token)
    else:
        zeros = lay_out(jnp.zeros((replicas, *table.shape), jnp.float32), "batch", *table_names)
        slices = [in_slices(values).swapaxes(0, 1) for values in by_token]
        (loss, d_table), d_slices = jax.lax.scan(add_slice, (jnp.zeros(replicas), zeros), slices)
        d_hidden = d_slices.swapaxes(0, 1).reshape(replicas, -1, width)[:, :tokens]
    return loss.sum(), d_hidden, d_table.sum(axis=0).astype(table.dtype)


def _cross_entropy(
    logits: Any, targets: Any, weights: Any, label_smoothing: float, z_loss: float
) -> tuple[Any, Any]:
    """Returns each replica's loss and its gradient. As in Mesh-TF, smoothing covers unused ids."""
    wide, size = logits.astype(jnp.float32), logits.shape[-1]
    targets, weights = targets[..., None].clip(0), weights[..., None]
    largest = wide.max(axis=-1, keepdims=True)
    log_z = largest + jnp.log(jnp.exp(wide - largest).sum(axis=-1, keepdims=True))
    expected = jnp.take_along_axis(logits, targets, axis=-1, mode="clip").astype(jnp.float32)
    if label_smoothing:
        expected += label_smoothing * (wide.mean(axis=-1, keepdims=True) - expected)
    loss = jnp.sum(weights * (log_z - expected + z_loss * log_z**2), axis=(1, 2))
    is_target = targets == jnp.arange(size)
    soft_targets = jnp.where(is_target, 1 - label_smoothing, 0.0) + label_smoothing / size
    d_logits = weights * (jnp.exp(wide - log_z) * (1 + 2 * z_loss * log_z) - soft_targets)
    return loss, d_logits


def _divergence(logits: Any, taught: Any, weights: Any, temperature: float) -> tuple[Any, Any]:
    """Returns each replica's loss as `graph/training/distillation.py` has it, and its gradient."""
    shared = min(logits.shape[-1], taught.shape[-1])
    ours = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature)
    theirs = jax.nn.log_softmax(taught[..., :shared].astype(jnp.float32) / temperature)
    wanted, weights = jnp.exp(theirs), weights[..., None] * temperature
    loss = temperature * jnp.sum(weights * wanted * (theirs - ours[..., :shared]), axis=(1, 2))
    padded = jnp.pad(wanted, [(0, 0), (0, 0), (0, logits.shape[-1] - shared)])
    return loss, weights * (jnp.exp(ours) - padded)
