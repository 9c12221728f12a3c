"""metrics.jsonl and validation.jsonl: one JSON object for each step that is logged there.

In a bucket, a launch's lines go to numbered parts beside the file, and join it when the launch ends
or the next begins.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from meshrun.checkpoints import step_logs
from meshrun.cluster import hosts
from meshrun.io import storage
from meshrun.telemetry.log_file import LogFile

TRAINING, VALIDATION = step_logs.TRAINING, step_logs.VALIDATION


def read(model_dir: str, name: str = TRAINING) -> list[dict[str, Any]]:
    return [record for _, record in step_logs.lines(os.path.join(model_dir, name)) if record]


def unreadable_lines(path: str) -> list[int]:
    lines = enumerate(step_logs.lines(path), 1)
    return [number for number, (line, record) in lines if line.strip() and not record]


def seconds_spent(facts: Mapping[str, Any], records: list[dict[str, Any]]) -> dict[str, float]:
    """Returns each stage's seconds over all launches. A killed one counts up to its last line."""
    sources = [facts, *records[-1:]]
    return dict(max((s.get("seconds", {}) for s in sources), key=lambda s: sum(s.values())))


class MetricsFile:
    def __init__(self, model_dir: str, first_step: int, name: str = TRAINING) -> None:
        """Drops the lines of steps that no checkpoint kept, since they will run again."""
        self._path = os.path.join(model_dir, name)
        self._rewrite(first_step, even_if_empty=name == TRAINING)
        self._next_part = 0
        self.log = LogFile(self._path, self._name_part)

    def append(self, record: Mapping[str, Any]) -> None:
        self.log.append(json.dumps(record).encode() + b"\n")

    def close(self) -> None:
        """Uploads what is left, and joins the parts into one file."""
        self.log.flush()
        if self._next_part:
            self._rewrite(math.inf)

    def _name_part(self) -> str:
        self._next_part += 1
        return os.path.join(self._path + step_logs.PARTS, f"{self._next_part:08d}")

    def _rewrite(self, last_step: float, even_if_empty: bool = False) -> None:
        if not hosts.is_first():
            return
        lines = step_logs.lines(self._path)
        kept = [line for line, record in lines if not record or record["step"] <= last_step]
        if kept or even_if_empty or storage.is_file(self._path):
            storage.write(self._path, b"".join(line.rstrip() + b"\n" for line in kept))
        with storage.writing(self._path):
            storage.remove(self._path + step_logs.PARTS)
