"""Writes the real text that the jobs train on."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from prove_gpu.folder import ProofError

# GLUE's file, and T5's input and class names for its rows.
DATA_SETS = {
    "SST-2": ("sst2.train_8000.tsv", "sst2 sentence: {0}", 1, ("negative", "positive")),
    "MRPC": (
        "mrpc.train.tsv",
        "mrpc sentence1: {3} sentence2: {4}",
        0,
        ("not_equivalent", "equivalent"),
    ),
}


def write_documents(destination: Path, source: Path | None) -> None:
    """Writes a document on each line. Without a source, they are Python's reference manual."""
    whole = _read(source, "--text") if source else "\n\n".join(topics.values())
    documents = (" ".join(part.split()) for part in whole.split("\n\n"))
    destination.write_text("".join(f"{text}\n" for text in documents if text), encoding="utf-8")


def write_pairs(destination: Path, data_set: str, data: Path) -> None:
    name, template, label, classes = DATA_SETS[data_set]
    rows = [line.split("\t") for line in _read(data / name, "--data").split("\n")[1:] if line]
    try:
        pairs = [
            {"input": template.format(*row).strip(), "target": classes[int(row[label])]}
            for row in rows
        ]
    except (IndexError, ValueError) as error:
        raise ProofError(f"{data / name} is not GLUE's {data_set}. Check --data.") from error
    destination.write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))


def _read(path: Path, flag: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ProofError(f"{path} cannot be read as UTF-8 text ({error}). Check {flag}.") from error
