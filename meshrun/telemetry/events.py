"""What callbacks and trackers are told of a training run."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any, Literal


@dataclasses.dataclass
class Event:
    """A line of metrics, a validation or a finished save."""

    kind: Literal["log", "validation", "save"]
    step: int
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # A save has none.
    # Of a validation: a few dicts of an "input", its "target" and its "prediction".
    samples: list[dict[str, str]] = dataclasses.field(default_factory=list)
    is_best: bool = False
    checkpoint: str | None = None  # Of a save, which is whole. `meshrun.load` opens it.
    time: float = dataclasses.field(default_factory=time.time)
    is_stopping: bool = False

    @classmethod
    def of_log(cls, record: Mapping[str, Any]) -> "Event":
        """Returns the event of a line of metrics.jsonl."""
        figures = {n: v for n, v in record.items() if isinstance(v, int | float)}
        step, when = int(figures.pop("step")), figures.pop("time", time.time())
        return cls("log", step, figures, time=when)

    @classmethod
    def of_validation(cls, record: Mapping[str, Any]) -> "Event":
        """Returns the event of a line of validation.jsonl."""
        samples = list(map(dict, record.get("samples", ())))
        found = dict(record.get("metrics", {})), samples, bool(record.get("best"))
        return cls("validation", record["step"], *found, time=record.get("time", time.time()))

    def stop(self) -> None:
        """Has the run save this step, and end. The same call resumes it."""
        self.is_stopping = True
