"""Times training by meshrun, the original and Transformers in turn, on t5-small in float32.

    python tools/benchmark.py

Needs tools/original/install and tools/peers/install, and a machine with nothing else to do.
Each program runs in a process of its own, and is timed by when it prints its lines.
"""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import numpy as np
import peer_environment
import the_original
import workload
from measure import Measured, measure

MODEL = "google-t5/t5-small"
MESHRUN = [sys.executable, "-m", "meshrun"]
STEPS, WARM_UP = 10, 3
SHAPES = ["--batch_size=16", "--input_sequence_length=128", "--target_sequence_length=32"]


def spread(times: Sequence[float], warm_up: int) -> tuple[float, str]:
    gaps = np.diff(times[warm_up - 1 :])
    return statistics.median(
        gaps
    ), f"{statistics.median(gaps):.2f} s ({gaps.min():.2f} to {gaps.max():.2f})"


def row(work: str, figures: dict[str, tuple[float, str]], more_is_better: bool = False) -> None:
    ours = figures["meshrun"][0]
    for name, (value, text) in figures.items():
        ratio = (
            "" if name == "meshrun" else f"{ours / value if more_is_better else value / ours:.2f}x"
        )
        print(f"| {work if name == 'meshrun' else ''} | {name} | {text} | {ratio} |", flush=True)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pairs = workload.write_pairs(folder / "pairs.tsv", 5000)
        self.environment = {
            **the_original.environment(the_original.ROOT / "tests"),
            "MESHRUN_CACHE_DIR": str(folder / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "BENCHMARK_VOCABULARY": huggingface_hub.hf_hub_download(MODEL, "spiece.model"),
            "BENCHMARK_PAIRS": str(self.pairs),
        }
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")

    def meshrun_train(self, name: str, steps: int) -> Measured:
        data = [f"--train_file={self.pairs}", f"--steps={steps}", "--log_every=1"]
        command = [
            "train",
            f"--pretrained={MODEL}",
            f"--model_dir={self.folder / name}",
            *data,
            *SHAPES,
        ]
        return measure([*MESHRUN, *command, "--device=cpu"], self.environment)

    def original(self, model_dir: Path, files: Sequence[str], bindings: Sequence[str]) -> Measured:
        common = [
            "MIXTURE_NAME = 'benchmark'",
            "run.mesh_shape = 'model:1,batch:1'",
            "run.mesh_devices = ['cpu:0']",
        ]
        arguments = [
            "--module_import=benchmark_task",
            f"--model_dir={model_dir}",
            *(f"--gin_file={name}" for name in ("dataset.gin", "models/t5.1.0.small.gin", *files)),
            *(f"--gin_param={binding}" for binding in (*common, *bindings)),
        ]
        return measure(the_original.command(arguments), self.environment)

    def peer(self, script: str, *arguments: object) -> Measured:
        return measure(peer_environment.command(script, MODEL, *arguments), self.environment)

    def train(self) -> None:
        shapes = ["run.batch_size = 16", "run.sequence_length = {'inputs': 128, 'targets': 32}"]
        runs = {
            "meshrun": (self.meshrun_train("cold", STEPS), "  loss "),
            "the original": (
                self.original(
                    self.folder / "original", [], [*shapes, f"run.train_steps = {STEPS}"]
                ),
                "tf_loss",
            ),
            **{
                f"Transformers, {mode}": (
                    self.peer("train.py", self.pairs, STEPS, "fixed", mode),
                    "real tokens:",
                )
                for mode in ("eager", "compiled")
            },
        }
        times = {name: run.times_of(text) for name, (run, text) in runs.items()}
        row("Train step", {name: spread(each, WARM_UP) for name, each in times.items()})
        peaks = {name: run.peak_bytes / 2**30 for name, (run, _) in runs.items()}
        row("Peak memory", {name: (peak, f"{peak:.2f} GiB") for name, peak in peaks.items()})
        starts = {name: (each[0], f"{each[0]:.1f} s") for name, each in times.items()}
        row("Launch to first step", starts)
        again = self.meshrun_train("warm", 1).times_of("  loss ")[0]
        row(
            "The same, second launch",
            {"meshrun": (again, f"{again:.1f} s"), "the original": starts["the original"]},
        )
        self._tokens_per_second(times["meshrun"])

    def _tokens_per_second(self, times: list[float]) -> None:
        records = [
            json.loads(line)
            for line in (self.folder / "cold" / "metrics.jsonl").read_text().splitlines()
        ]
        seconds = times[-1] - times[WARM_UP - 1]
        rates = {"meshrun": sum(record["tokens"] for record in records[WARM_UP:]) / seconds}
        padded = [
            line
            for line in self.peer("train.py", self.pairs, STEPS, "longest", "eager").lines
            if "real tokens:" in line[1]
        ]
        tokens = sum(int(line.split()[-1]) for _, line in padded[WARM_UP:])
        rates["Transformers, padding to the longest"] = tokens / (
            padded[-1][0] - padded[WARM_UP - 1][0]
        )
        row(
            "Real tokens a second",
            {name: (rate, f"{rate:.0f}") for name, rate in rates.items()},
            True,
        )
        waited = sum(record["input_wait_seconds"] for record in records[WARM_UP:]) / seconds
        print(f"| Share of time waiting for input | meshrun | {waited:.3%} | |", flush=True)


if __name__ == "__main__":
    print(
        f"{os.cpu_count()} cores\n\n| Work | Program | Figure "
        "| meshrun's advantage |\n|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        Bench(Path(scratch)).train()
