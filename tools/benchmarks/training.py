"""Times `meshrun train` with default flags on real data, beside Transformers and the original.

    python tools/benchmarks/training.py FOLDER [rows] [train] [others] [compiled] [launch] [accuracy]

FOLDER has the published files that docs/benchmarks.md lists. It needs tools/peers/install, for
`others` also tools/original/install, and a machine with nothing else to do. Each program runs in a
process of its own. They take turns of a few steps, while the others are stopped.
"""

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
from measure import Measured, Program, in_turns, measure

MODEL = "google-t5/t5-small"
MESHRUN = [sys.executable, "-m", "meshrun"]
TIMED_ON = ("SST-2", "MRPC", "newstest2013")
# A turn's first step is not timed: a virtual machine takes back the memory that a stopped program
# has freed, and getting it again adds up to a quarter. Only a run of up to ten steps prints each.
ROUNDS, TURN, LAUNCHES = 2, 5, 3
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
Turns = tuple[Program, str]


class Bench:
    def __init__(self, published: Path, folder: Path) -> None:
        self.folder = folder
        self.files = {name: real_data.write(name, published, folder) for name in real_data.READERS}
        self.environment = {
            **the_original.environment(),
            "MESHRUN_CACHE_DIR": str(folder / "cache"),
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
        """The same command again, into a new directory, in turns with Transformers' script."""

        def first_step(command: list[object], line: str) -> float:
            return measure(command, self.environment | HUGE_PAGES).times_of(line)[0]

        peer = self._peer("MRPC", 1, 1)
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        cold = first_step(self._ours("MRPC", "--steps=1")[0], OUR_LINE)
        row("Cold launch to first step", {"meshrun": (cold, f"{cold:.1f} s")})
        times: dict[str, list[float]] = {"meshrun": [], "Transformers": []}
        for _ in range(LAUNCHES):
            times["meshrun"].append(first_step(self._ours("MRPC", "--steps=1")[0], OUR_LINE))
            times["Transformers"].append(first_step(peer, PEERS_LINE))
        row("Second launch to first step", {name: spread(each) for name, each in times.items()})
        for what, mistake in MISTAKES.items():
            command = self._ours("MRPC", "--steps=1", mistake)[0]
            runs = [measure(command, self.environment, exit_code=2) for _ in range(LAUNCHES)]
            row(f"Reporting a wrong {what}", {"meshrun": spread([r.lines[-1][0] for r in runs])})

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
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    print(f"{os.cpu_count()} cores\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(sys.argv[1]), Path(scratch))
        parts = (
            bench.rows,
            bench.train,
            bench.others,
            bench.compiled,
            bench.launch,
            bench.accuracy,
        )
        by_name = {part.__name__: part for part in parts}
        for name in sys.argv[2:] or by_name:
            by_name[name]()
