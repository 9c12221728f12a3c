"""The process that holds one tracker's client. It answers each line of JSON with one."""

import contextlib
import importlib
import json
import os
import signal
import sys
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple, Protocol

import filelock

from meshrun.errors import summarize

# The clients would otherwise send their makers reports of their own use.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_SECTIONS = {"log": "train", "validation": "validation"}
_SECONDS_ALONE = 60  # To finish in, once training's process has gone.
SAMPLE_COLUMNS = ["input", "target", "prediction"]


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]  # With "train/step" or "validation/step", which mark how far it got.
    samples: list[list[str]]


class Tracker(Protocol):
    """Each module of this name has one. It is made from what `trackers._describe` returns."""

    place: str  # Where the user finds the run.
    latest: Mapping[str, Any]  # The last value that it had of each metric.

    def send(self, rows: list[Row]) -> str | None:
        """Returns a note for the user, if there is one."""

    def close(self, outcome: str) -> None: ...


def _missing(events: Iterable[Mapping[str, Any]], latest: Mapping[str, Any]) -> list[Row]:
    rows = []
    for event in events:
        section, step = _SECTIONS[event["kind"]], event["step"]
        if step > latest.get(f"{section}/step", -1):
            values = {f"{section}/{n}": v for n, v in (event["metrics"] | {"step": step}).items()}
            samples = [[one[name] for name in SAMPLE_COLUMNS] for one in event["samples"]]
            rows.append(Row(step, event["time"], values, samples))
    return rows


def serve(name: str, messages: Iterable[str], answers: IO[str]) -> None:
    def answer(**content: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(content), file=answers, flush=True)

    tracker: Tracker | None = None
    with contextlib.ExitStack() as scope:
        try:
            for message in (json.loads(line) for line in messages if line.endswith("\n")):
                if run := message.get("open"):
                    # A killed launch's process may still be sending.
                    scope.enter_context(filelock.FileLock(run["lock"], 2 * _SECONDS_ALONE))
                    tracker = importlib.import_module(f"{__package__}.to_{name}").Tracker(run)
                    assert tracker
                    answer(note=f"Reporting to {name}: {tracker.place}")
                elif tracker and "send" in message:
                    answer(note=tracker.send(_missing(message["send"], tracker.latest)))
                elif tracker:
                    tracker.close(message["close"])
                    answer()
                    return
            signal.alarm(_SECONDS_ALONE)
            if tracker:
                tracker.close("killed")
        except Exception as error:
            signal.alarm(_SECONDS_ALONE)  # A client may wait for its uploads as Python exits.
            answer(error=summarize(error)[:300])


if __name__ == "__main__":
    for variable, value in _NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    # The clients print, and may prompt for a login.
    from_training, to_training = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    serve(sys.argv[1], from_training, to_training)
