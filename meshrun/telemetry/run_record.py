"""run.json: what a report needs to know of a run besides its metrics."""

import os
from typing import Any

from meshrun.cluster import hosts
from meshrun.errors import UsageError
from meshrun.io import storage

FILE = "run.json"


def read(model_dir: str) -> dict[str, Any]:
    """Returns the record, or {} if it is absent or damaged, since no run depends on it."""
    try:
        return storage.read_json(os.path.join(model_dir, FILE))
    except storage.UnreadableError:
        raise
    except UsageError:
        return {}


def update(model_dir: str, **parts: Any) -> None:
    if hosts.is_first():
        storage.write_json(os.path.join(model_dir, FILE), read(model_dir) | parts)
