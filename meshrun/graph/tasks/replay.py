"""Passes over the part of a `tf.data` pipeline that a run has already trained on."""

import dataclasses
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshrun.io import console
from meshrun.libraries.compat import tf

SECONDS_BETWEEN_REPORTS = 10.0
_MOST_BETWEEN_LOOKS = 1000  # Each look at the clock calls Python from TensorFlow.
_ENDLESS = 2**62

# Makes the rows, and applies its argument to the examples before they are packed.
Shortcut = Callable[[Callable[[Any], Any]], Any]


@dataclasses.dataclass(frozen=True)
class PackingCount:
    """Mesh-TF packs examples in groups of a fixed size, and each group starts a new row.

    So a replay can pass over whole groups without packing them, which is most of the cost.
    """

    examples: int = 0  # In all the rows so far.
    examples_before_group: int = 0  # These two are of the newest group that has begun.
    rows_before_group: int = 0

    def after(self, batch: Mapping[str, np.ndarray], first_row: int, group: int) -> "PackingCount":
        segments = [rows.max(1) for name, rows in batch.items() if name.endswith("_segmentation")]
        in_row = np.max(segments, 0) if segments else np.ones(len(batch["targets"]))
        edges = self.examples + np.cumsum([0, *in_row], dtype=np.int64)
        starts = np.flatnonzero(edges[:-1] % group == 0)
        if not len(starts):
            return dataclasses.replace(self, examples=int(edges[-1]))
        return PackingCount(int(edges[-1]), int(edges[starts[-1]]), first_row + int(starts[-1]))


def last_row_checksum(batch: Mapping[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(batch[name][-1].astype("<i4").tobytes() for name in sorted(batch)))


def skipping(dataset: Any, count: int, noun: str) -> Any:
    """Equals `dataset.skip(count)`, and reports its progress."""
    if not count:
        return dataset
    began = reported = time.monotonic()
    every = min(_MOST_BETWEEN_LOOKS, max(1, count // 100))

    def report(index: np.ndarray) -> bool:
        nonlocal reported
        now, done = time.monotonic(), int(index)
        if done and now - reported >= SECONDS_BETWEEN_REPORTS:
            reported, left = now, (now - began) * (count - done) / done
            console.say(f"Skipped {done:,} of {console.counted(count, noun)}; {left:,.0f} s to go.")
        return False

    def ticks_from(index: Any) -> Any:
        tick = tf.ensure_shape(tf.numpy_function(report, [index], tf.bool), [])
        return tf.data.Dataset.from_tensors(tick).repeat(every)

    # Ticks beside the items cost less than a function that is called for each.
    ticks = tf.data.Dataset.range(0, count, every).flat_map(ticks_from)
    ticks = ticks.concatenate(tf.data.Dataset.from_tensors(False).repeat())
    # A zip would skip all of one input and then all of the other, but `take` reads them in step.
    in_step = tf.data.Dataset.zip((dataset, ticks)).take(_ENDLESS)
    return in_step.skip(count).map(lambda item, _: item)
