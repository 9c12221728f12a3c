"""Orbax checkpoints, of which each host writes and reads only its own shards.

Orbax and jax are imported on first use: most runs never need the first, and a command's early
checks need neither.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshrun import storage
from meshrun.checkpoints.weights import STEP, DamagedCheckpointError
from meshrun.errors import MeshrunError, summarize

SUFFIX = ".orbax"
_METADATA = "_CHECKPOINT_METADATA"


def is_committed(prefix: str) -> bool:
    """Orbax renames a finished folder into place. In a bucket it adds a file in place of that."""
    if storage.is_local(prefix):
        return storage.is_folder(prefix + SUFFIX)
    return storage.is_file(os.path.join(prefix + SUFFIX, "commit_success.txt"))


def checksum(values: Any, numpy: Any = np) -> Any:
    """A sum of an array's bits, weighted by position, that is the same on any mesh.

    Orbax checks its index, but not the arrays. `numpy` is `jax.numpy` for an array on devices.
    """
    bits = values.view(f"uint{8 * values.dtype.itemsize}").astype(numpy.uint32)
    for axis, length in enumerate(values.shape):
        # Odd weights, so that no change to a single element can cancel out.
        weights = 2 * numpy.arange(length, dtype=numpy.uint32) + 1
        bits = bits * weights.reshape(-1, *[1] * (values.ndim - axis - 1))
    return bits.sum(dtype=numpy.uint32)


def checksums_on_devices(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Waits for each in turn: on split CPU devices, queued collectives can starve each other."""
    return {name: int(_compiled_checksum()(value)) for name, value in arrays.items()}


@functools.cache
def _compiled_checksum() -> Any:
    import jax

    return jax.jit(functools.partial(checksum, numpy=jax.numpy))


class OrbaxCheckpoint:
    def __init__(self, prefix: str) -> None:
        self.name = prefix
        self.folder = os.path.dirname(prefix) or "."
        self._path = storage.absolute(prefix + SUFFIX)
        with self._blamed():
            contents = storage.read_json(os.path.join(self._path, _METADATA))["custom_metadata"]
            self.step: int = contents[STEP]
            self._arrays: dict[str, dict[str, Any]] = contents["arrays"]
            self.shapes = {name: tuple(entry["shape"]) for name, entry in self._arrays.items()}
        self.identity = hashlib.sha256(repr(sorted(self._arrays.items())).encode()).hexdigest()

    def read(self, variable: str) -> np.ndarray:
        import orbax.checkpoint as ocp

        value = self._restore({variable: ocp.RestoreArgs(restore_type=np.ndarray)})[variable]
        self._verify({variable: int(checksum(value))})
        return np.asarray(value)

    def read_sharded(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """Takes a `jax.ShapeDtypeStruct`, with its sharding, for each. All hosts call it."""
        import orbax.checkpoint as ocp

        arrays = self._restore(
            {name: ocp.ArrayRestoreArgs(sharding=like.sharding) for name, like in wanted.items()}
        )
        self._verify(checksums_on_devices(arrays))
        return {name: arrays.pop(name).astype(like.dtype) for name, like in wanted.items()}

    def _restore(self, how: Mapping[str, Any]) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        keyed = {_key(name): arguments for name, arguments in how.items()}
        restore = ocp.args.PyTreeRestore(dict.fromkeys(keyed, 0), keyed, partial_restore=True)
        with self._blamed():
            restored = ocp.PyTreeCheckpointer().restore(self._path, restore)
        return {name: restored[_key(name)] for name in how}

    def _verify(self, checksums: Mapping[str, int]) -> None:
        for name, value in checksums.items():
            if value != self._arrays[name]["checksum"]:
                raise DamagedCheckpointError.of(self.name, f"{name} does not match its checksum")

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise DamagedCheckpointError.of(
                self.name, summarize(error.__cause__ or error)
            ) from error


class OrbaxWriter:
    def __init__(self) -> None:
        import orbax.checkpoint as ocp

        self._checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())

    def start(self, prefix: str, step: int, arrays: Mapping[str, Any]) -> None:
        """All hosts call it. It returns once each has copied its shards off the devices."""
        checksums = checksums_on_devices(arrays)
        contents = {
            STEP: step,
            "arrays": {
                name: {"shape": value.shape, "checksum": checksums[name]}
                for name, value in arrays.items()
            },
        }
        tree = {_key(name): value for name, value in arrays.items()}
        with self._blamed(prefix):
            path = storage.absolute(prefix + SUFFIX)
            self._checkpointer.save(path, tree, custom_metadata=contents)

    def wait(self, prefix: str) -> None:
        with self._blamed(prefix):
            self._checkpointer.wait_until_finished()

    @contextlib.contextmanager
    def _blamed(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise MeshrunError(
                f"Cannot write the checkpoint {prefix} (earlier ones are whole): "
                f"{summarize(error)}. Check free space and permissions."
            ) from error


def _key(variable: str) -> str:
    """Orbax makes paths of its keys, and a slot's name may extend its weight's by a slash."""
    return variable.replace("/", "|")
