"""Plain values from a model directory's operative config, read without gin."""

import ast
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from meshrun import saved_config, settings, storage
from meshrun.checkpoints.directory import OPERATIVE_CONFIG
from meshrun.data.read_options import SAVED_WITH_MODEL

OF_READING = [settings.PREFIX + name for name in SAVED_WITH_MODEL]


def read(folder: str, names: Sequence[str]) -> dict[str, Any]:
    """None for a name that is unbound. One that only gin can fill, a macro, is left out."""
    path = os.path.join(folder, OPERATIVE_CONFIG)
    if not storage.is_file(path):
        return {}
    saved = saved_config.values_in(storage.read_bytes(path).decode(errors="replace"))
    values = {}
    for name in names:
        with contextlib.suppress(ValueError, SyntaxError):
            values[name] = ast.literal_eval(saved.get(name, "None"))
    return values
