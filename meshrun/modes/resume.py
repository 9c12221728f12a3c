"""Picks the checkpoint to go on from, and checks that the run is still the same one."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from meshrun import console, hosts, storage
from meshrun.checkpoints.bundle import Bundle
from meshrun.checkpoints.directory import OPERATIVE_CONFIG, ModelDirectory
from meshrun.config import gin_files, obsolete
from meshrun.config.differences import differences
from meshrun.config.run_config import RunConfig
from meshrun.errors import UsageError
from meshrun.layout.precision import Precision
from meshrun.program import inference
from meshrun.program.model import Model
from meshrun.program.survey import survey


@dataclasses.dataclass(frozen=True)
class Resumed:
    checkpoint: Bundle
    step: int
    record: dict[str, Any]  # Empty in a directory where meshrun has never trained.
    damaged: frozenset[int]  # Newer steps that were passed over.

    @property
    def data_position(self) -> dict[str, Any] | None:
        positions: list[dict[str, Any]] = self.record.get("data", [])
        index = hosts.share().index if len(positions) == hosts.share().count else 0
        return positions[index] if positions else None


def newest_whole_checkpoint(directory: ModelDirectory) -> Resumed | None:
    steps = directory.steps()
    if any(seen != steps[-1:] for seen in hosts.gather(steps[-1:])):
        raise UsageError(
            f"The hosts see different checkpoints in {directory.path}. Share one folder."
        )
    for step in reversed(steps):
        problem = hosts.from_first(_damage(directory, step) if hosts.is_first() else None)
        if problem is None:
            newer = frozenset(other for other in steps if other > step)
            return Resumed(
                Bundle(directory.prefix(step)),
                step,
                directory.record(step) or directory.run_record(),
                newer,
            )
        if step == steps[0]:
            raise UsageError(
                f"{problem} No earlier one is whole; to start over, use a new --model_dir."
            )
        console.warn(f"{problem} It is kept, and passed over.")
    return None


def check_same_model(
    directory: ModelDirectory, model: Model, lengths: Mapping[str, int], now: str
) -> None:
    """Refuses a changed model, and lists any other change. `now` is the config to be saved."""
    path = directory.file(OPERATIVE_CONFIG)
    if not storage.is_file(path):
        return
    before = storage.read_bytes(path).decode(errors="replace")
    if before == now:
        return
    changes = differences(before, now, only_shared=not directory.is_meshruns)
    current = _arithmetic(model, lengths)
    saved = None
    with contextlib.suppress(UsageError):  # Its own layers may be gone.
        statements = obsolete.translate(gin_files.GinFiles().read(path), ()).statements
        with gin_files.scratch_config(statements) as bindings:
            was = dataclasses.replace(model, model_type=RunConfig(bindings, None).model_type)
            saved = _arithmetic(was, lengths)
    if current and saved and current != saved:
        raise UsageError(
            f"The model is not the one that {directory.path} was trained with. Changed: "
            f"{console.listed(changes, 12) or 'a binding that its config lacks'}. "
            "Undo that, or train in a new --model_dir."
        )
    if changes:
        console.notice(f"Changed since the last run: {console.listed(changes, 30)}.")


def _damage(directory: ModelDirectory, step: int) -> str | None:
    try:
        directory.record(step)
        checkpoint = Bundle(directory.prefix(step))
        for name in checkpoint.shapes:
            checkpoint.read(name)
    except UsageError as error:
        return str(error).split(" Copy all")[0]
    return None


def _arithmetic(model: Model, lengths: Mapping[str, int]) -> str | None:
    """Equal for models that compute the same logits, whatever their dropout or their loss."""
    # Language models of both kinds share their checkpoints by design.
    kind = "lm" if model.is_language_model else model.model_type
    plain = dataclasses.replace(model, model_type=kind, precision=Precision())
    used = {"targets": lengths["targets"]} if kind == "lm" else lengths
    return survey(inference.logits(plain, 1, used)).fingerprint()
