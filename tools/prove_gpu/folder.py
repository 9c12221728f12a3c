"""The folder that is prepared, carried to the GPU's host, and gets the results."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent.parent
COMMON = TOOLS / "common"
ROOT = TOOLS.parent


class ProofError(Exception):
    """A failure whose message says all that there is to know."""


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def manifest(self) -> Path:
        """What was prepared. It is written last, so a folder that has it is whole."""
        return self.path / "prepared.json"

    @property
    def text(self) -> Path:
        return self.path / "text.txt"

    @property
    def small_model(self) -> Path:
        """A Hugging Face folder with a config and a tokenizer, and no weights."""
        return self.path / "small_model"

    @property
    def wheels(self) -> Path:
        return self.path / "wheels"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def jobs(self) -> Path:
        """An archive, since their tables of relative positions are large and compress well."""
        return self.path / "jobs.zip"

    def pairs(self, data_set: str) -> Path:
        return self.path / f"{data_set}.jsonl"

    def log(self, part: str) -> Path:
        return self.path / f"{part}.log"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ProofError(f"{path} cannot be read as JSON: {error}") from error


def write_json(path: Path, value: Any) -> None:
    """Replaces the file in one step, so that a kill leaves the old content or the new."""
    unfinished = path.with_name(f"{path.name}.new")
    unfinished.write_text(json.dumps(value, indent=1) + "\n")
    os.replace(unfinished, path)
