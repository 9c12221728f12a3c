"""Writes the real text that the jobs train on."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import real_data

from prove_gpu.folder import ProofError


def write_documents(destination: Path, source: Path | None) -> None:
    """Writes a document on each line. Without a source, they are Python's reference manual."""
    whole = _read(source) if source else "\n\n".join(topics.values())
    documents = (" ".join(part.split()) for part in whole.split("\n\n"))
    destination.write_text("".join(f"{text}\n" for text in documents if text), encoding="utf-8")


def write_pairs(destination: Path, data_set: str, data: Path) -> None:
    try:
        pairs = [{"input": a.strip(), "target": b} for a, b in real_data.READERS[data_set](data)]
    except (OSError, IndexError, ValueError) as error:
        raise ProofError(f"{data} lacks GLUE's {data_set} ({error}). Check --data.") from error
    destination.write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ProofError(f"{path} cannot be read as UTF-8 text ({error}). Check --text.") from error
