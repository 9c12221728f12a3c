"""Writes checkpoints on another thread while training goes on."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from meshrun.checkpoints.directory import ModelDirectory
from meshrun.errors import MeshrunError


class Saver:
    def __init__(self, directory: ModelDirectory, keep: int | None) -> None:
        self._directory, self._keep = directory, keep
        self._thread = ThreadPoolExecutor(1, "meshrun-save")
        self._pending: Future[None] | None = None

    def start(
        self,
        step: int,
        arrays: Mapping[str, np.ndarray],
        record: Mapping[str, Any],
        spare: frozenset[int],
    ) -> None:
        """`spare` names steps that pruning must leave."""
        self.finish()

        def write() -> None:
            for name, array in arrays.items():
                if not np.isfinite(array).all():  # An update can overflow from a finite gradient.
                    raise diverged(f"the variable {name}", step)
            self._directory.save(step, arrays, record)
            self._directory.prune(self._keep, step, spare)

        self._pending = self._thread.submit(write)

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
