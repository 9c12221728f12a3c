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
    # The parts are read first, so that no line is missed if a run joins them meanwhile.
    paths = [os.path.join(path + PARTS, name) for name in storage.names_in(path + PARTS)]
    parts = storage.in_parallel(_content, paths)
    last_step = -1
    for number, content in enumerate([_content(path), *parts]):
        for line, record in _parse_lines(content):
            # A kill may have left parts that had been joined already.
            if not (number and record and record["step"] <= last_step):
                last_step = record["step"] if record else last_step
                yield line, record


def _content(path: str) -> bytes:
    with contextlib.suppress(storage.MissingFileError):
        return storage.read_bytes(path) if storage.is_file(path) else b""
    return b""


def _parse_lines(content: bytes) -> Iterator[Line]:
    """Yields each line and its record. Skips a last line that its writer has not finished."""
    for line in content.splitlines(keepends=True):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield line, record
        elif line.endswith(b"\n"):
            yield line, None
