"""Finds the checkpoints and records of a model directory, and saves them atomically."""

import contextlib
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun import __version__
from meshrun.checkpoints import step_logs, stores
from meshrun.checkpoints.formats import bundle, orbax_store
from meshrun.checkpoints.weights import STEP, Weights
from meshrun.errors import UsageError
from meshrun.io import console, storage

FORMAT_VERSION = 3
FORMAT_FILE = "meshrun.json"
OPERATIVE_CONFIG = "operative_config.gin"
JOB_FOLDER = "job"  # A copy of the prepared job that trained here.
COMMANDS_FOLDER = "commands"
DATA_FOLDER = "data"  # Copies of the lists and DataFrames that `meshrun.train` was given.
# Keys of a checkpoint's record.
ONLY_AS_BEST = "only_as_best"
ONLY_AS_NEWEST = "only_as_newest"
WRITTEN_IN = "model_dir"  # The directory's path when the record was written.
JOB_INPUTS = "job_inputs"  # What the run's launches gave in place of their prepared job's values.
STEPS_TO_REPLAY = "steps_to_replay"  # Only in a rebuilt record: the steps since its `data`.
_RECORD = re.compile(r"model\.ckpt-(\d+)\.meshrun\.json")
_SAVING = ".saving-"
_ABANDONED_SECONDS = 3600


class ModelDirectory:
    def __init__(self, path: str) -> None:
        self.path = path
        if storage.is_file(path):
            raise UsageError(f"The model directory {path} is a file. Name a folder.")
        if stored := self._read_format_file():
            version = stored.get("format_version")
            if not isinstance(version, int) or version > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {version}, and this meshrun reads up to "
                    f"{FORMAT_VERSION}. Upgrade meshrun."
                )

    def _read_format_file(self) -> dict[str, Any]:
        """Returns meshrun.json's content. Nothing if it is absent, or a power cut emptied it."""
        path = self.file(FORMAT_FILE)
        return storage.read_json(path) if self.is_meshruns and not storage.is_blank(path) else {}

    @property
    def is_meshruns(self) -> bool:
        return storage.is_file(self.file(FORMAT_FILE))

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def steps(self) -> list[int]:
        return stores.steps_in(self.path)

    def prefix(self, step: int) -> str:
        return stores.prefix_of(self.path, step)

    def checkpoint(self, step: int) -> Weights:
        return stores.open_checkpoint(self.prefix(step))

    def best_step(self) -> int | None:
        """Returns the checkpoint that validation kept as the best, if there is one."""
        lines = step_logs.lines(self.file(step_logs.VALIDATION))
        kept = {record["step"] for _, record in lines if record and record.get("kept")}
        return max(kept.intersection(self.steps()), default=None)

    def config_file(self, step: int | None = None) -> str:
        """Returns the config that this step was trained with, or else the latest launch's."""
        own = f"{self.prefix(step or 0)}.{OPERATIVE_CONFIG}"
        return own if step is not None and storage.is_file(own) else self.file(OPERATIVE_CONFIG)

    def replace_config(self, text: str) -> None:
        """Saves a launch's config. The checkpoints so far first get a copy of the one before."""
        before = self.config_text()
        if before and before != text:
            names = set(storage.names_in(self.path))
            for path in (f"{self.prefix(step)}.{OPERATIVE_CONFIG}" for step in self.steps()):
                if os.path.basename(path) not in names:
                    storage.write(path, before)
        storage.write(self.file(OPERATIVE_CONFIG), text)

    def config_text(self, step: int | None = None) -> str | None:
        path = self.config_file(step)
        content = storage.read_bytes(path) if storage.is_file(path) else b""
        return content.strip(b"\0").decode(errors="replace") or None

    def record(self, step: int) -> dict[str, Any] | None:
        """Returns what meshrun saved beside a checkpoint, or None if meshrun did not save it.

        A damaged record is rebuilt from an earlier one, so that the weights remain usable.
        """
        if not storage.is_file(self.prefix(step) + stores.RECORD_SUFFIX):
            return None
        if record := self.own_record(step):
            return record
        found, record = self._newest_record([s for s in self.steps() if s < step])
        of_run = self.run_record()
        since = found if "data" in record else of_run.get("first_step", step)
        position = {"data": record["data"]} if "data" in record else {}
        return of_run | position | {STEPS_TO_REPLAY: step - since}

    def own_record(self, step: int) -> dict[str, Any]:
        """Returns the record as it is stored. It is empty if the file is absent or damaged."""
        try:
            return storage.read_json(self.prefix(step) + stores.RECORD_SUFFIX)
        except storage.UnreadableError:
            raise
        except UsageError:
            return {}

    def _newest_record(self, steps: Sequence[int]) -> tuple[int, dict[str, Any]]:
        records = ((step, self.own_record(step)) for step in reversed(steps))
        return next(((step, record) for step, record in records if record), (0, {}))

    def run_record(self) -> dict[str, Any]:
        """Returns the latest launch's record, which serves for checkpoints that have none."""
        if (stored := self._read_format_file()) or not self.is_meshruns:
            return dict(stored.get("run", {}))
        record = self._newest_record(self.steps())[1]
        return {k: v for k, v in record.items() if k not in ("data", ONLY_AS_BEST, ONLY_AS_NEWEST)}

    def prepare_for_training(self, run_record: Mapping[str, Any]) -> None:
        """Writes meshrun.json, and removes what a killed run left half written."""
        steps = self.steps()
        storage.write_json(
            self.file(FORMAT_FILE),
            {"format_version": FORMAT_VERSION, "written_by": __version__, "run": run_record},
        )
        with storage.writing(self.path):
            for name in storage.names_in(self.path):
                record = _RECORD.fullmatch(name)
                if name.startswith(_SAVING) or self._is_abandoned(name):
                    storage.remove(self.file(name))
                elif record and int(record[1]) not in steps:
                    self._clear_orphan(int(record[1]), max(steps, default=0))

    def _is_abandoned(self, name: str) -> bool:
        """Whether this is a partial file too old to be a running command's output."""
        if name.startswith(storage.PARTIAL) and storage.is_local(self.path):
            with contextlib.suppress(FileNotFoundError):
                written = os.path.getmtime(storage.absolute(self.file(name)))
                return time.time() - written > _ABANDONED_SECONDS
        return False

    def _clear_orphan(self, step: int, newest: int) -> None:
        """Removes a record whose checkpoint is absent, unless weights may be lost with it."""
        pruning_was_cut_short = step < newest
        if pruning_was_cut_short or not any(".data-" in name for name in self._files(step)):
            self.remove(step)  # An Orbax save begins with the record, and may not have ended.
        else:
            console.warn(f"{self.prefix(step)} has no index. It is kept, and passed over.")

    def save_bundle(
        self, step: int, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any] | None
    ) -> None:
        """Writes a bundle and lists it, in a directory that no `Retention` prunes."""
        self.write_bundle(step, arrays, record)
        self.list_bundles([s for s in self.steps() if s <= step and not self.is_orbax(s)])

    def write_bundle(
        self,
        step: int,
        arrays: Mapping[str, np.ndarray],
        record: Mapping[str, Any] | None,
        check_owner: Callable[[], None] = lambda: None,
    ) -> None:
        """Writes a bundle atomically: it counts only once its index is moved into place, last.

        Single files are moved, because a bucket has no atomic rename of a folder.
        """
        with self.staging(step) as staging:
            bundle.write(os.path.join(staging, "ckpt"), {**arrays, STEP: np.array(step, np.int64)})
            check_owner()
            self.begin_checkpoint(step, record)
            for name in sorted(os.listdir(staging), key=lambda n: n.endswith(".index")):
                if name.endswith(".index"):  # An upload may have outlasted the lease.
                    check_owner()
                destination = self.prefix(step) + name.removeprefix("ckpt")
                storage.move_durably(os.path.join(staging, name), destination)

    @contextlib.contextmanager
    def staging(self, step: int) -> Iterator[str]:
        """Yields a local folder in which to write a checkpoint before it is moved into place."""
        parent = self.path if storage.is_local(self.path) else tempfile.gettempdir()
        folder = os.path.join(storage.absolute(parent), f"{_SAVING}{uuid.uuid4().hex}")
        try:
            with self.writing(step):
                storage.make_folder(folder)
                yield folder
        finally:
            with contextlib.suppress(OSError):
                storage.remove(folder)

    def writing(self, step: int) -> contextlib.AbstractContextManager[None]:
        what = f"the checkpoint {self.prefix(step)} (earlier ones are whole)"
        return storage.writing(self.path, what)

    def is_orbax(self, step: int) -> bool:
        return stores.is_orbax(self.prefix(step))

    def begin_checkpoint(self, step: int, record: Mapping[str, Any] | None) -> None:
        self._set_aside(step)
        if record is not None:
            storage.write_json(self.prefix(step) + stores.RECORD_SUFFIX, record)

    def end_run_at(self, step: int) -> None:
        """Tells whoever follows the run that no later checkpoint will come."""
        record = self.record(step) or {}
        final = record | {"last_step": step, ONLY_AS_BEST: False, ONLY_AS_NEWEST: False}
        storage.write_json(self.prefix(step) + stores.RECORD_SUFFIX, final)

    def _files(self, step: int) -> list[str]:
        """Returns a step's files in the safe order of removal: index first, record last."""
        start = os.path.basename(self.prefix(step)) + "."
        names = storage.names_starting(self.path, start)
        return sorted(names, key=lambda n: (not n.endswith(".index"), bool(_RECORD.fullmatch(n))))

    def remove(self, step: int) -> None:
        orbax_store.withdraw(self.prefix(step))
        for name in self._files(step):
            storage.remove(self.file(name))

    def _set_aside(self, step: int) -> None:
        """Moves a step's files to damaged/, since only a damaged checkpoint is saved over."""
        folder = self.file(f"damaged/{uuid.uuid4().hex[:8]}")
        for name in self._files(step):
            storage.make_folder(folder)
            storage.move(self.file(name), os.path.join(folder, name))

    def list_bundles(self, steps: Sequence[int]) -> None:
        """Writes the `checkpoint` file, which TensorFlow's tools and the original read."""
        if steps:
            lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"']
            lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"' for step in steps]
            storage.write(self.file("checkpoint"), "\n".join(lines) + "\n")
        elif storage.is_file(self.file("checkpoint")):
            storage.remove(self.file("checkpoint"))
