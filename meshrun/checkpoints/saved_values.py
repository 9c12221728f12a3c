"""Plain values from a model directory's operative config, read without gin."""

import ast
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from meshrun.checkpoints import selection, stores
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.data.readers.read_options import SAVED_WITH_MODEL
from meshrun.io import storage
from meshrun.settings import saved_config, sections

OF_READING = [sections.PREFIX + name for name in SAVED_WITH_MODEL]


def read(model: str, names: Sequence[str], step: Any = selection.AUTO) -> dict[str, Any]:
    """Returns the values that a checkpoint, or this step of a directory, was trained with.

    An unbound name has None. One that only gin can fill, a macro, is left out.
    """
    folder = model
    if not storage.is_folder(model):
        folder, step = os.path.dirname(model) or ".", stores.step_of(model)
        if step is None:
            return {}
    directory = ModelDirectory(folder)
    text = directory.config_text(max(selection.present_steps(directory, step), default=None))
    if text is None:
        return {}
    saved = saved_config.values_in(text)
    values = {}
    for name in names:
        with contextlib.suppress(ValueError, SyntaxError):
            values[name] = ast.literal_eval(saved.get(name, "None"))
    return values
