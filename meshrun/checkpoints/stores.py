"""Finds a folder's checkpoints: `model.ckpt-N.index` bundles and `model.ckpt-N.orbax` folders."""

import os
import re

from meshrun.checkpoints.formats import orbax_store
from meshrun.checkpoints.formats.bundle import Bundle
from meshrun.checkpoints.weights import Weights
from meshrun.errors import UsageError
from meshrun.io import storage

RECORD_SUFFIX = ".meshrun.json"  # Beside each checkpoint that meshrun wrote, and only those.
_CHECKPOINT = re.compile(r"model\.ckpt-(\d+)\.(index|orbax)")


def prefix_of(folder: str, step: int) -> str:
    return os.path.join(folder, f"model.ckpt-{step}")


def step_of(prefix: str) -> int | None:
    """Returns the step in a checkpoint's name. Other weights have none."""
    match = re.fullmatch(r"model\.ckpt-(\d+)(\..+)?", os.path.basename(prefix.rstrip("/")))
    return int(match[1]) if match else None


def steps_in(folder: str) -> list[int]:
    """Returns the steps that have checkpoints. It ignores `checkpoint`, which copies often lack."""
    found = filter(None, map(_CHECKPOINT.fullmatch, storage.names_in(folder)))
    return sorted(
        {int(m[1]) for m in found if m[2] == "index" or is_orbax(prefix_of(folder, int(m[1])))}
    )


def refuse_if_index_is_missing(folder: str, prefix: str = "") -> None:
    """Raises for data files without an index. Call it where no checkpoint was found."""
    names = (re.fullmatch(r"(.+)\.data-\d+-of-\d+", name) for name in storage.names_in(folder))
    stems = sorted({m[1] for m in names if m and m[1] == (os.path.basename(prefix) or m[1])})
    if stems:
        raise UsageError(
            f"{os.path.join(folder, stems[-1])}.index is missing, and the data files beside it "
            "cannot be read without it. Copy it from where they came from."
        )


def is_orbax(prefix: str) -> bool:
    return orbax_store.is_committed(prefix)


def exists(prefix: str) -> bool:
    return storage.is_file(f"{prefix}.index") or is_orbax(prefix)


def open_checkpoint(prefix: str) -> Weights:
    return orbax_store.OrbaxCheckpoint(prefix) if is_orbax(prefix) else Bundle(prefix)
