"""The parts that run `meshrun train` on a prepared job, and read what it logs."""

import dataclasses
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from meshrun.checkpoints import stores
from meshrun.job import job_files
from meshrun.telemetry import metrics, run_record
from prove_gpu.context import Context, Figures
from prove_gpu.folder import ProofError

Record = dict[str, Any]  # A line of metrics.jsonl.
Curves = dict[str, list[float]]
# How far two runs may differ on the same weights and batch. In bfloat16, the loss itself is rounded
# by up to 0.8%. Later steps drift apart by rounding alone, so only the first must agree.
_TOLERANCES = {"loss_per_token": 0.01, "gradient_norm": 0.05}


def pretrain(context: Context) -> Iterator[Figures]:
    """Pre-trains with fused attention, kills the run after a checkpoint, and resumes it."""
    run = _Run(context, "base", context.folder.text, "--attention=fused")

    def is_past_a_checkpoint() -> bool:
        saved = stores.steps_in(run.model_dir)
        return bool(saved) and len(run.records()) > saved[-1]

    launched = time.time()
    before = run.launch(kill_when=is_past_a_checkpoint)
    yield run.figures(before) | {
        "seconds_to_first_step": before[0]["time"] - launched,
        "killed_at_step": before[-1]["step"],
    }
    relaunched = time.time()
    after = run.launch()
    repeated = next(index for index, record in enumerate(after) if record["time"] > relaunched)
    yield run.figures(after, repeated) | {
        "resumed_from_step": repeated,
        "seconds_to_first_step_on_resuming": after[repeated]["time"] - relaunched,
    }
    if not 0 < repeated < len(before):
        raise ProofError(f"Killed at step {len(before)}, the run went on from step {repeated}.")
    yield from compare(_curves(before[repeated:]), _curves(after[repeated:]))


def pretrain_plainly(context: Context) -> Iterator[Figures]:
    """Takes the first steps of the same job with plain attention, and compares the losses."""
    run = _Run(context, "base", context.folder.text, "--attention=plain")
    records = run.launch(kill_when=lambda: len(run.records()) >= context.workload.plain_steps)
    yield run.figures(records)
    if fused := context.figures_of("train").get("curves"):
        yield from compare(fused, _curves(records))


def train_on_pairs(context: Context) -> Iterator[Figures]:
    """Trains on each real data set, at the lengths and the batch size that meshrun chose."""
    found = {}
    for name in context.prepared["data_sets"]:
        run = _Run(context, name, context.folder.pairs(name))
        found[name] = run.figures(run.launch())
        yield {"data_sets": found}
    if plain := [name for name in found if not found[name]["attention"].startswith("fused")]:
        raise ProofError(f"On {plain[0]}, attention was {found[plain[0]]['attention']}.")


def compare(first: Curves, second: Curves) -> Iterator[Figures]:
    """Yields the relative differences of two runs from one start, whose first steps must agree."""
    differences = {
        name: [abs(b / a - 1) for a, b in zip(first[name], second[name], strict=False)]
        for name in _TOLERANCES
    }
    yield {"differences": differences}
    for name, tolerance in _TOLERANCES.items():
        if not (difference := differences[name][0]) <= tolerance:
            raise ProofError(f"On the same weights and batch, {name} differs by {difference:.1%}.")


def _curves(records: Sequence[Record]) -> Curves:
    return {name: [record[name] for record in records] for name in _TOLERANCES}


@dataclasses.dataclass
class _Run:
    """One model directory, and the command that trains a job in it."""

    context: Context
    job: str
    train_file: Path
    attention: str | None = None

    @property
    def model_dir(self) -> str:
        return str(self.context.scratch / self.job)

    def records(self) -> list[Record]:
        return metrics.read(self.model_dir)

    def launch(self, kill_when: Callable[[], bool] | None = None) -> list[Record]:
        """Trains to the end, or until the kill, and returns every step that is logged."""
        command = [sys.executable, "-m", "meshrun", "train", "--checkpoint_format=orbax"]
        command += [f"--job={self.context.job(self.job)}", f"--model_dir={self.model_dir}"]
        command += [f"--train_file={self.train_file}", *filter(None, [self.attention])]
        with subprocess.Popen(command) as process:
            while kill_when and process.poll() is None:
                if kill_when():
                    process.kill()
                    process.wait()
                    return self.records()
                time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, "meshrun train")
        if kill_when:
            raise ProofError("The run reached its last step before it could be killed.")
        return self.records()

    def figures(self, records: Sequence[Record], launched_at: int = 0) -> Figures:
        """Returns the run's plan, speed and curves. Rates leave out each launch's traced step."""
        steady = [r for index, r in enumerate(records) if index not in (0, launched_at)]
        job = job_files.load(str(self.context.job(self.job)))
        facts = run_record.read(self.model_dir)
        return {
            "attention": facts["plan"].get("attention", "plain"),  # A CPU has no row for plain.
            "batch": facts["plan"]["batch"],
            "placement": facts["placement"]["verdict"],
            "flops_per_step": next(
                p.flops for p in job.programs if p.request == job.train_request()
            ),
            "steps": records[-1]["step"],
            "step_seconds": [record["step_seconds"] for record in steady],
            **{
                name: statistics.median(record[name] for record in steady)
                for name in ("examples_per_second", "tokens_per_second", "input_wait_share")
            },
            "memory_bytes": max(records[-1]["memory_bytes"].values()),
            "curves": _curves(records),
        }
