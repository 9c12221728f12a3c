"""metrics.jsonl and validation.jsonl: one JSON object for each step that is logged there."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meshrun import hosts, storage

TRAINING, VALIDATION = "metrics.jsonl", "validation.jsonl"


def read(model_dir: str, name: str = TRAINING) -> list[dict[str, Any]]:
    return [record for _, record in _lines(os.path.join(model_dir, name)) if record]


def unreadable_lines(path: str) -> list[int]:
    lines = enumerate(_lines(path), 1)
    return [number for number, (line, record) in lines if line.strip() and not record]


def _lines(path: str) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Each line and its record, but for a last one that a kill or a live run left unfinished."""
    for line in storage.read_bytes(path).splitlines(keepends=True) if storage.is_file(path) else []:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield line, record
        elif line.endswith(b"\n"):
            yield line, None


def best_step(model_dir: str, checkpoints: Collection[int]) -> int | None:
    """The checkpoint that --keep_best keeps."""
    kept = [r["step"] for r in read(model_dir, VALIDATION) if r.get("kept")]
    return max((step for step in kept if step in checkpoints), default=None)


def seconds_spent(facts: Mapping[str, Any], records: list[dict[str, Any]]) -> dict[str, float]:
    """By stage, over every launch so far. A launch that was killed counts up to its last line."""
    sources = [facts, *records[-1:]]
    return dict(max((s.get("seconds", {}) for s in sources), key=lambda s: sum(s.values())))


class MetricsFile:
    def __init__(self, model_dir: str, first_step: int, name: str = TRAINING) -> None:
        """Drops the lines of steps that no checkpoint kept, since they will run again."""
        self._path = os.path.join(model_dir, name)
        lines = _lines(self._path)
        kept = [line for line, record in lines if not record or record["step"] <= first_step]
        if name == TRAINING or storage.is_file(self._path):
            storage.write(self._path, b"".join(line.rstrip() + b"\n" for line in kept))

    def append(self, record: Mapping[str, Any]) -> None:
        if hosts.is_first():
            storage.append(self._path, json.dumps(record).encode() + b"\n")
