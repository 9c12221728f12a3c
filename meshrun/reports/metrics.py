"""metrics.jsonl and validation.jsonl: one JSON object for each step that is logged there."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from meshrun import hosts, storage
from meshrun.reports import run_record

TRAINING, VALIDATION = "metrics.jsonl", "validation.jsonl"


def read(model_dir: str, name: str = TRAINING) -> list[dict[str, Any]]:
    path = os.path.join(model_dir, name)
    records = []
    for line in storage.read_bytes(path).splitlines() if storage.is_file(path) else []:
        try:
            record = json.loads(line)
        except ValueError:  # A line cut short by a kill, or still being written.
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records


def best_step(model_dir: str, checkpoints: Collection[int]) -> int | None:
    """The checkpoint that --keep_best keeps."""
    kept = [r["step"] for r in read(model_dir, VALIDATION) if r.get("kept")]
    return max((step for step in kept if step in checkpoints), default=None)


def seconds_spent(model_dir: str) -> dict[str, float]:
    """By stage, over every launch so far. A launch that was killed counts up to its last line."""
    sources = [run_record.read(model_dir), *read(model_dir)[-1:]]
    return dict(max((s.get("seconds", {}) for s in sources), key=lambda s: sum(s.values())))


class MetricsFile:
    def __init__(self, model_dir: str, first_step: int, name: str = TRAINING) -> None:
        """Drops the lines of steps that no checkpoint kept, since they will run again."""
        self._path = os.path.join(model_dir, name)
        kept = [record for record in read(model_dir, name) if record["step"] <= first_step]
        if name == TRAINING or storage.is_file(self._path):
            storage.write(self._path, "".join(json.dumps(record) + "\n" for record in kept))

    def append(self, record: Mapping[str, Any]) -> None:
        if not hosts.is_first():
            return
        with storage.writing(self._path), storage.gfile.GFile(self._path, "a") as file:
            file.write(json.dumps(record) + "\n")
