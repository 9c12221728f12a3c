"""The settings that a checkpoint was trained with: saved as JSON, and read without gin."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from meshrun import upgrades
from meshrun.checkpoints import selection, stores
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.data.readers import text_lines
from meshrun.errors import UsageError, blame_input
from meshrun.io import observations, storage
from meshrun.settings import FIELDS, Section, Settings, saved_config, sections

_SETTINGS, _CONFIG = "settings", "config_sha256"  # Keys of a checkpoint's record.


def for_record(settings: Settings, config_text: str) -> dict[str, Any]:
    """Returns the part of a checkpoint's record that holds its settings, by section."""
    saved = msgspec.json.decode(msgspec.json.encode(settings))
    del saved[Section.LAUNCH]
    return {_SETTINGS: saved, _CONFIG: saved_config.digest(config_text)}


def read(model: str, step: Any = selection.AUTO) -> dict[str, Any]:
    """Returns the settings of a checkpoint, or of this step of a directory, by name.

    They come from its record. The operative config takes the record's place if the original wrote
    it or somebody has edited it, since gin would then read other values too.
    """
    directory, step = _locate(model, step)
    text = directory and directory.config_text(step)
    if not (directory and text):
        return {}
    record = {} if step is None else directory.own_record(step)
    if record.get(_CONFIG) != saved_config.digest(text):
        return saved_config.settings_in(text)
    path = directory.prefix(step) + stores.RECORD_SUFFIX
    with blame_input(f"{path} is damaged", "Copy it again."):
        values = {n: v for part in record[_SETTINGS].values() for n, v in part.items()}
    return sections.validate({n: v for n, v in values.items() if n in FIELDS}, path)


def bindings(model: str) -> dict[str, Any]:
    """Returns the plain values in a checkpoint's or a directory's config, by short gin name."""
    directory, step = _locate(model, selection.AUTO)
    return saved_config.literals_in((directory and directory.config_text(step)) or "")


def reading_settings(model_dir: str | None, patterns: Sequence[str]) -> dict[str, Any]:
    """Returns the settings with which a run must go on reading these files, if it has any."""

    def content_id() -> str:
        return text_lines.content_id(text_lines.expand(patterns)) if patterns else ""

    try:
        with observations.recording(None):
            directory = ModelDirectory(model_dir) if model_dir else None
            steps = directory.steps() if directory else ()
            record = directory.record(steps[-1]) if directory and steps else None
            return upgrades.reading_settings(record or {}, content_id)
    except UsageError:  # The run will say what is wrong with its directory or its files.
        return {}


def _locate(model: str, step: Any) -> tuple[ModelDirectory | None, Any]:
    if not storage.is_folder(model):
        model, step = os.path.dirname(model) or ".", stores.step_of(model)
        if step is None:
            return None, None
    directory = ModelDirectory(model)
    return directory, max(selection.present_steps(directory, step), default=None)
