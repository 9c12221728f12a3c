"""metrics.jsonl: one JSON object for each logged step."""

import json
import os
from collections.abc import Mapping
from typing import Any

from meshrun import hosts, storage

FILE = "metrics.jsonl"


def read(model_dir: str) -> list[dict[str, Any]]:
    path = os.path.join(model_dir, FILE)
    records = []
    for line in storage.read_bytes(path).splitlines() if storage.is_file(path) else []:
        try:
            record = json.loads(line)
        except ValueError:  # A line cut short by a kill, or still being written.
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records


class MetricsFile:
    def __init__(self, model_dir: str, first_step: int) -> None:
        """Drops the lines of steps that no checkpoint kept, since they will run again."""
        self._path = os.path.join(model_dir, FILE)
        kept = [record for record in read(model_dir) if record["step"] <= first_step]
        storage.write(self._path, "".join(json.dumps(record) + "\n" for record in kept))

    def append(self, record: Mapping[str, Any]) -> None:
        if not hosts.is_first():
            return
        with storage.writing(self._path), storage.gfile.GFile(self._path, "a") as file:
            file.write(json.dumps(record) + "\n")
