"""Chooses each slot's next token: greedily, by sampling, or by beam search. Slots never mix."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshrun.data.tokenizers import EOS
from meshrun.inference.decoding import controls, entries
from meshrun.inference.decoding.bans import Bans
from meshrun.inference.decoding.controls import Controls
from meshrun.inference.decoding.entries import Entries
from meshrun.inference.decoding.logits import Logits
from meshrun.job import Search

# The original's beam search takes only this many tokens from each beam, whatever their number.
_MESH_TFS_PREFILTER = 2


class Status(enum.IntEnum):
    ENDED = 0  # Or never begun.
    RUNNING = 1
    OUT_OF_ROOM = 2  # Its cache is full, short of its limit.
    NOT_FINITE = 3


class Method(NamedTuple):
    """The part of a search that shapes the compiled program."""

    beams: int
    has_controls: bool
    ranks_as_transformers: bool
    keeps_log_probs: bool  # Only a plain greedy search saves anything by doing without.
    ban_shapes: tuple[tuple[int, ...], ...] | None
    reuses_entries: bool = False  # Those of a cache that no beam reads any more.

    @classmethod
    def of(cls, search: Search, log_probs: bool = False, bans: Bans | None = None) -> "Method":
        has_beams = search.beam_size > 1
        has_controls = bool(search.temperature or search.controls)
        by_penalty = has_beams and search.length_penalty is not None
        log_probs = log_probs or has_beams or has_controls
        return cls(search.beam_size, has_controls, by_penalty, log_probs, bans and bans.shapes)


class Numbers(NamedTuple):
    """The rest of a search, which the program takes as arguments."""

    controls: Controls
    length_exponent: jax.Array
    best: jax.Array  # How many finished beams are wanted.
    cut_beams_compete: jax.Array  # Whether those at the limit are ranked with the finished ones.
    stops_when_full: jax.Array  # Transformers' early_stopping=True.
    looks_to_the_limit: jax.Array  # Its early_stopping="never".
    screen: Any = None  # For a step that screens its output layer.

    @classmethod
    def of(cls, search: Search, best: int, bans: Bans | None = None) -> "Numbers":
        def number(value: float, dtype: str) -> jax.Array:
            return np.array(min(value, 2**31 - 1), dtype)  # type: ignore[return-value]

        exponent = search.alpha if search.length_penalty is None else search.length_penalty
        return cls(
            Controls(
                number(search.temperature, "float32"),
                number(search.top_k, "int32"),
                number(search.top_p, "float32"),
                number(search.repetition_penalty, "float32"),
                number(search.no_repeat_ngram_size, "int32"),
                number(search.min_length, "int32"),
                bans,
            ),
            number(exponent, "float32"),
            number(best, "int32"),
            number(not search.is_limited_by_input, "bool"),
            number(search.early_stopping is True, "bool"),
            number(search.early_stopping == "never" and exponent > 0, "bool"),
        )


class Sequences(NamedTuple):
    """Each field has a row for each slot. Index 0 of a sequence is the start token, id 0."""

    status: jax.Array
    position: jax.Array  # Of the last token, which the next step reads.
    first: jax.Array  # The position before the first token that is searched for.
    limit: jax.Array  # The most tokens to decode.
    expected: jax.Array  # The length up to which the original's beams may hope to gain.
    key: jax.Array  # Two words, from which its samples are drawn.
    input_length: jax.Array
    tokens: jax.Array  # [slots, beams, positions + 1]
    entries: Entries
    token_log_probs: jax.Array  # Like `tokens`: the model's own, whatever the controls.
    log_probs: jax.Array  # [slots, beams]: the sums by which beams are ranked.
    finished: jax.Array  # Like `tokens`, best first.
    finished_log_probs: jax.Array
    finished_scores: jax.Array


class Arrivals(NamedTuple):
    """For each slot, the input that takes it now, if any."""

    is_new: jax.Array
    start: jax.Array  # Of its tokens in the encoder's output.
    input_length: jax.Array
    position: jax.Array
    first: jax.Array  # Up to here, `tokens` has those that are forced.
    limit: jax.Array
    expected: jax.Array
    key: jax.Array
    tokens: jax.Array  # [slots, positions + 1]


def start(arrivals: Arrivals, beams: int, width: int, entry_count: int) -> Sequences:
    tokens = jnp.repeat(arrivals.tokens[:, None], beams, axis=1)
    nothing = jnp.full(tokens.shape[:2], -jnp.inf, "float32")
    return Sequences(
        status=jnp.where(arrivals.is_new, Status.RUNNING.value, Status.ENDED.value).astype("int32"),
        position=arrivals.position,
        first=arrivals.first,
        limit=arrivals.limit,
        expected=arrivals.expected,
        key=arrivals.key,
        input_length=arrivals.input_length,
        tokens=tokens,
        entries=entries.of_prompts(arrivals.position, beams, width, entry_count),
        token_log_probs=jnp.zeros(tokens.shape, "float32"),
        log_probs=nothing.at[:, 0].set(0),  # The beams start alike, so only one counts.
        finished=jnp.zeros_like(tokens),
        finished_log_probs=jnp.zeros(tokens.shape, "float32"),
        finished_scores=nothing,
    )


def by_slot(takes_new: jax.Array, new: Sequences, old: Sequences) -> Sequences:
    chosen: Sequences = jax.tree.map(
        lambda a, b: jnp.where(takes_new.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old
    )
    return chosen


def last_tokens(sequences: Sequences) -> jax.Array:
    return jnp.take_along_axis(sequences.tokens, sequences.position[:, None, None], -1)[..., 0]


def extend(old: Sequences, logits: Any, method: Method, numbers: Numbers) -> Sequences:
    """Adds a token in each running slot. `logits` are `Logits`, or a screen's `Likeliest`."""
    # Either is finite only if the logits are.
    log_sums = logits.log_sums() if method.keeps_log_probs else logits.sums()
    grow = _grow_one if method.beams == 1 else _grow_beams
    new, is_over = grow(old, logits, log_sums, method, numbers)
    is_forced, position = old.position < old.first, old.position + 1
    forced = jnp.take_along_axis(old.tokens, position[:, None, None], -1, mode="clip")[..., 0]
    new = by_slot(is_forced, _with_token(old, forced, logits, log_sums), new)
    positions = old.tokens.shape[-1] - 1
    # A stopped slot may go on writing at its position, which must therefore be unused.
    is_full = (position >= positions - 1) & (old.first + old.limit > positions)
    if method.reuses_entries:
        is_full |= entries.needed(new.entries) > new.entries.seen.shape[-1]
    status = jnp.select(
        [
            ~jnp.isfinite(log_sums).all(-1),
            (is_over & ~is_forced) | (position - old.first >= old.limit),
            is_full,
        ],
        [Status.NOT_FINITE.value, Status.ENDED.value, Status.OUT_OF_ROOM.value],
        Status.RUNNING.value,
    )
    new = new._replace(position=position, status=status.astype("int32"))
    return by_slot(old.status == Status.RUNNING.value, new, old)


def _with_token(
    old: Sequences, chosen: jax.Array, logits: Logits, log_sums: jax.Array
) -> Sequences:
    """Adds the `chosen` token, [slots, beams], to each beam as it stands."""
    log_probs = logits.of(chosen) - log_sums
    return old._replace(
        tokens=_with_next(old, old.tokens, chosen),
        token_log_probs=_with_next(old, old.token_log_probs, log_probs),
    )


def _grow_one(
    old: Sequences, logits: Logits, log_sums: jax.Array, method: Method, numbers: Numbers
) -> tuple[Sequences, jax.Array]:
    ranked = logits
    if method.has_controls:
        scores = _restrict(old, logits.scores, numbers)[:, 0]
        keys = jax.random.wrap_key_data(old.key, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(keys, old.position)
        noisy = lax.cond(
            numbers.controls.temperature > 0,
            lambda: controls.with_noise(scores, keys, numbers.controls),
            lambda: scores,
        )
        ranked = Logits(noisy[:, None])
    chosen = ranked.top(1)[1][..., 0]
    return _with_token(old, chosen, logits, log_sums), chosen[:, 0] == EOS


def _grow_beams(
    old: Sequences, logits: Logits, log_sums: jax.Array, method: Method, numbers: Numbers
) -> tuple[Sequences, jax.Array]:
    """Takes twice as many candidates as beams, sets aside those that end, and keeps the best."""
    slots, beams = log_sums.shape
    each = 2 * beams if method.ranks_as_transformers else _MESH_TFS_PREFILTER
    if method.has_controls:
        allowed = _restrict(old, logits.scores - log_sums[..., None], numbers)
        log_probs, ids = Logits(allowed).top(each)
    else:
        best_logits, ids = logits.top(each)
        log_probs = best_logits - log_sums[..., None]
    totals, picks = lax.top_k((log_probs + old.log_probs[..., None]).reshape(slots, -1), 2 * beams)
    parents, chosen = picks // ids.shape[-1], _gather(ids.reshape(slots, -1), picks)
    candidates = _with_next(old, _gather(old.tokens, parents), chosen)
    own = logits.of(chosen, parents) - _gather(log_sums, parents)
    their_log_probs = _with_next(old, _gather(old.token_log_probs, parents), own)

    def penalty(length: jax.Array) -> jax.Array:
        base = length if method.ranks_as_transformers else (5 + length) / 6
        return base.astype("float32")[:, None] ** numbers.length_exponent

    length = old.position + 1 - old.first
    ends = chosen == EOS
    finishes = ends | ((length >= old.limit) & numbers.cut_beams_compete)[:, None]
    if method.ranks_as_transformers:
        finishes &= jnp.arange(2 * beams) < beams
    scores = jnp.where(finishes, totals / penalty(length), -jnp.inf)
    finished_scores, kept = lax.top_k(jnp.hstack([old.finished_scores, scores]), beams)
    alive, going_on = lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)
    if method.ranks_as_transformers:  # Its rule of thumb judges by the present length.
        reach = alive / penalty(jnp.where(numbers.looks_to_the_limit, old.limit, length))
        is_full = jnp.isfinite(finished_scores[:, -1])
        is_over = (finished_scores[:, -1] >= reach[:, 0]) | (is_full & numbers.stops_when_full)
    else:  # No beam that goes on can overtake those that are wanted, at the length expected.
        reach = alive / jnp.maximum(penalty(old.expected), penalty(length))
        is_over = finished_scores[:, numbers.best - 1] > reach[:, 0]
    new = old._replace(
        tokens=_gather(candidates, going_on),
        entries=old.entries._replace(seen=_gather(old.entries.seen, _gather(parents, going_on))),
        token_log_probs=_gather(their_log_probs, going_on),
        log_probs=alive,
        finished=_gather(jnp.hstack([old.finished, candidates]), kept),
        finished_log_probs=_gather(jnp.hstack([old.finished_log_probs, their_log_probs]), kept),
        finished_scores=finished_scores,
    )
    return new, is_over


def _restrict(old: Sequences, scores: jax.Array, numbers: Numbers) -> jax.Array:
    last, first = (jnp.repeat(x, scores.shape[1]) for x in (old.position, old.first))
    rows, tokens = (x.reshape(len(last), -1) for x in (scores, old.tokens))
    restricted = controls.restrict(rows, tokens, last, last - first, numbers.controls)
    return restricted.reshape(scores.shape)


def _gather(values: jax.Array, picks: jax.Array) -> jax.Array:
    """Returns each row's chosen entries along axis 1."""
    return jax.vmap(lambda row, indices: row[indices])(values, picks)


def _with_next(old: Sequences, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    is_next = jnp.arange(tokens.shape[-1]) == old.position[:, None, None] + 1
    return jnp.where(is_next, chosen[..., None], tokens)
