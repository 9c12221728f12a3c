"""Training batches from a `train_dataset_fn`: a seqio task or mixture, or the user's own."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from meshrun import console, hosts
from meshrun.compat import tf
from meshrun.data.batches import Batch
from meshrun.errors import UsageError, blame_input


class FunctionData:
    def __init__(
        self,
        make_dataset: Callable[[], Any],
        name: str,
        lengths: Mapping[str, int],
        model_features: frozenset[str],
        is_seeded: bool,
        is_sharded: bool = False,
    ) -> None:
        """`is_sharded` says that the function gives each host other examples."""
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
        self._dataset = dataset.map(
            lambda example: {name: tf.cast(example[name], tf.int32) for name in self.features}
        )

    def describe(self) -> dict[str, Any]:
        console.say(f"Data: {self._name}")
        if hosts.share().count > 1 and not self._is_sharded:
            console.notice(
                f"Every host reads all of {self._name}, and keeps its part of each batch."
            )
        if self._unused:
            console.notice(f"The model does not read the features {console.listed(self._unused)}.")
        return {"source": self._name}

    def batches(self, size: int, position: dict[str, Any] | None) -> Iterator[Batch]:
        done = position.get("rows", 0) if position and position.get("source") == self._source else 0
        if done and not self._is_seeded:
            console.notice(
                f"Skipping the {done:,} rows of {self._name} that were trained on. "
                "That is the same position only if the function is deterministic."
            )
        elif position and not done:
            console.notice(f"The data has changed, so {self._name} starts from its beginning.")
        if self._is_sharded:
            size //= hosts.share().count
        dataset = self._dataset.repeat().skip(done).batch(size, drop_remainder=True).prefetch(2)
        return self._checked(dataset, size, done)

    def close(self) -> None:
        """A data set holds nothing that must be given back."""

    def _checked(self, dataset: Any, size: int, done: int) -> Iterator[Batch]:
        with blame_input(f"Cannot read {self._name}"):
            for features in dataset.as_numpy_iterator():
                for name, value in features.items():
                    self._check_shape(name, value)
                done += size
                if not self._is_sharded:
                    index, count = dataclasses.astuple(hosts.share())
                    features = {
                        name: np.split(rows, count)[index] for name, rows in features.items()
                    }
                yield Batch(features, {"source": self._source, "rows": done})
        raise UsageError(f"{self._name} has no examples. Check its files and its filters.")

    def _check_shape(self, name: str, value: np.ndarray) -> None:
        length = self.lengths[name.split("_")[0]]
        if value.shape[1:] != (length,):
            raise UsageError(
                f"{self._name} gives {name} of shape {list(value.shape[1:])}, not [{length}]. "
                "End it with mesh_tensorflow.transformer.dataset.pack_or_pad."
            )
