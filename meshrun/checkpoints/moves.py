"""Finds a run's data and its LoRA base after the run's directory has moved."""

import os
from collections.abc import Mapping
from typing import Any

from meshrun.checkpoints import adapters, stores
from meshrun.checkpoints.directory import DATA_FOLDER, WRITTEN_IN, ModelDirectory
from meshrun.io import storage


def data_file(directory: ModelDirectory, path: str) -> str:
    """Returns the present path of a data file that the directory's saved config names."""
    folder, name = os.path.split(path)
    copy = storage.absolute(directory.file(os.path.join(DATA_FOLDER, name)))
    if os.path.basename(folder) == DATA_FOLDER and storage.is_file(copy) and is_gone(path):
        return copy
    return _path_after_move(path, directory, directory.run_record()) if is_gone(path) else path


def adapter_record(directory: ModelDirectory, record: Mapping[str, Any]) -> adapters.AdapterRecord:
    """Returns what a checkpoint's record says of its adapters, with the base's present place."""
    stated = dict(record[adapters.RECORD_KEY])
    if is_gone(stated["base"]):
        # The latest launch may have been told where the base went.
        places = [
            _path_after_move(one[adapters.RECORD_KEY]["base"], directory, one)
            for one in (record, directory.run_record())
            if adapters.RECORD_KEY in one
        ]
        stated["base"] = next((place for place in places if not is_gone(place)), stated["base"])
    return adapters.AdapterRecord(**stated)


def same_checkpoint(name: str, earlier: str | None) -> str:
    """Where `name` is a run's folder, returns its checkpoint of the same step as `earlier`."""
    prefix = os.path.join(os.path.expanduser(name), os.path.basename(earlier or ""))
    return prefix if earlier and storage.is_folder(name) and stores.exists(prefix) else name


def is_gone(path: str | None) -> bool:
    """Whether an absolute local path names neither a file, a folder nor a checkpoint."""
    return bool(path and os.path.isabs(path) and not (storage.exists(path) or stores.exists(path)))


def _path_after_move(path: str, directory: ModelDirectory, record: Mapping[str, Any]) -> str:
    """Returns where `path` is if it moved together with the directory, and else `path`."""
    before, now = record.get(WRITTEN_IN), storage.absolute(directory.path)
    if not (before and is_gone(path) and storage.is_local(before) and storage.is_local(now)):
        return path
    moved = os.path.normpath(os.path.join(now, os.path.relpath(path, before)))
    return path if is_gone(moved) else moved
