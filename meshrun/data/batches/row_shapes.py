"""Chooses the lengths of rows, so that their inputs and targets fill together."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.batches import packing, statistics, tight_packing
from meshrun.data.examples import Examples
from meshrun.layout import RowCost
from meshrun.layout.batching import round_up

USUAL_LIMIT = 512  # Of a length that nobody chose, unless an example needs more.
# Tensor cores take multiples of 8. On a CPU, attention is a sixth slower at other lengths, which
# only very short rows make up for.
_MULTIPLE, _SHORT = 8, 32
_SHORT_MULTIPLES = {"cpu": 2, "gpu": 8, "tpu": 8}
_ATTENTION_TILES = {"cpu": 8, "gpu": 64, "tpu": 128}  # A vector, a kernel's block, a TPU's lanes.
_TOLERANCE = 0.15  # By which the examples in a row may differ from a plain row's.
_CHOICES = 9  # Of each length.
_WORTH_A_CHANGE = 0.1  # So 10% more or fewer examples in a row must save 1% of the FLOPs.


def longest_of(histograms: Sequence[Any], names: Iterable[str]) -> dict[str, int]:
    """Returns each feature's longest example on any host, with its EOS."""
    return {
        name: max(hosts.gather(statistics.percentile(histogram, 100)))
        for name, histogram in zip(names, histograms, strict=True)
    }


def flags_to_hold(
    longest: Mapping[str, int], lengths: Mapping[str, int], shaped: Iterable[str]
) -> dict[str, int]:
    """Returns the flags that other data needs, where rows that were shaped would cut it."""
    return {
        f"{name[:-1]}_sequence_length": statistics.round_length(longest[name])
        for name in shaped
        if lengths[name] < longest[name]
    }


def cannot_hold(lengths: Mapping[str, int], longest: Mapping[str, int]) -> str:
    have, need = (", ".join(f"{k} {n}" for k, n in each.items()) for each in (lengths, longest))
    return f"The rows ({have}) were shaped to other data, and cannot hold this data's ({need})."


def choose(
    examples: Examples,
    plain: Mapping[str, int],
    ranges: Mapping[str, tuple[int, int]],
    cost: RowCost,
    platform: str,
) -> dict[str, int]:
    """Returns the lengths that take the fewest FLOPs for an example, each within its range.

    A batch is a number of rows, so a row is to hold about as many examples as one of the `plain`
    lengths does.
    """
    sizes = packing.sizes_in_rows(examples, [most for _, most in ranges.values()])
    # A small file is repeated, so that its last row does not decide.
    order = np.random.default_rng(0).permutation(len(sizes))
    sizes = sizes[np.resize(order, tight_packing.LANE_EXAMPLES)]
    plain_rows = len(packing.first_fit(sizes, list(plain.values())))
    choices = [
        _near(tokens / plain_rows, *limits, _SHORT_MULTIPLES[platform])
        for tokens, limits in zip(sizes.sum(axis=0), ranges.values(), strict=True)
    ]
    candidates = np.array(list(itertools.product(*choices)))
    rows = tight_packing.rows_needed(sizes, candidates)
    flops = rows * cost.flops(candidates[:, 0], candidates[:, -1], _ATTENTION_TILES[platform])
    change = np.abs(plain_rows / rows - 1)
    allowed = change <= max(_TOLERANCE, change.min())
    best = np.where(allowed, flops * (1 + _WORTH_A_CHANGE * change), np.inf).argmin()
    return dict(zip(ranges, candidates[best].tolist(), strict=True))


def _near(tokens: float, least: int, most: int, short_multiple: int) -> list[int]:
    """Returns lengths around the tokens in a plain row, with room to spare for padding."""
    spread = tokens * np.linspace(1 - _TOLERANCE, 1 + 2 * _TOLERANCE, _CHOICES)
    lengths = (max(least, int(length)) for length in spread)
    rounded = (round_up(n, short_multiple if n <= _SHORT else _MULTIPLE) for n in lengths)
    return sorted({min(most, length) for length in rounded})
