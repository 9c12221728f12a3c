"""Times `meshrun train` with default flags on real data, beside Transformers and the original.

    python tools/benchmarks/training.py FOLDER [PART ...] [--launches 3]

    rows      the default lengths, and the share of a step's FLOPs that is on real tokens
    train     examples a second and memory, beside eager Transformers
    others    the same for LoRA beside PEFT, and for all weights beside the original
    compiled  the same beside Transformers under torch.compile
    launch    the time to the first step of the same command again, and to report a mistake
    relaunch  the time to the first step: cold, with another learning rate, and in Transformers
    caches    that second launch without each folder of the cache
    accuracy  one epoch of SST-2 in shaped rows and in round ones

FOLDER has the published files that docs/benchmarks.md lists. It needs tools/peers/install, for
`others` also tools/original/install, and a machine with nothing else to do. Each program runs in a
process of its own. They take turns of a few steps, while the others are stopped. A timed launch is
killed once it has finished its first step.
"""

import argparse
import functools
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import huggingface_hub
import numpy as np
import peer_environment
import real_data
import the_original
from figures import HEADER, Figure, peak, row, spread
from measure import Measured, Program, in_turns, measure, seconds_until

MODEL = "google-t5/t5-small"
MESHRUN = [sys.executable, "-m", "meshrun"]
TIMED_ON = ("SST-2", "MRPC", "newstest2013")
# A turn's first step is not timed: a virtual machine takes back the memory that a stopped program
# has freed, and getting it again adds up to a quarter. Only a run of up to ten steps prints each.
ROUNDS, TURN = 2, 5
STEPS = ROUNDS * TURN
TIMED = [step for step in range(STEPS) if step % TURN]
OUR_LINE, PEERS_LINE = "  loss ", "step done"
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # meshrun sets this by itself.
SMALL_BATCH = 12  # Smaller batches hold less padding, and their logits less memory.
MISTAKES = {
    "flag": "--step=3",
    "file name": "--eval_file=absent.tsv",
    "column": "--input_column=none",
}
# The cache's folders that a launch goes without. A run with the user's own Python has no use of
# jobs and programs, so the last two show what modules saves it.
REMOVED = (
    *(("tokens",), ("jobs",), ("programs",), ("modules",), ("compiled",)),
    *(("jobs", "programs"), ("jobs", "programs", "modules")),
)
PARTS = ("rows", "train", "others", "compiled", "launch", "relaunch", "caches", "accuracy")
Turns = tuple[Program, str]


class Bench:
    def __init__(self, published: Path, folder: Path, launches: int) -> None:
        self.folder, self._launches = folder, launches
        self._cache = folder / "cache"
        self._rates = (f"--learning_rate={number}e-5" for number in itertools.count(100))
        self.files = {name: real_data.write(name, published, folder) for name in real_data.READERS}
        self.environment = {
            **the_original.environment(),
            "PYTHONDONTWRITEBYTECODE": "",  # Or an editable install is compiled at every launch.
            "MESHRUN_CACHE_DIR": str(self._cache),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "BENCHMARK_VOCABULARY": huggingface_hub.hf_hub_download(MODEL, "spiece.model"),
            "BENCHMARK_PAIRS": str(self.files["MRPC"]),
        }
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
        self._plans: dict[str, dict] = {}

    def rows(self) -> None:
        """The default lengths, and the share of a step's FLOPs that is on real tokens."""
        for data in (*TIMED_ON, "SQuAD"):
            plan = self._plan(data)
            lengths = "/".join(map(str, plan["lengths"].values()))
            examples, share = plan["examples_per_step"], plan["useful_share"]
            print(f"| Rows of {data} | {lengths} | {examples:.1f} a step | {share:.1%} |")

    def train(self) -> None:
        ratios: dict[str, list[float]] = {"the same batch and optimizer": [], "its best": []}
        for data in TIMED_ON:
            parts = math.ceil(self._batch(data) / SMALL_BATCH)
            rates = self._compare(
                data,
                data,
                {"meshrun": []},
                {
                    "Transformers": [],
                    "Transformers, fused AdamW": ["--optimizer=adamw"],
                    f"Transformers, in {parts} microbatches": [f"--microbatches={parts}"],
                },
            )
            ours = rates.pop("meshrun")
            ratios["the same batch and optimizer"].append(ours / rates["Transformers"])
            ratios["its best"].append(ours / max(rates.values()))
        for name, each in ratios.items():
            mean = statistics.geometric_mean(each)
            print(f"| Geometric mean | Transformers, with {name} | | {mean:.2f}x |", flush=True)

    def others(self) -> None:
        """LoRA beside PEFT, and all weights beside the original."""
        lora = ["--lora", "--optimizer=adamw"]
        peers = {"PEFT": lora, "PEFT, in 2 microbatches": [*lora, "--microbatches=2"]}
        self._compare("MRPC, LoRA", "MRPC", {"meshrun": ["--lora_rank=8"]}, peers)
        plan = self._plan("MRPC")
        bindings = [
            *(f"run.batch_size = {plan['batch_size']}", f"run.sequence_length = {plan['lengths']}"),
            f"run.train_steps = {STEPS}",
        ]
        command = the_original.benchmark_command(self.folder / "theirs", [], bindings)
        original = {"the original": (Program(command, self.environment), "tf_loss")}
        self._compare("MRPC", "MRPC", {"meshrun": []}, {}, original)

    def compiled(self) -> None:
        """Transformers under torch.compile, which takes minutes to compile."""
        self._compare("MRPC", "MRPC", {"meshrun": []}, {"Transformers, compiled": ["--compile"]})

    def launch(self) -> None:
        """Times the same command again, into a new directory, and how soon mistakes are told."""
        self._beside_transformers("Second launch to first step", is_new_rate=False)
        for what, mistake in MISTAKES.items():
            command = self._ours("MRPC", "--steps=1", mistake)[0]
            runs = [measure(command, self.environment, exit_code=2) for _ in range(self._launches)]
            row(f"Reporting a wrong {what}", {"meshrun": spread([r.lines[-1][0] for r in runs])})

    def relaunch(self) -> None:
        """Times a launch into a new directory that changes only the learning rate."""
        self._beside_transformers("Launch with another rate to first step", is_new_rate=True)

    def caches(self) -> None:
        """Times that launch with the whole cache, and without some of its folders."""
        cases = {"meshrun": ()} | {f"meshrun, without {', '.join(each)}": each for each in REMOVED}
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _, name in itertools.product(range(self._launches), cases):
            self._restore_cache(without=cases[name])
            times[name].append(self._first_step(next(self._rates)))
        figures = {name: spread(each) for name, each in times.items()}
        row("Launch with another rate to first step", figures)

    def accuracy(self) -> None:
        """One epoch of SST-2 in shaped rows and in round ones, half a minute of each in turn."""
        round_lengths = ["--input_sequence_length=96", "--target_sequence_length=32"]
        runs = {
            "meshrun": self._ours("SST-2", "--epochs=1"),
            "meshrun, with lengths 96/32": self._ours("SST-2", "--epochs=1", *round_lengths),
        }
        programs = {name: (Program(c, self.environment), OUR_LINE) for name, (c, _) in runs.items()}
        ends = {name: run.lines[-1][0] for name, run in in_turns(programs, 1, 7).items()}
        row("An epoch of SST-2", {name: (end, f"{end:.0f} s") for name, end in ends.items()})
        models = {name: f"--model_dir={folder}" for name, (_, folder) in runs.items()}
        for name, model in models.items():
            file = self.folder / "scores.json"
            self._run(
                "eval", model, f"--eval_file={self.files['SST-2 dev']}", f"--output_file={file}"
            )
            scores = json.loads(file.read_text())
            print(f"| Dev accuracy | {name} | {scores['exact_match']:.1f}% | |")

    def _beside_transformers(self, work: str, is_new_rate: bool) -> None:
        """Prints the seconds to the first step of meshrun's second launch and of Transformers."""
        peer, (cold_rate, _) = self._peer("MRPC", 1, 1), self._cold_launch
        times: dict[str, list[float]] = {"meshrun": [], "Transformers": []}
        for _ in range(self._launches):
            self._restore_cache()
            ours = self._first_step(next(self._rates) if is_new_rate else cold_rate)
            theirs = seconds_until(peer, PEERS_LINE, self.environment | HUGE_PAGES)
            times["meshrun"].append(ours)
            times["Transformers"].append(theirs)
        row(work, {name: spread(each) for name, each in times.items()})

    @functools.cached_property
    def _cold_launch(self) -> tuple[str, Path]:
        """Times a launch with an empty cache. Returns its rate's flag, and a copy of its cache."""
        shutil.rmtree(self._cache, ignore_errors=True)
        rate = next(self._rates)
        seconds = self._first_step(rate)
        row("Cold launch to first step", {"meshrun": (seconds, f"{seconds:.1f} s")})
        return rate, shutil.copytree(self._cache, self.folder / "cache after the cold launch")

    def _restore_cache(self, without: tuple[str, ...] = ()) -> None:
        """Puts back what the cold launch left, since a launch does not refill all that it lacks."""
        _, copy = self._cold_launch
        shutil.rmtree(self._cache)
        shutil.copytree(copy, self._cache)
        for name in without:
            shutil.rmtree(self._cache / name, ignore_errors=True)

    def _first_step(self, rate: str) -> float:
        """Returns the seconds from the start of a command to its first finished step."""
        command, model_dir = self._ours("MRPC", "--steps=1", rate)
        seconds = seconds_until(command, OUR_LINE, self.environment)
        shutil.rmtree(model_dir)
        return seconds

    def _compare(
        self,
        work: str,
        data: str,
        ours: dict[str, list[str]],
        peers: dict[str, list[str]],
        more: dict[str, Turns] | None = None,
    ) -> dict[str, float]:
        """Prints each program's examples a second and its memory, and returns the former."""
        programs: dict[str, Turns] = {}
        folders = {}
        for name, flags in ours.items():
            command, folders[name] = self._ours(data, f"--steps={STEPS}", "--log_every=1", *flags)
            programs[name] = Program(command, self.environment), OUR_LINE
        for name, flags in peers.items():
            command = self._peer(data, ROUNDS, TURN, *flags)
            programs[name] = Program(command, self.environment | HUGE_PAGES), PEERS_LINE
        programs |= more or {}
        runs = in_turns(programs, 0, ROUNDS, TURN)

        def rate(name: str, run: Measured) -> Figure:
            examples = self._batch(data) * len(TIMED)
            if name in folders:
                records = (folders[name] / "metrics.jsonl").read_text().splitlines()
                examples = sum(json.loads(records[step])["examples"] for step in TIMED)
            ends = run.times_of(programs[name][1])
            if len(ends) != STEPS:
                raise SystemExit(f"{name} printed {len(ends)} of its {STEPS} steps.")
            seconds = np.diff(ends, prepend=0)[TIMED]
            steps = f"steps of {seconds.min():.2f} to {seconds.max():.2f} s"
            return examples / seconds.sum(), f"{examples / seconds.sum():.2f} a second; {steps}"

        rates = {name: rate(name, run) for name, run in runs.items()}
        row(work, rates, more_is_better=True)
        row("Its peak memory", {name: peak(run) for name, run in runs.items()})
        return {name: value for name, (value, _) in rates.items()}

    def _ours(self, data: str, *flags: str) -> tuple[list[object], Path]:
        """Returns the command, and its new model directory."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        places = [f"--train_file={self.files[data]}", f"--model_dir={folder}", "--device=cpu"]
        return [*MESHRUN, "train", f"--pretrained={MODEL}", *places, *flags], folder

    def _peer(self, data: str, rounds: int, turn: int, *flags: str) -> list[object]:
        sizes = self._batch(data), rounds, turn
        return peer_environment.command("train.py", MODEL, self.files[data], *sizes, *flags)

    def _batch(self, data: str) -> int:
        """Returns the examples in meshrun's default step, which the peers are given too."""
        return round(self._plan(data)["examples_per_step"])

    def _plan(self, data: str) -> dict:
        if data not in self._plans:
            flags = [f"--pretrained={MODEL}", f"--train_file={self.files[data]}", "--target=cpu"]
            self._plans[data] = json.loads(self._run("plan", *flags, "--json"))
        return self._plans[data]

    def _run(self, *arguments: str) -> str:
        command = [*MESHRUN, *arguments]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return done.stdout


if __name__ == "__main__":
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS, help="default: all")
    parser.add_argument("--launches", type=int, default=3, help="how often each launch is timed")
    asked = parser.parse_args()
    if not asked.folder.is_dir():
        parser.error(f"{asked.folder} is no folder")
    if unknown := set(asked.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; see --help")
    if asked.launches < 1:
        parser.error("--launches must be at least 1")
    print(f"{os.cpu_count()} cores\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(asked.folder, Path(scratch), asked.launches)
        for part in asked.parts:
            getattr(bench, part)()
