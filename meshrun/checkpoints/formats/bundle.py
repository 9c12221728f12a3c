"""TensorFlow checkpoint bundles, the original's format. Only writing one needs TensorFlow."""

import hashlib
import importlib
import os
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from meshrun.checkpoints.formats import bundle_index
from meshrun.checkpoints.weights import STEP, DamagedCheckpointError
from meshrun.errors import UsageError, summarize
from meshrun.io import storage

# TensorFlow copies what it saves, so a shard's size bounds the extra memory.
_SHARD_BYTES = 2**29
_SMALL_SHARD_BYTES = 2**26  # A smaller model is split in eight, down to shards of this size.


class Bundle:
    def __init__(self, prefix: str) -> None:
        self.name = prefix
        self.folder = os.path.dirname(prefix) or "."
        try:
            index = storage.read_bytes(f"{prefix}.index")
            self._shards, self._entries = bundle_index.parse(index)
        except storage.UnreadableError:
            raise
        except (ValueError, LookupError, struct.error) as error:
            raise DamagedCheckpointError.of(prefix, summarize(error)) from error
        self.shapes = {name: entry.shape for name, entry in self._entries.items() if entry.dtype}
        self.identity = hashlib.sha256(index).hexdigest()  # The index has every tensor's checksum.

    @property
    def step(self) -> int:
        return int(self.read(STEP)) if STEP in self.shapes else 0

    def read(self, variable: str) -> np.ndarray:
        entry = self._entries[variable]
        if entry.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  It teaches numpy the type, and is slow to import.
        if entry.is_partitioned:
            raise UsageError(
                f"{self.name} stores {variable} in slices, which Mesh-TF never does. "
                "Load it with tf.train.load_variable, and save it whole."
            )
        path = self._data_file(entry.shard)
        try:
            content = storage.read_range(path, entry.offset, entry.size) if entry.size else b""
        except storage.MissingFileError as error:
            raise DamagedCheckpointError.of(self.name, str(error)) from error
        if bundle_index.masked_checksum(content) != entry.checksum:
            raise DamagedCheckpointError.of(self.name, f"{variable} does not match its checksum")
        return np.frombuffer(content, entry.dtype).reshape(entry.shape)

    def check_sizes(self) -> None:
        """Checks that no data file is missing or cut short, without reading any."""
        ends: dict[int, int] = {}
        for entry in self._entries.values():
            ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.size)
        for shard, end in sorted(ends.items()):
            path = self._data_file(shard)
            if end and not (storage.is_file(path) and storage.size_of(path) >= end):
                reason = f"{os.path.basename(path)} is missing or cut short"
                raise DamagedCheckpointError.of(self.name, reason)

    def _data_file(self, shard: int) -> str:
        return f"{self.name}.data-{shard:05d}-of-{self._shards:05d}"


def write(prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a bundle to a local path. TensorFlow loads only now, so as not to delay step 1."""
    tf = importlib.import_module("meshrun.libraries.tensorflow_import").tf
    parts: list[str] = []
    try:
        with tf.device("CPU"):
            for names in _shards(arrays):
                parts.append(f"{prefix}-part-{len(parts)}")
                tf.raw_ops.SaveV2(
                    prefix=parts[-1],
                    tensor_names=names,
                    shape_and_slices=[""] * len(names),
                    tensors=[tf.convert_to_tensor(arrays[name]) for name in names],
                )
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
            )
    except tf.errors.OpError as error:
        raise storage.as_os_error(error) from error


def _shards(arrays: Mapping[str, np.ndarray]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    eighth = sum(array.nbytes for array in arrays.values()) // 8
    limit = min(_SHARD_BYTES, max(_SMALL_SHARD_BYTES, eighth))
    for name in sorted(arrays):
        if names and size + arrays[name].nbytes > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += arrays[name].nbytes
    yield names
