"""Several sources of examples, each drawn at its own rate.

An epoch has as many examples as all the sources hold together. Each source is an endless series
of shuffled passes, which goes on where the last epoch left it. So a source with a small share is
still read to its end before any of it comes again.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from meshrun.data.batches import hold_out
from meshrun.data.batches.token_store import BLOCK_EXAMPLES, TokenStore
from meshrun.data.examples import Examples
from meshrun.data.readers import parallel
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Settings


def is_asked_for(settings: Settings) -> bool:
    return settings.run.train_weights is not None or settings.run.mixing_temperature is not None


def weights_of(settings: Settings, sources: int) -> list[float] | None:
    """Returns the checked --train_weights, or None if a temperature sets the shares."""
    text = settings.run.train_weights
    if text is not None and settings.run.mixing_temperature is not None:
        raise UsageError(
            "--train_weights and --mixing_temperature both set the files' shares. Give one of "
            f"the two. {hold_out.how_to_clear('train_weights')}"
        )
    if sources == 1:
        name = "mixing_temperature" if text is None else "train_weights"
        raise UsageError(
            f"--{name} mixes several --train_file, and there is one: a pattern counts as one. "
            f"Give --train_file for each part of the mixture. {hold_out.how_to_clear(name)}"
        )
    if text is None:
        return None
    try:
        weights = [float(word) for word in text.split(",")]
    except ValueError:
        weights = []
    if not weights or not all(0 < weight < math.inf for weight in weights):
        raise UsageError(
            f"--train_weights must be numbers above 0 with commas between, like 3,1, not {text!r}."
        )
    if len(weights) != sources:
        raise UsageError(
            f"--train_weights has {console.counted(len(weights), 'weight')} for {sources} "
            "--train_file. Give one for each, in their order; a pattern counts as one."
        )
    return weights


class Mixture:
    """Several token stores that are read as one `TokenStore` is."""

    def __init__(self, stores: Sequence[TokenStore], settings: Settings) -> None:
        self.stores = tuple(stores)
        self.split = stores[0].split
        paths = [path for one in stores for path in one.paths]
        self.content_id = parallel.content_id(paths, stores[0].options)
        self.summary = _sum_of([store.summary for store in stores])
        self.block_count = sum(store.block_count for store in stores)
        # Counted over all hosts, so that each arrives at the same shares.
        self._sizes = [store.summary["on_all_hosts"] for store in stores]
        weights = weights_of(settings, len(stores)) or [
            (size / max(self._sizes)) ** (1 / (settings.run.mixing_temperature or 1))
            for size in self._sizes
        ]
        relative = [weight / max(weights) for weight in weights]
        self._shares = [weight / sum(relative) for weight in relative]
        # In each epoch. As fractions, so that one pass is exactly one, however long the run.
        passes = [
            Fraction(share * sum(self._sizes) / size).limit_denominator(10**9)
            for share, size in zip(self._shares, self._sizes, strict=True)
        ]
        self._parts = list(zip(stores, passes, strict=True))
        self.epoch_id = "+".join(f"{store.epoch_id}*{count}" for store, count in self._parts)
        self.epoch_tokens = math.ceil(sum(one.epoch_tokens * count for one, count in self._parts))

    def window(self, seed: int, epoch: int, window: int, windows: int) -> Examples:
        """Returns a window, which follows from its number alone, so a resume replays nothing."""
        parts: list[Examples] = []
        number = epoch * windows + window
        for index, (store, passes) in enumerate(self._parts):
            each = store.summary["examples"] * passes / windows
            start, stop = math.floor(number * each), math.floor((number + 1) * each)
            parts += _stretch(store, start, stop, [seed, index])
        return Examples.joined(parts)

    def describe(self, noun: str) -> list[dict[str, Any]]:
        """Tells the user each source's share, and returns the same facts for the record."""
        epoch = console.counted(sum(self._sizes), noun)
        console.say(f"Mixing {len(self.stores)} sources, in epochs of {epoch}:")
        facts, rows = [], []
        for (store, passes), share in zip(self._parts, self._shares, strict=True):
            size = store.summary["on_all_hosts"]
            rows.append([store.name, f"{size:,}", f"{share:.1%}", f"{float(passes):.3g}"])
            facts.append(
                {"files": store.paths, "examples": size, "share": share, "passes": float(passes)}
            )
        console.table(rows, ["source", f"{noun}s", "share", "passes in an epoch"])
        for (store, passes), size in zip(self._parts, self._sizes, strict=True):
            if size * passes < 1:
                console.warn(
                    f"{store.name} supplies less than one {noun} in an epoch. Raise its weight, "
                    "or the temperature."
                )
        return facts

    def close(self) -> None:
        for store in self.stores:
            store.close()


def _stretch(store: TokenStore, start: int, stop: int, seeds: list[int]) -> Iterator[Examples]:
    """Yields the examples from `start` to `stop` in the endless series of passes over a store."""
    size = store.summary["examples"]
    whole = None
    while start < stop:
        number, first = divmod(start, size)
        count = min(stop - start, size - first)
        start += count
        if count == size:  # A small source comes many times in a window, which is shuffled anyway.
            whole = whole or store.read(list(range(store.block_count)))
            yield whole
            continue
        blocks = np.random.default_rng([*seeds, number, 1]).permutation(store.block_count)
        sizes = np.minimum(BLOCK_EXAMPLES, size - blocks * BLOCK_EXAMPLES)
        ends = np.cumsum(sizes)
        low, high = np.searchsorted(ends, [first, first + count - 1], side="right")
        skipped = first - (ends[low] - sizes[low])
        yield store.read(blocks[low : high + 1].tolist()).between(skipped, skipped + count)


def _sum_of(summaries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the summary that the sources would have if they had been read as one."""

    def total(counts: Sequence[Any]) -> collections.Counter[Any]:
        return sum((collections.Counter(dict(one)) for one in counts), collections.Counter())

    each = {key: [summary[key] for summary in summaries] for key in summaries[0]}
    features = zip(*each.pop("histograms"), strict=True)
    others = {
        "histograms": [sorted(total(histograms).items()) for histograms in features],
        "first_example": each.pop("first_example")[0],
        "notes": [note for notes in each.pop("notes") for note in notes],
        "lost": dict(total(each.pop("lost"))),
    }
    return {key: sum(counts) for key, counts in each.items()} | others
