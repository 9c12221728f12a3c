"""Lets a run that began before the reader stopped at doubts go on reading its files as it did."""

import contextlib
from collections.abc import Sequence
from typing import Any

from meshrun.checkpoints.directory import ModelDirectory
from meshrun.data.batches.source import STRICTLY_READ
from meshrun.data.readers import text_lines
from meshrun.errors import UsageError
from meshrun.io import observations


def settings_for(model_dir: str | None, patterns: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that such a run needs, and none for another run or for other files."""
    with observations.recording(None), contextlib.suppress(UsageError):
        steps = ModelDirectory(model_dir).steps() if model_dir else ()
        record = ModelDirectory(str(model_dir)).record(steps[-1]) if steps else None
        position = ((record or {}).get("data") or [{}])[0]
        if "epoch" not in position or STRICTLY_READ in position:
            return {}
        content, *_, epoch_id, _hosts = position["order"].removesuffix(" tight").split(" ")
        if not patterns or text_lines.content_id(text_lines.expand(patterns)).startswith(content):
            return {"lenient_reading": True, "recorded_epoch": epoch_id}
    return {}
