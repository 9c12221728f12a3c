"""Training batches from a `train_dataset_fn`: a seqio task or mixture, or the user's own."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from meshrun import upgrades
from meshrun.cluster import hosts
from meshrun.data.batches.source import Batch, prefetch
from meshrun.errors import UsageError, blame_input
from meshrun.graph.tasks import replay
from meshrun.io import console
from meshrun.libraries.compat import tf

Rows = dict[str, np.ndarray]


class FunctionData:
    def __init__(
        self,
        make_dataset: Callable[[], Any],
        name: str,
        lengths: Mapping[str, int],
        model_features: frozenset[str],
        is_seeded: bool,
        settings: Mapping[str, Any],
        is_sharded: bool = False,
        shortcut: replay.Shortcut | None = None,
    ) -> None:
        """`settings` decide which rows come, beside the lengths, and are saved as JSON.

        `is_sharded` says that the function gives each host other examples.
        """
        self._name, self._is_seeded, self._is_sharded = name, is_seeded, is_sharded
        with blame_input(f"Cannot open {name}"):
            dataset = make_dataset()
        if not isinstance(getattr(dataset, "element_spec", None), dict):
            raise UsageError(
                f"{name} must give a tf.data.Dataset of dicts with inputs and targets."
            )
        self.features = model_features & set(dataset.element_spec)
        self._unused = sorted(set(dataset.element_spec) - self.features)
        self.lengths = dict(lengths)
        self._source = f"{name} in {hosts.share().count} shares" if is_sharded else name
        own_lengths = {name: lengths[name] for name in lengths if name in dataset.element_spec}
        self._settings = {**settings, **{f"length of {name}": n for name, n in own_lengths.items()}}
        self._make_dataset = make_dataset
        self._unread: Any = dataset
        self._shortcut = shortcut
        is_packed = any(name.endswith("_segmentation") for name in self.features)
        self._packing_group = max(own_lengths.values(), default=1) if is_packed else 1

    def describe(self) -> dict[str, Any]:
        console.say(f"Data: {self._name}")
        if hosts.share().count > 1 and not self._is_sharded:
            console.say(f"Every host reads all of {self._name}, and keeps its part of each batch.")
        if self._unused:
            console.notice(f"The model does not read the features {console.listed(self._unused)}.")
        return {"source": self._name}

    def batches(self, size: int, position: dict[str, Any] | None) -> Iterator[Batch]:
        position = position and upgrades.task_position(position, self._settings)
        if position and (changes := self._changes(position)):
            console.notice(
                f"The data has changed ({'; '.join(changes)}), so {self._name} starts from its "
                "beginning."
            )
            position = None
        elif position:
            doubt = " That is the same position only if the function is deterministic."
            console.notice(
                f"Skipping the {position['rows']:,} rows of {self._name} that were trained on."
                + ("" if self._is_seeded else doubt)
            )
        if self._is_sharded:
            size //= hosts.share().count
        return self._read(size, position)

    def close(self) -> None:
        """Does nothing, since a data set holds no resource."""

    def _changes(self, position: Mapping[str, Any]) -> list[str]:
        if position.get("source") != self._source:
            return [f"{position.get('source', 'files')} -> {self._source}"]
        saved = position["settings"]
        return [
            f"{name}: {saved[name]!r} -> {value!r}"
            for name, value in self._settings.items()
            if saved[name] != value
        ]

    def _read(self, size: int, position: Mapping[str, Any] | None) -> Iterator[Batch]:
        with blame_input(f"Cannot read {self._name}"):
            if position:
                batches, count = self._replay(size, position)
            else:
                batches = _in_batches(self._rows(self._fresh()), size)
                count = replay.PackingCount() if self._shortcut else None
            done = position["rows"] if position else 0
            for features in batches:
                for name, value in features.items():
                    self._check_shape(name, value)
                count = count and count.after(features, done, self._packing_group)
                done += size
                after = {
                    "source": self._source,
                    "rows": done,
                    "settings": self._settings,
                    "last_row": replay.last_row_checksum(features),
                    "packing": count and dataclasses.asdict(count),
                }
                if not self._is_sharded:
                    index, shares = dataclasses.astuple(hosts.share())
                    features = {n: np.split(rows, shares)[index] for n, rows in features.items()}
                yield Batch(features, after)
        raise UsageError(f"{self._name} has no examples. Check its files and its filters.")

    def _replay(
        self, size: int, position: Mapping[str, Any]
    ) -> tuple[Iterator[Rows], replay.PackingCount | None]:
        """Returns the batches after a position, and its count of examples if that proved right."""
        if self._shortcut and position.get("packing"):
            count = replay.PackingCount(**position["packing"])
            dataset = self._shortcut(
                lambda examples: replay.skipping(examples, count.examples_before_group, "example")
            )
            last, batches = self._after(dataset, position["rows"] - count.rows_before_group, size)
            if last == position["last_row"]:
                return batches, count
            console.notice("Skipping examples led to another row, so every row is made again.")
        last, batches = self._after(self._fresh(), position["rows"], size)
        if None not in (last, position["last_row"]) and last != position["last_row"]:
            console.warn(
                f"Row {position['rows']:,} of {self._name} is not the one that was trained on. Its "
                "files or its code have changed, or it is not deterministic. Training goes on "
                "from that row, so some examples may be repeated or missed."
            )
        return batches, None

    def _after(self, dataset: Any, done: int, size: int) -> tuple[int | None, Iterator[Rows]]:
        """Returns the checksum of the last of `done` rows, and the batches that follow it."""
        rows = replay.skipping(self._rows(dataset), done - 1, "row")
        # Blank rows in front make that one the last of a batch.
        blank = {name: tf.zeros([self._length(name)], tf.int32) for name in self.features}
        blanks = tf.data.Dataset.from_tensors(blank).repeat(size - 1)
        batches = _in_batches(blanks.concatenate(rows), size)
        # On another thread, since Ctrl-C cannot interrupt TensorFlow's wait for a batch.
        first = list(prefetch(itertools.islice(batches, 1)))
        return (replay.last_row_checksum(first[0]) if first else None), batches

    def _fresh(self) -> Any:
        """Returns an unread data set, since one shuffles anew each time that it is read."""
        dataset, self._unread = self._unread, None
        return self._make_dataset() if dataset is None else dataset

    def _rows(self, dataset: Any) -> Any:
        return dataset.map(
            lambda example: {name: tf.cast(example[name], tf.int32) for name in self.features}
        ).repeat()

    def _length(self, feature: str) -> int:
        return self.lengths[feature.split("_")[0]]

    def _check_shape(self, name: str, value: np.ndarray) -> None:
        length = self._length(name)
        if value.shape[1:] != (length,):
            raise UsageError(
                f"{self._name} gives {name} of shape {list(value.shape[1:])}, not [{length}]. "
                "End it with mesh_tensorflow.transformer.dataset.pack_or_pad."
            )


def _in_batches(rows: Any, size: int) -> Iterator[Rows]:
    return iter(rows.batch(size, drop_remainder=True).prefetch(2).as_numpy_iterator())
