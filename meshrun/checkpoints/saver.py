"""Writes checkpoints on another thread while training goes on."""

import contextlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from meshrun.checkpoints.directory import ModelDirectory
from meshrun.checkpoints.formats import orbax_store
from meshrun.checkpoints.retention import Retention
from meshrun.cluster import hosts
from meshrun.errors import MeshrunError
from meshrun.io import storage
from meshrun.job import Variable
from meshrun.runtime.xla.device_mesh import copy_to_host, to_host


class Saver:
    def __init__(
        self,
        directory: ModelDirectory,
        variables: Mapping[str, Variable],
        keep: int | None,
        uses_orbax: bool,
        check_owner: Callable[[], None],
    ) -> None:
        """`check_owner` raises if another run has taken the directory over."""
        self._check_owner = check_owner
        self._directory = directory
        self._dtypes = {name: jax.numpy.dtype(v.stored_dtype) for name, v in variables.items()}
        self._retention = Retention(directory, keep) if hosts.is_first() else None
        self._uses_orbax = uses_orbax
        self._orbax: orbax_store.OrbaxWriter | None = None
        self._thread = ThreadPoolExecutor(1, "meshrun-save")
        self._pending: Future[None] | None = None
        self.whole_step: int | None = None  # The last step that this saver wrote in full.

    def start(
        self,
        step: int,
        state: Mapping[str, Any],
        record: Mapping[str, Any],
        spare: frozenset[int],
        is_last: bool = False,
    ) -> None:
        """Starts a save on all hosts, and then prunes. The `spare` steps are never pruned.

        It copies `state`, which the next step may overwrite, unless this step `is_last`.
        """
        self.finish()  # So that the host holds one copy of the model at most.
        self._check_owner()  # The last save may have taken long.
        if self._uses_orbax:
            complete = self._begin_orbax(step, state, record)
        else:
            complete = self._begin_bundle(step, state, record, is_last)

        def complete_and_prune() -> None:
            complete()
            self.whole_step = step
            if self._retention:
                self._retention.add(step, record, not self._uses_orbax)
            self._prune(step, spare)

        self._pending = self._thread.submit(complete_and_prune)

    def _begin_bundle(
        self, step: int, state: Mapping[str, Any], record: Mapping[str, Any], is_last: bool
    ) -> Callable[[], None]:
        fetch = to_host if is_last else copy_to_host
        arrays = {}
        for name, dtype in self._dtypes.items():
            whole = fetch(state[name])
            if hosts.is_first():
                arrays[name] = np.asarray(whole, dtype)

        def write() -> None:
            require_finite({name: np.isfinite(a).all() for name, a in arrays.items()}, step)
            if hosts.is_first():
                self._directory.write_bundle(step, arrays, record, self._check_owner)

        return write

    def _begin_orbax(
        self, step: int, state: Mapping[str, Any], record: Mapping[str, Any]
    ) -> Callable[[], None]:
        writer = self._orbax = self._orbax or orbax_store.OrbaxWriter(self._directory.path)
        prefix = self._directory.prefix(step)
        arrays = {name: state[name].astype(dtype) for name, dtype in self._dtypes.items()}
        require_finite({name: bool(_is_finite(value)) for name, value in arrays.items()}, step)
        is_staged = orbax_store.is_staged(prefix)
        with contextlib.ExitStack() as scope:
            scope.enter_context(self._directory.writing(step))
            written = prefix
            if is_staged:
                written = os.path.join(scope.enter_context(self._directory.staging(step)), "ckpt")
            if hosts.is_first():
                self._directory.begin_checkpoint(step, record)
            hosts.gather(None)  # No host may find a damaged checkpoint of this step still in place.
            writer.start(written, step, arrays)
            rest_of_scope = scope.pop_all()

        def complete() -> None:
            with rest_of_scope:
                writer.wait()
                if is_staged:
                    orbax_store.upload(written, prefix, self._check_owner)
                elif hosts.is_first():  # TensorStore syncs the arrays, but Orbax not its own files.
                    storage.flush_to_disk(prefix + orbax_store.SUFFIX)

        return complete

    def prune(self, newest: int, spare: frozenset[int]) -> None:
        self.finish()
        self._prune(newest, spare)

    def _prune(self, newest: int, spare: frozenset[int]) -> None:
        if self._retention:
            self._check_owner()
            self._retention.prune(newest, spare)

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one under way."""
        if self._pending and self._pending.done():
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.finish()


class DivergedError(MeshrunError):
    """A loss or a weight is not finite, so the state must not be saved."""


def diverged_error(what: str, step: int) -> MeshrunError:
    return DivergedError(
        f"Training diverged: {what} is not finite at step {step}. No checkpoint holds that step. "
        "Lower the learning rate, or try --precision=float32, and run again to resume."
    )


@jax.jit
def _is_finite(values: jax.Array) -> jax.Array:
    return jax.numpy.isfinite(values).all()


def require_finite(is_finite: Mapping[str, Any], step: int) -> None:
    """Raises for a variable that is not finite. Even a finite gradient can overflow one."""
    for name, verdict in is_finite.items():
        if not verdict:
            raise diverged_error(f"the variable {name}", step)
