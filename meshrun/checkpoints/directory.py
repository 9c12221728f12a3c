"""The checkpoints of a model directory: saved atomically, and pruned with care."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshrun import __version__, console, storage
from meshrun.checkpoints import bundle
from meshrun.compat import tf
from meshrun.errors import UsageError
from meshrun.storage import gfile

FORMAT_VERSION = 1
FORMAT_FILE = "meshrun.json"
OPERATIVE_CONFIG = "operative_config.gin"
ONLY_AS_BEST = "only_as_best"  # A key of a checkpoint's record.
_RECORD_SUFFIX = ".meshrun.json"  # Beside each checkpoint that meshrun wrote, and only those.
_SAVING = ".saving-"


class ModelDirectory:
    def __init__(self, path: str) -> None:
        self.path = path
        if storage.is_file(path):
            raise UsageError(f"The model directory {path} is a file. Name a folder.")
        if storage.is_file(self.file(FORMAT_FILE)):
            version = storage.read_json(self.file(FORMAT_FILE)).get("format_version")
            if not isinstance(version, int) or version > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {version}, and this meshrun reads up to "
                    f"{FORMAT_VERSION}. Upgrade meshrun."
                )

    @property
    def is_meshruns(self) -> bool:
        return storage.is_file(self.file(FORMAT_FILE))

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def steps(self) -> list[int]:
        return bundle.steps_in(self.path)

    def prefix(self, step: int) -> str:
        return bundle.prefix_of(self.path, step)

    def record(self, step: int) -> dict[str, Any] | None:
        """What meshrun saved beside the weights; None for a checkpoint of the original's."""
        path = self.prefix(step) + _RECORD_SUFFIX
        return storage.read_json(path) if storage.is_file(path) else None

    def run_record(self) -> dict[str, Any]:
        """Stands in for `record` where the estimator engine saved the checkpoint."""
        return (
            dict(storage.read_json(self.file(FORMAT_FILE)).get("run", {}))
            if self.is_meshruns
            else {}
        )

    def prepare_for_training(self, run_record: Mapping[str, Any]) -> None:
        """Stamps the format, and clears what a killed run left half written."""
        storage.write_json(
            self.file(FORMAT_FILE),
            {"format_version": FORMAT_VERSION, "written_by": __version__, "run": run_record},
        )
        steps = self.steps()
        with storage.writing(self.path):
            for name in storage.names_in(self.path):
                step = name.removeprefix("model.ckpt-").removesuffix(_RECORD_SUFFIX)
                is_orphan = (
                    name.endswith(_RECORD_SUFFIX) and step.isdecimal() and int(step) not in steps
                )
                if name.startswith(_SAVING):
                    gfile.rmtree(self.file(name))
                elif name.startswith(storage.PARTIAL):
                    gfile.remove(self.file(name))
                elif is_orphan and int(step) < max(steps, default=0):  # Its pruning was cut short.
                    self._remove(int(step))
                elif is_orphan:
                    console.warn(
                        f"{self.prefix(int(step))} has no index. It is kept, and passed over."
                    )

    def save(self, step: int, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> None:
        """A checkpoint exists once its index does, so that file is renamed into place last.

        Single files are renamed, because gs:// has no atomic rename of a folder.
        """
        staging = self.file(f"{_SAVING}{uuid.uuid4().hex}")
        try:
            with storage.writing(f"the checkpoint {self.prefix(step)} (earlier ones are whole)"):
                gfile.makedirs(staging)
                bundle.write(
                    os.path.join(staging, "ckpt"), {**arrays, bundle.STEP: np.array(step, np.int64)}
                )
                self._set_aside(step)
                storage.write_json(self.prefix(step) + _RECORD_SUFFIX, record)
                for name in sorted(storage.names_in(staging), key=lambda n: n.endswith(".index")):
                    storage.flush_to_disk(os.path.join(staging, name))
                    destination = self.prefix(step) + name.removeprefix("ckpt")
                    gfile.rename(os.path.join(staging, name), destination, overwrite=True)
                storage.flush_to_disk(self.path)
        finally:
            with contextlib.suppress(tf.errors.OpError):
                gfile.rmtree(staging)
        self._write_state(step)

    def prune(self, keep: int | None, newest: int, spare: frozenset[int] = frozenset()) -> None:
        """Keeps the last `keep` of meshrun's own checkpoints up to `newest`, and all others.

        One that was saved only as the best so far goes as soon as `spare` does not name it.
        """
        older = [step for step in self.steps() if step < newest]
        own = [step for step in older if gfile.exists(self.prefix(step) + _RECORD_SUFFIX)]
        extra = {step for step in own if self._was_saved_as_best(step)}
        scheduled = [step for step in own if step not in extra] + [newest]
        with storage.writing(self.path):
            for step in extra.union(scheduled[:-keep] if keep else []) - spare:
                self._remove(step)
        self._write_state(newest)

    def end_run_at(self, step: int) -> None:
        """Tells whoever follows the run that no later checkpoint will come."""
        record = self.record(step) or {}
        final = record | {"last_step": step, ONLY_AS_BEST: False}
        storage.write_json(self.prefix(step) + _RECORD_SUFFIX, final)

    def _was_saved_as_best(self, step: int) -> bool:
        with contextlib.suppress(UsageError):
            return bool((self.record(step) or {}).get(ONLY_AS_BEST))
        return False

    def _files(self, step: int) -> list[str]:
        """The index first, so that it stops being a checkpoint at once; the record last."""
        start = os.path.basename(self.prefix(step)) + "."
        names = [name for name in storage.names_in(self.path) if name.startswith(start)]
        return sorted(names, key=lambda n: (not n.endswith(".index"), n.endswith(_RECORD_SUFFIX)))

    def _remove(self, step: int) -> None:
        for name in self._files(step):
            gfile.remove(self.file(name))

    def _set_aside(self, step: int) -> None:
        """Files of this step can only be a damaged checkpoint that was passed over. Keeps them."""
        folder = self.file(f"damaged/{uuid.uuid4().hex[:8]}")
        for name in self._files(step):
            gfile.makedirs(folder)
            gfile.rename(self.file(name), os.path.join(folder, name))

    def _write_state(self, newest: int) -> None:
        """The `checkpoint` file, for TensorFlow's tools and the original."""
        lines = [f'model_checkpoint_path: "model.ckpt-{newest}"']
        lines += [
            f'all_model_checkpoint_paths: "model.ckpt-{s}"' for s in self.steps() if s <= newest
        ]
        storage.write(self.file("checkpoint"), "\n".join(lines) + "\n")
