"""TensorFlow checkpoint bundles, the original's format."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from meshrun import storage
from meshrun.compat import tf, tf1
from meshrun.errors import UsageError, summarize

STEP = "global_step"
_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")
_SHARD_BYTES = 2**29  # TensorFlow copies what it saves, so this bounds the extra memory.


class DamagedCheckpointError(UsageError):
    """A checkpoint exists but cannot be read."""


class Weights(Protocol):
    """Named arrays, under Mesh-TF's variable names."""

    name: str
    shapes: Mapping[str, tuple[int, ...]]

    def read(self, variable: str) -> np.ndarray: ...


class Bundle:
    def __init__(self, prefix: str) -> None:
        self.name = prefix
        try:
            self._reader = tf1.train.NewCheckpointReader(prefix)
            shapes = self._reader.get_variable_to_shape_map()
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise self._damaged(error) from error
        self.shapes: Mapping[str, tuple[int, ...]] = {k: tuple(v) for k, v in shapes.items()}

    def read(self, variable: str) -> np.ndarray:
        try:
            return np.asarray(self._reader.get_tensor(variable))  # This checks its checksum.
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"The checkpoint {self.name} is damaged or incomplete ({summarize(error)[:200]}). "
            "Copy all of its files again, or use another step."
        )


def prefix_of(folder: str, step: int) -> str:
    return os.path.join(folder, f"model.ckpt-{step}")


def step_of(weights: Weights) -> int:
    return int(weights.read(STEP)) if STEP in weights.shapes else 0


def steps_in(folder: str) -> list[int]:
    """From the files themselves: people copy checkpoints without the `checkpoint` file."""
    matches = map(_INDEX.fullmatch, storage.names_in(folder))
    return sorted(int(match[1]) for match in matches if match)


def write(prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
    parts: list[str] = []
    with tf.device("CPU"):
        for names in _shards(arrays):
            parts.append(f"{prefix}-part-{len(parts)}")
            tensors = [tf.convert_to_tensor(arrays[name]) for name in names]
            tf.raw_ops.SaveV2(
                prefix=parts[-1],
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                tensors=tensors,
            )
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )


def _shards(arrays: Mapping[str, np.ndarray]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name in sorted(arrays):
        if names and size + arrays[name].nbytes > _SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += arrays[name].nbytes
    yield names
