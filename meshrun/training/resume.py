"""Picks the checkpoint that a run resumes from."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

from meshrun.checkpoints import moves, stores
from meshrun.checkpoints.directory import STEPS_TO_REPLAY, ModelDirectory
from meshrun.checkpoints.formats import bundle
from meshrun.checkpoints.weights import DamagedCheckpointError
from meshrun.cluster import hosts
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.models import locate


@dataclasses.dataclass(frozen=True)
class ResumePoint:
    step: int
    record: dict[str, Any]  # Empty in a directory where meshrun has never trained.
    damaged: frozenset[int]  # Newer steps that were passed over.

    @property
    def data_position(self) -> dict[str, Any] | None:
        positions: list[dict[str, Any]] = self.record.get("data", [])
        index = hosts.share().index if len(positions) == hosts.share().count else 0
        return positions[index] if positions else None

    @property
    def steps_to_replay(self) -> int:
        """Returns the batches to skip after `data_position`, if the step's record is damaged."""
        return int(self.record.get(STEPS_TO_REPLAY, 0))


def newest_whole_checkpoint(
    directory: ModelDirectory, known_damaged: Collection[int] = (), problem: str = ""
) -> ResumePoint | None:
    """Returns the newest checkpoint that is not damaged, or None if there are no checkpoints.

    `problem` is what has just been found wrong with the oldest of `known_damaged`.
    """
    steps = directory.steps()
    if any(seen != steps[-1:] for seen in hosts.gather(steps[-1:])):
        raise UsageError(
            f"The hosts see different checkpoints in {directory.path}. Share one folder."
        )
    for step in (step for step in reversed(steps) if step not in known_damaged):
        if problem:
            console.warn(f"{problem} It is kept, and passed over.")
        problem = hosts.from_first(_damage(directory, step) if hosts.is_first() else "")
        if not problem:
            newer = frozenset(other for other in steps if other > step)
            record = directory.record(step) or directory.run_record()
            if STEPS_TO_REPLAY in record:
                console.warn(_damaged_record_warning(directory.prefix(step), record))
            return ResumePoint(step, record, newer)
    if problem:
        raise UsageError(
            f"{problem} No earlier one is whole; to start over, use a new --model_dir."
        )
    return None


def spared_steps(resumed: ResumePoint | None, best_step: int | None) -> frozenset[int]:
    """Returns the steps that must not be pruned: the best, and damaged ones that were skipped."""
    damaged = resumed.damaged if resumed else frozenset()
    return damaged if best_step is None else damaged | {best_step}


def check_same_start(directory: ModelDirectory, resumed: ResumePoint, asked: str) -> None:
    """Refuses to resume a run that began from other weights than those now asked for."""
    if "first_step" not in resumed.record:  # The original keeps no record.
        return
    began = resumed.record.get("started_from")
    place = storage.absolute(asked).rstrip("/")
    own_folder = storage.absolute(directory.path).rstrip("/")
    if own_folder in (place, os.path.dirname(place)):
        return
    if began:
        # A folder's best or newest checkpoint may have changed since.
        if began == asked or place in (storage.absolute(began), storage.absolute(_folder(began))):
            return
        identity = resumed.record.get("start_identity") or _identity_if_present(began)
        if identity is None:
            console.notice(f"The run began from {began}, which is gone. Taking {asked} for it.")
        # A job goes on naming weights that have moved since it began.
        asked_now = moves.same_checkpoint(asked, began)
        if identity is None or _identity_if_present(asked_now) in (None, identity):
            return
    raise UsageError(
        f"{directory.path} holds a run that began from {began or 'random weights'}, not from "
        f"{asked}. To start from that, use a new --model_dir; to go on, leave it out."
    )


def has_same_start(directory: ModelDirectory, resumed: ResumePoint) -> bool:
    """Returns False if the local path that the run began from now holds other weights."""
    began, identity = resumed.record.get("started_from"), resumed.record.get("start_identity")
    is_own = began == storage.absolute(directory.path)  # Its checkpoints now come first.
    if is_own or not (began and identity and os.path.isabs(began)):
        return True
    return _identity_if_present(began) in (None, identity)


def _folder(name: str) -> str:
    return os.path.dirname(name) if os.path.basename(name).startswith("model.ckpt") else name


def _identity_if_present(name: str) -> str | None:
    try:
        return locate.open_weights(name).identity
    except UsageError:
        return None


def _damage(directory: ModelDirectory, step: int) -> str:
    """Returns any damage that shows without reading the arrays, which are checked as they load."""
    try:
        checkpoint = directory.checkpoint(step)
        if isinstance(checkpoint, bundle.Bundle):
            checkpoint.check_sizes()
    except DamagedCheckpointError as error:
        return error.problem
    return ""


def _damaged_record_warning(prefix: str, record: dict[str, Any]) -> str:
    start = f"{prefix}{stores.RECORD_SUFFIX} is damaged. The weights are used without it, and"
    if "first_step" not in record:
        return f"{start} as no other record is left, the data and --steps start over from them."
    batches = console.counted(record[STEPS_TO_REPLAY], "batch", "batches")
    return f"{start} the place in the data is found by skipping {batches} of the present size."
