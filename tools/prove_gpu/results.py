"""results.json: the machine and each part's outcome, in a form that is safe to send to others."""

import dataclasses
import datetime
import re
import socket
import subprocess
from pathlib import Path
from typing import Any

from prove_gpu.folder import ROOT, ProofError, read_json, write_json

FORMAT = 1
DONE, FAILED, OUT_OF_TIME = "done", "failed", "out of time"
INTERRUPTED = "interrupted"  # By the run's end, so the next run takes it up again.
_LONGEST_TEXT = 2000
_URL_OR_PATH = re.compile(r"\w+://[^\s'\"]+|(?<![\w.])[~.]*(?:/[^\s/'\":,()]+)+/?")


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str
    seconds: float
    figures: dict[str, Any]
    error: str | None = None


class Results:
    def __init__(self, path: Path, machine: dict[str, Any], prepared: dict[str, Any]) -> None:
        """Goes on from the file, if there is one."""
        self._path = path
        self._origin = {"commit": commit(), "prepared": prepared, "machine": machine}
        self.parts: dict[str, Any] = read(path) if path.exists() else {}
        for device in {part["machine"]["device"] for part in self.parts.values()}:
            if device != machine["device"]:
                raise ProofError(
                    f"{path} has figures from {device}, and this is {machine['device']}. "
                    "Move that file away, to start afresh."
                )

    def is_pending(self, name: str) -> bool:
        return name not in self.parts or self.parts[name]["status"] == INTERRUPTED

    def save(self, name: str, outcome: Outcome) -> None:
        """Each part has its own origin, since the code may change between two runs."""
        today = datetime.datetime.now(datetime.UTC).date().isoformat()
        record = dataclasses.asdict(outcome) | {"date": today} | self._origin
        self.parts[name] = anonymized(record, self._path.parent)
        write_json(self._path, {"format": FORMAT, "parts": self.parts})


def read(path: Path) -> dict[str, Any]:
    """Returns each part's record, by its name."""
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ProofError(f"{path} is not a results file of format {FORMAT}. Name one that is.")
    return content["parts"]


def anonymized(value: Any, folder: Path) -> Any:
    """Returns the value without the paths, addresses and host name that errors may hold."""
    if isinstance(value, dict):
        return {
            name: _anonymized_text(item, folder)
            if name == "error" and item
            else anonymized(item, folder)
            for name, item in value.items()
        }
    return value


def _anonymized_text(text: str, folder: Path) -> str:
    for known in (folder, ROOT, Path.home()):  # The pattern would stop at a space in these.
        text = text.replace(f"{known}/", "/") if known != known.parent else text
    text = _URL_OR_PATH.sub("<path>", text.replace(str(folder), "<path>"))
    host = socket.gethostname()
    for name in (host, host.partition(".")[0]):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<host>", text) if name else text
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} ... {text[-half:]}"


def commit() -> str | None:
    """Returns the checkout's commit, marked if it has changes, or None for a plain copy."""
    command = ["git", "-C", ROOT, "describe", "--always", "--dirty", "--exclude=*"]
    if not (ROOT / ".git").exists():
        return None
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
