"""Orbax checkpoints, of which each host writes and reads only its own shards.

Orbax and jax are imported on first use: most runs never need the first, and a command's early
checks need neither.
"""

import contextlib
import errno
import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from meshrun.checkpoints.weights import STEP, DamagedCheckpointError
from meshrun.cluster import hosts
from meshrun.errors import summarize
from meshrun.io import buckets, storage

SUFFIX = ".orbax"
_METADATA = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
# TensorStore's errors are all ValueError. These codes do not mean that the data is damaged.
_TRANSIENT = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED)\b")
_DENIED = re.compile(r"\b(PERMISSION_DENIED|UNAUTHENTICATED)\b")


def is_staged(path: str) -> bool:
    """Whether Orbax needs a local copy of this path. It reaches only disks and gs://."""
    return not (storage.is_local(path) or path.startswith("gs://"))


def upload(staged: str, prefix: str, check_owner: Callable[[], None]) -> None:
    """Moves a finished local checkpoint to a bucket, and commits it as Orbax does on gs://."""
    storage.remove(os.path.join(staged + SUFFIX, _COMMITTED))
    storage.move(staged + SUFFIX, prefix + SUFFIX)
    check_owner()
    storage.write(os.path.join(prefix + SUFFIX, _COMMITTED), b"")


def is_committed(prefix: str) -> bool:
    """Whether a save finished. Orbax then renames its folder, or in a bucket adds a file."""
    if storage.is_local(prefix):
        return storage.is_folder(prefix + SUFFIX)
    return storage.is_file(os.path.join(prefix + SUFFIX, _COMMITTED))


def withdraw(prefix: str) -> None:
    """Marks a checkpoint as unfinished, so that a kill during its removal leaves no valid half."""
    if not storage.is_local(prefix):
        storage.remove(os.path.join(prefix + SUFFIX, _COMMITTED))


def checksum(values: Any, numpy: Any = np) -> Any:
    """Returns a sum of an array's bits, weighted by position, that is the same on any mesh.

    Orbax checks its index, but not the arrays. `numpy` is `jax.numpy` for an array on devices.
    """
    bits = values.view(f"uint{8 * values.dtype.itemsize}").astype(numpy.uint32)
    for axis, length in enumerate(values.shape):
        # Odd weights, so that no change to a single element can cancel out.
        weights = 2 * numpy.arange(length, dtype=numpy.uint32) + 1
        bits = bits * weights.reshape(-1, *[1] * (values.ndim - axis - 1))
    return bits.sum(dtype=numpy.uint32)


def checksums_on_devices(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Returns the checksums one at a time, as queued collectives can starve on CPU devices."""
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
        with self._explain_errors():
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
        """Returns arrays with the dtypes and shardings in `wanted`. All hosts must call it."""
        import orbax.checkpoint as ocp

        how = {name: ocp.ArrayRestoreArgs(sharding=like.sharding) for name, like in wanted.items()}
        arrays = self._restore(how)
        self._verify(checksums_on_devices(arrays))
        return {name: arrays.pop(name).astype(like.dtype) for name, like in wanted.items()}

    def _restore(self, how: Mapping[str, Any]) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        _silence_abandoned_requests()
        keyed = {_key(name): arguments for name, arguments in how.items()}
        restore = ocp.args.PyTreeRestore(dict.fromkeys(keyed, 0), keyed, partial_restore=True)

        def load() -> Any:
            try:
                return ocp.PyTreeCheckpointer().restore(self._reachable_path, restore)
            except Exception as error:
                if any(_TRANSIENT.search(str(cause)) for cause in _causes(error)):
                    raise OSError(errno.EIO, summarize(error.__cause__ or error)) from error
                raise

        with self._explain_errors():
            # Loading is collective, so one host of several cannot try again alone.
            restored = storage.retry(load) if hosts.share().count == 1 else load()
        return {name: restored[_key(name)] for name in how}

    @functools.cached_property
    def _reachable_path(self) -> str:
        return storage.local_copy(self._path, owner=self) if is_staged(self._path) else self._path

    def _verify(self, checksums: Mapping[str, int]) -> None:
        for name, value in checksums.items():
            if value != self._arrays[name]["checksum"]:
                raise DamagedCheckpointError.of(self.name, f"{name} does not match its checksum")

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            if is_out_of_memory or isinstance(error, storage.UnreadableError):
                raise
            if failure := next(filter(_is_access_failure, _causes(error)), None):
                raise storage.UnreadableError(
                    f"Cannot read {self._path}: {summarize(failure)[:300]}. Check the "
                    "connection and the permissions, and run the command again."
                ) from error
            reason = summarize(error.__cause__ or error)
            raise DamagedCheckpointError.of(self.name, reason) from error


@functools.cache
def _silence_abandoned_requests() -> None:
    """Hides the tracebacks of requests that end after one has failed and closed Orbax's loop."""
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_access_failure(error: BaseException) -> bool:
    is_refused = buckets.is_denied(error) or buckets.lacks_credentials(error)
    is_from_jax = type(error).__module__.startswith("jax")  # Such as another host's death.
    return (
        buckets.is_transient(error) or is_refused or is_from_jax or bool(_DENIED.search(str(error)))
    )


class OrbaxWriter:
    def __init__(self, folder: str) -> None:
        import orbax.checkpoint as ocp

        _silence_abandoned_requests()
        # OCDBT rewrites its manifest many times a second, which Google Cloud Storage throttles.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=not folder.startswith("gs://"))
        self._checkpointer = ocp.AsyncCheckpointer(handler)

    def start(self, prefix: str, step: int, arrays: Mapping[str, Any]) -> None:
        """Starts a save on all hosts, and returns once the shards are copied off the devices."""
        checksums = checksums_on_devices(arrays)
        entries = {n: {"shape": arrays[n].shape, "checksum": checksums[n]} for n in arrays}
        tree = {_key(name): value for name, value in arrays.items()}
        path: Any = storage.absolute(prefix + SUFFIX)
        if buckets.kind_of(path):
            from meshrun.checkpoints.formats.orbax_path import BucketPath

            path = BucketPath(path)
        with _as_os_error():
            self._checkpointer.save(path, tree, custom_metadata={STEP: step, "arrays": entries})

    def wait(self) -> None:
        with _as_os_error():
            self._checkpointer.wait_until_finished()


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Turns TensorStore's failures into OSError, which `storage.writing` explains."""
    try:
        yield
    except ValueError as error:
        raise storage.as_os_error(error) from error


def _key(variable: str) -> str:
    """Returns a key without slashes, since Orbax makes paths of keys and a slot's would nest."""
    return variable.replace("/", "|")
