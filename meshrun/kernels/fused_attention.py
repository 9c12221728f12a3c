"""Attention as Pallas kernels for GPUs. Neither pass writes the scores to memory.

Each result is summed by one program in a fixed order, with no atomics, so steps repeat bit for bit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from meshrun.kernels import blocks, relative_bias, tilings
from meshrun.kernels.plain_attention import LOWEST_SCORE, Gradients, Operands
from meshrun.kernels.tilings import Tiling, Tilings

_LOG2_E = math.log2(math.e)  # A GPU has an instruction for powers of 2, and none for those of e.
_ENOUGH_PROGRAMS = 2048  # To keep the largest GPUs busy while the bias's gradient is summed.
# The segments of positions past the end, which match nothing.
_NO_QUERY, _NO_KEY = -1, -2


def forward(
    x: Operands, causal: bool, interpret: bool = False, tiles: Tilings | None = None
) -> tuple[Any, Any]:
    """Returns the result, and log2 of each query's sum of powers as [batch, heads, length]."""
    launcher = _Launcher(x, causal, interpret, tiles)
    results = (x.q, launcher.per_query)
    return launcher.over_queries(_attend, launcher.tiles.forward, (), results, products=2)


def backward(
    x: Operands,
    out: Any,
    log_sums: Any,
    d_out: Any,
    causal: bool,
    interpret: bool = False,
    tiles: Tilings | None = None,
) -> Gradients:
    launcher = _Launcher(x, causal, interpret, tiles)
    d_q, deltas = launcher.over_queries(
        _query_gradient,
        launcher.tiles.queries,
        (d_out, log_sums, out),
        (x.q, launcher.per_query),
        products=3,
    )
    saved = (d_out, log_sums, deltas)
    d_k, d_v = launcher.over_keys(saved)
    return Gradients(d_q, d_k, d_v, None if x.bias is None else launcher.over_diagonals(saved))


class _Launcher:
    """Lays out each kernel's grid. A kernel gets whole arrays, and finds its own blocks in them."""

    def __init__(self, x: Operands, causal: bool, interpret: bool, tiles: Tilings | None) -> None:
        bias = relative_bias.causal_bias(x.bias, x.q, x.k) if causal else x.bias
        self._x = x._replace(bias=bias)
        self._causal = causal
        self._interpret = interpret
        self._rows, self._length, self._heads, self._width = x.q.shape
        self._memory = x.k.shape[1]
        self.tiles = tiles or tilings.for_heads(self._width * x.q.dtype.itemsize)
        self.per_query = jax.ShapeDtypeStruct((self._rows, self._heads, self._length), jnp.float32)

    def over_queries(
        self, kernel: Any, tile: Tiling, saved: tuple[Any, ...], results: Any, products: int
    ) -> Any:
        x = self._x
        spans = blocks.spans(self._nonempty(tile.own, tile.other))
        if x.bias is not None:
            x = x._replace(bias=blocks.bias_strip(x.bias, self._length, tile.own, tile.other))
        grid = (spans.shape[1], self._heads, self._rows)
        return self._call(kernel, tile, grid, results, products)(x, spans, *saved)

    def over_keys(self, saved: tuple[Any, ...]) -> Any:
        x, tile = self._x, self.tiles.keys
        spans = blocks.spans(self._nonempty(tile.other, tile.own).swapaxes(1, 2))
        if x.bias is not None:  # Reversed, it goes by the query's offset from the key.
            strip = blocks.bias_strip(x.bias[:, ::-1], self._memory, tile.own, tile.other)
            x = x._replace(bias=strip)
        grid = (spans.shape[1], self._heads, self._rows)
        return self._call(_key_gradients, tile, grid, (x.k, x.v), 4)(x, spans, *saved)

    def over_diagonals(self, saved: tuple[Any, ...]) -> Any:
        x, tile = self._x, self.tiles.bias
        assert x.bias is not None and tile.own == tile.other
        spans = blocks.spans(blocks.by_diagonal(self._nonempty(tile.own, tile.own)))
        strip, to_offsets = jax.vjp(
            lambda bias: blocks.bias_strip(bias, self._length, tile.own, tile.own),
            x.bias.astype(jnp.float32),
        )
        wanted = max(1, _ENOUGH_PROGRAMS // (spans.shape[1] * self._heads))
        groups = max(n for n in range(1, wanted + 1) if self._rows % n == 0)
        grid = (spans.shape[1], self._heads, groups)
        result = jax.ShapeDtypeStruct((groups, *strip.shape), jnp.float32)
        (sums,) = self._call(_bias_gradient, tile, grid, (result,), 2)(
            x._replace(bias=strip.astype(x.bias.dtype)), spans, *saved
        )
        return to_offsets(sums.sum(axis=0))[0].astype(x.bias.dtype)

    def _nonempty(self, q_block: int, k_block: int) -> Any:
        x = self._x
        return blocks.nonempty(x.q_segments, x.k_segments, q_block, k_block, self._causal)

    def _call(
        self, kernel: Any, tile: Tiling, grid: tuple[int, ...], results: Any, products: int
    ) -> Callable[..., Any]:
        block = max(tile.own, tile.other)
        q_blocks, k_blocks = (blocks.count(n, block) for n in (self._length, self._memory))
        visited = q_blocks * (k_blocks + 1) // 2 if self._causal else q_blocks * k_blocks
        flops = 2 * products * self._rows * self._heads * visited * block**2 * self._width
        return pl.pallas_call(
            functools.partial(kernel, tile),
            [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
            grid=grid,
            compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
            interpret=self._interpret,
            name=f"attention{kernel.__name__}",
            metadata={"flops": str(flops)},  # For the estimate of the step's time.
        )


class _Block:
    """Some positions of one head of one row. The last block of a row may hang over its end."""

    def __init__(self, row: Any, head: Any, index: Any, size: int, length: int) -> None:
        self._row = row
        self._head = head
        self._positions = pl.ds(index * size, size)
        self._inside = index * size + jnp.arange(size) < length if length % size else None

    def _view(self, array: Any) -> tuple[Any, Any | None]:
        """Returns the block and its mask. Rank tells segments, numbers and vectors apart."""
        row, head, positions = self._row, self._head, self._positions
        indices = {2: (row, positions), 3: (row, head, positions), 4: (row, positions, head)}
        view, inside = array.at[indices[array.ndim]], self._inside
        return view, inside[:, None] if inside is not None and array.ndim == 4 else inside

    def read(self, array: Any, past_the_end: int = 0) -> Any:
        view, mask = self._view(array)
        return triton.load(view, mask=mask, other=None if mask is None else past_the_end)

    def write(self, array: Any, value: Any) -> None:
        view, mask = self._view(array)
        triton.store(view, value.astype(array.dtype), mask=mask)


def _scores(own: Any, other: Any, own_segments: Any, other_segments: Any, bias: Any | None) -> Any:
    scores = triton.dot(own, other, trans_b=True)
    if bias is not None:
        scores += bias.astype(jnp.float32)
    return jnp.where(own_segments[:, None] == other_segments[None, :], scores, -jnp.inf)


def _bias(strip: Any | None, head: Any, own: Any, other: Any, length: int, tile: Tiling) -> Any:
    if strip is None:
        return None
    column = blocks.strip_column(own, other, length, tile.own, tile.other)
    return strip[head, :, pl.ds(column, tile.other)]


def _over_span(spans: Any, row: Any, index: Any, add_block: Any, sums: Any) -> Any:
    """Folds `add_block` over a span of blocks. An empty span visits one block in vain.

    On an H100, ptxas runs a loop's products one at a time unless it can see that the loop is run.
    """
    first = spans[row, index, 0]
    count = jnp.maximum(spans[row, index, 1] - first, 1)
    return jax.lax.fori_loop(0, count, lambda step, sums: add_block(first + step, sums), sums)


def _attend(tile: Tiling, x: Operands, spans: Any, out: Any, log_sums: Any) -> None:
    index, head, row = map(pl.program_id, range(3))
    length, memory = x.q.shape[1], x.k.shape[1]
    queries = _Block(row, head, index, tile.own, length)
    q, segments = queries.read(x.q), queries.read(x.q_segments, _NO_QUERY)

    def add_keys(key_index: Any, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        total, largest, weight = carry
        keys = _Block(row, head, key_index, tile.other, memory)
        bias = _bias(x.bias, head, index, key_index, length, tile)
        scores = _scores(q, keys.read(x.k), segments, keys.read(x.k_segments, _NO_KEY), bias)
        new_largest = jnp.maximum(largest, scores.max(axis=1) * _LOG2_E)
        fading = jnp.exp2(largest - new_largest)
        powers = jnp.exp2(scores * _LOG2_E - new_largest[:, None])
        weight = weight * fading + powers.sum(axis=1)
        if x.keep is not None:
            powers *= keys.read(x.keep).astype(jnp.float32)[None, :]
        total = total * fading[:, None] + triton.dot(powers.astype(q.dtype), keys.read(x.v))
        return total, new_largest, weight

    start = (_zeros(q.shape), jnp.full(tile.own, LOWEST_SCORE, jnp.float32), _zeros((tile.own,)))
    total, largest, weight = _over_span(spans, row, index, add_keys, start)
    weight = jnp.where(weight > 0, weight, 1.0)  # A query that sees no key gives zeros.
    queries.write(out, total * (1 / weight)[:, None])
    queries.write(log_sums, largest + jnp.log(weight) * _LOG2_E)


def _score_gradient(
    x: Operands, keys: _Block, scores: Any, d_out: Any, log_sums: Any, deltas: Any
) -> Any:
    weights = jnp.exp2(scores * _LOG2_E - log_sums[:, None])
    d_weights = triton.dot(d_out, keys.read(x.v), trans_b=True)
    if x.keep is not None:
        d_weights *= keys.read(x.keep).astype(jnp.float32)[None, :]
    return weights * (d_weights - deltas[:, None])


def _query_gradient(
    tile: Tiling,
    x: Operands,
    spans: Any,
    d_out: Any,
    log_sums: Any,
    out: Any,
    d_q: Any,
    deltas: Any,
) -> None:
    """Writes the queries' gradient, and each `out . d_out`, which the other gradients need."""
    index, head, row = map(pl.program_id, range(3))
    length, memory = x.q.shape[1], x.k.shape[1]
    queries = _Block(row, head, index, tile.own, length)
    q, own_d_out, own_log_sums = map(queries.read, (x.q, d_out, log_sums))
    segments = queries.read(x.q_segments, _NO_QUERY)
    own_deltas = jnp.sum(queries.read(out).astype(jnp.float32) * own_d_out, axis=1)
    queries.write(deltas, own_deltas)

    def add_keys(key_index: Any, total: Any) -> Any:
        keys = _Block(row, head, key_index, tile.other, memory)
        k, bias = keys.read(x.k), _bias(x.bias, head, index, key_index, length, tile)
        scores = _scores(q, k, segments, keys.read(x.k_segments, _NO_KEY), bias)
        d_scores = _score_gradient(x, keys, scores, own_d_out, own_log_sums, own_deltas)
        return total + triton.dot(d_scores.astype(k.dtype), k)

    queries.write(d_q, _over_span(spans, row, index, add_keys, _zeros(q.shape)))


def _key_gradients(
    tile: Tiling,
    x: Operands,
    spans: Any,
    d_out: Any,
    log_sums: Any,
    deltas: Any,
    d_k: Any,
    d_v: Any,
) -> None:
    """Writes the keys' and values' gradients. Scores are [keys, queries], to save transposing."""
    index, head, row = map(pl.program_id, range(3))
    length, memory = x.q.shape[1], x.k.shape[1]
    keys = _Block(row, head, index, tile.own, memory)
    k, v, segments = keys.read(x.k), keys.read(x.v), keys.read(x.k_segments, _NO_KEY)
    keep = 1.0 if x.keep is None else keys.read(x.keep).astype(jnp.float32)[:, None]

    def add_queries(query_index: Any, totals: tuple[Any, Any]) -> tuple[Any, Any]:
        queries = _Block(row, head, query_index, tile.other, length)
        q, their_d_out = queries.read(x.q), queries.read(d_out)
        bias = _bias(x.bias, head, index, query_index, memory, tile)
        scores = _scores(k, q, segments, queries.read(x.q_segments, _NO_QUERY), bias)
        weights = jnp.exp2(scores * _LOG2_E - queries.read(log_sums)[None, :])
        d_weights = triton.dot(v, their_d_out, trans_b=True) * keep
        d_scores = weights * (d_weights - queries.read(deltas)[None, :])
        return (
            totals[0] + triton.dot(d_scores.astype(q.dtype), q),
            totals[1] + triton.dot(weights.astype(q.dtype), their_d_out),
        )

    k_total, v_total = _over_span(spans, row, index, add_queries, (_zeros(k.shape),) * 2)
    keys.write(d_k, k_total)
    keys.write(d_v, v_total * keep)


def _bias_gradient(
    tile: Tiling, x: Operands, spans: Any, d_out: Any, log_sums: Any, deltas: Any, d_strips: Any
) -> None:
    """Sums the bias's gradient over one diagonal of blocks, which share it, and a group of rows."""
    diagonal, head, group = map(pl.program_id, range(3))
    (rows, length, _, _), memory = x.q.shape, x.k.shape[1]
    columns = pl.ds(diagonal * tile.own, tile.own)
    assert x.bias is not None
    bias = x.bias[head, :, columns]
    to_keys = diagonal + 1 - blocks.count(length, tile.own)

    def add_block(row: Any, index: Any, total: Any) -> Any:
        queries = _Block(row, head, index, tile.own, length)
        keys = _Block(row, head, index + to_keys, tile.own, memory)
        segments = queries.read(x.q_segments, _NO_QUERY), keys.read(x.k_segments, _NO_KEY)
        scores = _scores(queries.read(x.q), keys.read(x.k), *segments, bias)
        saved = map(queries.read, (d_out, log_sums, deltas))
        return total + _score_gradient(x, keys, scores, *saved)

    def add_row(row: Any, total: Any) -> Any:
        span = spans[row, diagonal, 0], spans[row, diagonal, 1]
        return jax.lax.fori_loop(*span, functools.partial(add_block, row), total)

    share = rows // d_strips.shape[0]
    d_strips[group, head, :, columns] = jax.lax.fori_loop(
        group * share, (group + 1) * share, add_row, _zeros(bias.shape)
    )


def _zeros(shape: tuple[int, ...]) -> Any:
    return jnp.zeros(shape, jnp.float32)
