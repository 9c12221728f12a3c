"""Reads a run, finished or live, from its model directory. Any part may be missing."""

import collections
import contextlib
import dataclasses
import math
import time
from typing import Any

from meshrun.checkpoints import OPERATIVE_CONFIG, ModelDirectory
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.settings import saved_config
from meshrun.settings.gin_names import short_name
from meshrun.telemetry import metrics, run_record
from meshrun.telemetry.placement import placement

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RunView:
    name: str
    facts: Record  # run.json
    training: list[Record]
    validation: list[Record]
    seconds: dict[str, float]
    placement: Record | None
    settings: list[Record]
    checkpoints: list[int]
    last_step: int | None

    @property
    def status(self) -> str:
        ended, last = self.facts.get("ended_at"), self.last_step
        if ended is not None and last is not None and ended < last:
            return f"stopped early at step {ended:,} of {last:,}"
        if last is not None and self.checkpoints and self.checkpoints[-1] >= last:
            return f"finished at step {self.checkpoints[-1]:,}"
        if not self.training:
            return "no step logged"
        latest = self.training[-1]
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(latest.get("time", 0)))
        total = f" of {last:,}" if last else ""
        return f"running or interrupted: at step {latest['step']:,}{total} on {when}"

    @property
    def best(self) -> Record | None:
        return next((record for record in reversed(self.validation) if record.get("best")), None)

    def curve(self, key: str) -> list[tuple[int, float]]:
        return [(record["step"], record[key]) for record in self.training if key in record]

    def validation_curve(self, key: str) -> list[tuple[int, float]]:
        return [(r["step"], r["metrics"][key]) for r in self.validation if key in r["metrics"]]

    def latest(self, key: str) -> Any:
        return self.training[-1].get(key) if self.training else None

    def weight_groups(self) -> list[tuple[list[str], Record]]:
        """Groups the variables by shape, since layers repeat. The largest group comes first."""
        groups = collections.defaultdict(list)
        for name, weight in self.facts.get("weights", {}).items():
            groups[repr(sorted(weight["dims"]))].append(name)
        found = [(names, self.facts["weights"][names[0]]) for names in groups.values()]
        return sorted(found, key=lambda g: -len(g[0]) * math.prod(n for _, n in g[1]["dims"]))


def load(path: str) -> RunView:
    if not storage.exists(path):
        raise UsageError(f"{path} does not exist. Name the folder that was given as --model_dir.")
    directory = ModelDirectory(path)
    facts, training = run_record.read(path), metrics.read(path)
    if not (facts or training or storage.is_file(directory.file(OPERATIVE_CONFIG))):
        raise UsageError(
            f"{path} holds no run: it has no {metrics.TRAINING} and no {OPERATIVE_CONFIG}. "
            "Name the folder that was given as --model_dir."
        )
    for file in map(directory.file, (metrics.TRAINING, metrics.VALIDATION)):
        if numbers := metrics.unreadable_lines(file):
            console.warn(
                f"Leaving out lines of {file} that are no record: {console.listed(numbers)}."
            )
    return RunView(
        name=path.encode(errors="replace").decode().rstrip("/"),
        facts=facts,
        training=training,
        validation=[r for r in metrics.read(path, metrics.VALIDATION) if "metrics" in r],
        seconds=metrics.seconds_spent(facts, training),
        placement=facts.get("placement") or _last_placement(directory),
        settings=facts.get("settings") or _saved_settings(directory),
        checkpoints=directory.steps(),
        last_step=facts.get("last_step") or directory.run_record().get("last_step"),
    )


def _last_placement(directory: ModelDirectory) -> Record | None:
    with contextlib.suppress(UsageError):
        return storage.read_json(directory.file(placement.FILE))
    return None


def _saved_settings(directory: ModelDirectory) -> list[Record]:
    """Reads the settings from the gin file, for a directory that has no run.json."""
    path = directory.file(OPERATIVE_CONFIG)
    text = storage.read_bytes(path).decode(errors="replace") if storage.is_file(path) else ""
    starts = enumerate((line.partition("=") for line in text.split("\n")), 1)
    lines = {short_name(name.strip()): number for number, (name, equals, _) in starts if equals}
    origins = {name: f"{OPERATIVE_CONFIG}:{number}" for name, number in lines.items()}
    return [
        {"name": n, "value": value, "origin": origins.get(n, OPERATIVE_CONFIG), "source": "saved"}
        for n, value in saved_config.values_in(text).items()
    ]
