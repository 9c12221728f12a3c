"""Reads a model directory's metrics.jsonl and validation.jsonl, with their parts in a bucket."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from meshrun.io import storage

TRAINING, VALIDATION = "metrics.jsonl", "validation.jsonl"
PARTS = ".parts"
Line = tuple[bytes, dict[str, Any] | None]


def lines(path: str) -> Iterator[Line]:
    """Yields each line, with its record if it is one."""
    # The parts first, so that a run which joins them meanwhile hides no line.
    parts = storage.at_once(_content, _parts(path))
    last_step = -1
    for number, content in enumerate([_content(path), *parts]):
        for line, record in _parsed(content):
            # A kill may have left parts that had been joined already.
            if not (number and record and record["step"] <= last_step):
                last_step = record["step"] if record else last_step
                yield line, record


def _parts(path: str) -> list[str]:
    folder = path + PARTS
    return [os.path.join(folder, name) for name in storage.names_in(folder)]


def _content(path: str) -> bytes:
    with contextlib.suppress(storage.MissingFileError):
        return storage.read_bytes(path) if storage.is_file(path) else b""
    return b""


def _parsed(content: bytes) -> Iterator[Line]:
    """Each line and its record, but for a last one that a kill or a live run left unfinished."""
    for line in content.splitlines(keepends=True):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield line, record
        elif line.endswith(b"\n"):
            yield line, None
