"""Reports a run to Weights & Biases, as its own variables such as WANDB_PROJECT direct."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb

from meshrun.telemetry.tracking.reporter import SAMPLE_COLUMNS, Row

# The client would describe its own process, read git, and on some clouds ask the metadata server.
_ONLY_THE_RUN: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class Tracker:
    def __init__(self, run: Mapping[str, Any]) -> None:
        self._run = wandb.init(
            id=run["id"],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "meshrun",
            name=os.environ.get("WANDB_NAME") or run["name"],
            dir=os.environ.get("WANDB_DIR") or run["folder"],
            settings=wandb.Settings(**_ONLY_THE_RUN),
        )
        self._run.config.update(run["settings"], allow_val_change=True)
        # W&B's own step may only grow, and a validation can come after a later line of metrics.
        marks = [f"{section}/step" for section in ("train", "validation")]
        for mark in marks:
            self._run.define_metric(mark.replace("step", "*"), step_metric=mark, step_sync=False)
        if self._run.offline:  # It cannot be resumed, so this one is whole and replaces the last.
            own = Path(self._run.dir).parent
            for earlier in set(own.parent.glob(f"offline-run-*-{run['id']}")) - {own}:
                shutil.rmtree(earlier)
            self.place, self.latest = f"offline, for `wandb sync {own}`", {}
        else:
            self.place = str(self._run.url)
            self.latest = {mark: self._run.summary.get(mark, -1) for mark in marks}

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            table = row.samples and wandb.Table(list(SAMPLE_COLUMNS), row.samples)
            self._run.log(row.values | ({"validation/samples": table} if row.samples else {}))

    def close(self, outcome: str) -> None:
        self._run.finish(exit_code=int(outcome != "finished"))
