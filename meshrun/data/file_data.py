"""Training batches from the user's files: seeded, packed, and resumable at any point."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshrun import console, hosts
from meshrun.data import packing, statistics
from meshrun.data.batches import Batch
from meshrun.data.objectives import Objective
from meshrun.data.token_store import TokenStore

# Examples are shuffled and packed within windows of blocks drawn from all over the files.
_WINDOW_TOKENS = 2**19
_MIN_WINDOW_BLOCKS = 16


class FileData:
    def __init__(
        self,
        store: TokenStore,
        lengths: Mapping[str, int],
        seed: int,
        objective: Objective | None = None,
        epochs: int | None = None,
    ) -> None:
        self.lengths = dict(lengths)
        self.features = packing.feature_names(lengths)
        self._store, self._seed, self._objective, self._epochs = store, seed, objective, epochs
        tokens = statistics.token_count(store.summary) + store.summary["examples"]
        most = max(1, store.block_count // _MIN_WINDOW_BLOCKS)
        self._windows = min(math.ceil(tokens / _WINDOW_TOKENS), most)
        # All that decides which row lies at a position.
        self._order_id = (
            f"{store.content_id[:16]} {self.lengths} {seed} "
            f"{store.summary['examples']} {hosts.share().count}"
        )

    @property
    def is_text(self) -> bool:
        return self._objective is not None

    def first_rows_of(self, other: TokenStore, count: int) -> packing.Features:
        """Up to `count` rows of other files, made in the same way, and the same every time."""
        return FileData(other, self.lengths, 0, self._objective)._window(0, 0).features(0, count)

    def describe(self) -> dict[str, Any]:
        sample = self._window(0, 0).features(0, 1024)
        return statistics.describe(self._store.summary, self.lengths, sample, self.is_text)

    def steps_for_epochs(self, size: int) -> int:
        """How many batches hold every example exactly `epochs` times."""
        windows = itertools.product(range(self._epochs or 0), range(self._windows))
        rows = max(hosts.gather(sum(len(self._window(*window).rows) for window in windows)))
        return math.ceil(rows * hosts.share().count / size)

    def batches(self, size: int, position: dict[str, Any] | None) -> Iterator[Batch]:
        epoch, window, row = self._start(position)
        size //= hosts.share().count
        parts: list[packing.Features] = []
        missing = size
        while self._epochs is None or epoch < self._epochs:
            packed = self._window(epoch, window)
            while row < len(packed.rows):
                stop = min(len(packed.rows), row + missing)
                parts.append(packed.features(row, stop))
                missing, row = missing - (stop - row), stop
                if not missing:
                    yield self._batch(parts, size, (epoch, window, row), row / len(packed.rows))
                    parts, missing = [], size
            (epoch, window), row = divmod(epoch * self._windows + window + 1, self._windows), 0
        if parts:
            yield self._batch(parts, size, (epoch, 0, 0), 0)
        while hosts.share().count > 1:  # Another host's share may be a little longer.
            nothing = {name: rows[:0] for name, rows in self._window(0, 0).features(0, 1).items()}
            yield self._batch([nothing], size, (epoch, 0, 0), 0)

    def _batch(
        self, parts: list[packing.Features], size: int, at: tuple[int, int, int], of_window: float
    ) -> Batch:
        features = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        position = {"order": self._order_id, "epoch": at[0], "window": at[1], "row": at[2]}
        epoch = at[0] + (at[1] + of_window) / self._windows
        return Batch(packing.pad_rows(features, size), position, epoch)

    def _start(self, position: dict[str, Any] | None) -> tuple[int, int, int]:
        if position is None:
            return 0, 0, 0
        if position.get("order") == self._order_id:
            return position["epoch"], position["window"], position["row"]
        console.notice("The data or its order has changed, so the current epoch starts over.")
        return position.get("epoch", 0), 0, 0

    def _window(self, epoch: int, window: int) -> packing.PackedRows:
        blocks = np.random.default_rng([self._seed, epoch]).permutation(self._store.block_count)
        examples = self._store.read(blocks[window :: self._windows].tolist())
        random = np.random.default_rng([self._seed, epoch, window + 1])
        order = random.permutation(len(examples.lengths))
        if self._objective:
            examples = self._objective(examples, order, random)
            order = random.permutation(len(examples.lengths))
        return packing.PackedRows(examples, order, self.lengths)
