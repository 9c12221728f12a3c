"""Decides which checkpoints to keep, and removes the others."""

from collections.abc import Mapping
from typing import Any

from meshrun.checkpoints import stores
from meshrun.checkpoints.directory import ONLY_AS_BEST, ONLY_AS_NEWEST, ModelDirectory
from meshrun.checkpoints.weights import Weights
from meshrun.errors import MeshrunError, UsageError
from meshrun.io import storage
from meshrun.settings import saved_config

_SCHEDULED, _FOREIGN = "scheduled", "foreign"
_LISTED_BUNDLES = 100  # So that the `checkpoint` file does not grow with the run.
_BASE_MARK = ".lora_base"


class Retention:
    """Prunes a directory for its owner. It reads each record once, so saves do not slow down."""

    def __init__(self, directory: ModelDirectory, keep: int | None) -> None:
        self._directory = directory
        self._keep = keep
        self._reasons = {step: self._stored_reason(step) for step in directory.steps()}
        self._bundles = {step for step in self._reasons if not directory.is_orbax(step)}

    def add(self, step: int, record: Mapping[str, Any], is_bundle: bool) -> None:
        self._reasons[step] = _reason_in(record)
        (self._bundles.add if is_bundle else self._bundles.discard)(step)

    def prune(self, newest: int, spare: frozenset[int] = frozenset()) -> None:
        """Keeps the last few of meshrun's own checkpoints up to `newest`, and all others.

        One that was saved only as the best, or only as the newest, goes once it is neither.
        One that LoRA adapters were trained on stays.
        """
        older = {step: why for step, why in sorted(self._reasons.items()) if step < newest}
        extra = {step for step, why in older.items() if why not in (_SCHEDULED, _FOREIGN)}
        counted = [step for step, why in older.items() if why == _SCHEDULED]
        if self._reasons.get(newest) != ONLY_AS_NEWEST:
            counted.append(newest)
        with storage.writing(self._directory.path):
            for step in extra.union(counted[: -self._keep] if self._keep else []) - spare:
                # Checked only now, since a LoRA run may start on it while this run goes on.
                if storage.is_file(self._directory.prefix(step) + _BASE_MARK):
                    self._reasons[step] = _FOREIGN
                    continue
                self._directory.remove(step)
                del self._reasons[step]
                self._bundles.discard(step)
            bundles = sorted(step for step in self._bundles if step <= newest)
            self._directory.list_bundles(bundles[-_LISTED_BUNDLES:])

    def _stored_reason(self, step: int) -> str:
        if not storage.is_file(self._directory.prefix(step) + stores.RECORD_SUFFIX):
            return _FOREIGN
        return _reason_in(self._directory.own_record(step))


def protect_base(base: Weights, is_new: bool) -> None:
    """Marks a checkpoint that adapters are trained on, so that its own run never prunes it.

    A resume marks it only if that run's present settings could prune it.
    """
    step, mark = stores.step_of(base.name), base.name + _BASE_MARK
    if step is None or not storage.is_file(base.name + stores.RECORD_SUFFIX):
        return
    directory = ModelDirectory(base.folder)
    limit = saved_config.values_in(directory.config_text() or "").get("run.keep_checkpoint_max")
    is_scheduled = _reason_in(directory.own_record(step)) == _SCHEDULED
    is_at_risk = limit not in (None, "None", "0") or not is_scheduled
    if storage.is_file(mark) or not (is_new or is_at_risk):
        return
    try:
        storage.write(mark, "LoRA adapters need this checkpoint. Delete this file to let it go.\n")
    except MeshrunError as error:
        if is_at_risk:
            raise UsageError(
                f"The run in {base.folder} may prune {base.name}, which the adapters need, and it "
                "cannot be marked there to stay. Copy it with `meshrun export --format=bundle`, "
                "and adapt the copy."
            ) from error


def _reason_in(record: Mapping[str, Any]) -> str:
    return next((key for key in (ONLY_AS_BEST, ONLY_AS_NEWEST) if record.get(key)), _SCHEDULED)
