"""Writes checkpoints on another thread while training goes on."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from meshrun import hosts, storage
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.checkpoints.orbax_store import OrbaxWriter
from meshrun.errors import MeshrunError
from meshrun.job import Variable
from meshrun.xla.device_mesh import to_host


class Saver:
    def __init__(
        self,
        directory: ModelDirectory,
        variables: Mapping[str, Variable],
        keep: int | None,
        uses_orbax: bool,
    ) -> None:
        self._directory = directory
        self._dtypes = {name: jax.numpy.dtype(v.stored_dtype) for name, v in variables.items()}
        self._keep = keep
        self._uses_orbax = uses_orbax
        self._orbax: OrbaxWriter | None = None
        self._thread = ThreadPoolExecutor(1, "meshrun-save")
        self._pending: Future[None] | None = None

    def start(
        self, step: int, state: Mapping[str, Any], record: Mapping[str, Any], spare: frozenset[int]
    ) -> None:
        """All hosts call it, and may then overwrite `state`. Pruning leaves `spare` steps."""
        self.finish()  # So that the host holds one copy of the model at most.
        begin = self._begin_orbax if self._uses_orbax else self._begin_bundle
        complete = begin(step, state, record)

        def complete_and_prune() -> None:
            complete()
            if hosts.is_first():
                self._directory.prune(self._keep, step, spare)

        self._pending = self._thread.submit(complete_and_prune)

    def _begin_bundle(
        self, step: int, state: Mapping[str, Any], record: Mapping[str, Any]
    ) -> Callable[[], None]:
        arrays = {}
        for name, dtype in self._dtypes.items():
            whole = to_host(state[name])
            if hosts.is_first():  # A copy, since the next step overwrites the state.
                arrays[name] = np.array(whole, dtype)

        def write() -> None:
            _require_finite({name: np.isfinite(a).all() for name, a in arrays.items()}, step)
            if hosts.is_first():
                self._directory.save_bundle(step, arrays, record)

        return write

    def _begin_orbax(
        self, step: int, state: Mapping[str, Any], record: Mapping[str, Any]
    ) -> Callable[[], None]:
        writer = self._orbax = self._orbax or OrbaxWriter()
        prefix = self._directory.prefix(step)
        arrays = {name: state[name].astype(dtype) for name, dtype in self._dtypes.items()}
        _require_finite({name: bool(_is_finite(value)) for name, value in arrays.items()}, step)
        if hosts.is_first():
            with storage.writing(prefix):
                self._directory.begin_checkpoint(step, record)
        hosts.gather(None)  # No host may find a damaged checkpoint of this step still in place.
        writer.start(prefix, step, arrays)
        return lambda: writer.wait(prefix)

    def prune(self, newest: int, spare: frozenset[int]) -> None:
        self.finish()
        self._directory.prune(self._keep, newest, spare)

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


def diverged(what: str, step: int) -> MeshrunError:
    return MeshrunError(
        f"Training diverged: {what} is not finite at step {step}. No checkpoint holds that step. "
        "Lower the learning rate, or try --precision=float32, and run again to resume."
    )


@jax.jit
def _is_finite(values: jax.Array) -> jax.Array:
    return jax.numpy.isfinite(values).all()


def _require_finite(is_finite: Mapping[str, Any], step: int) -> None:
    """An update can overflow from a finite gradient."""
    for name, verdict in is_finite.items():
        if not verdict:
            raise diverged(f"the variable {name}", step)
