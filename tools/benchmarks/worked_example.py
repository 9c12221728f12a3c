"""Fine-tunes flan-t5-small on AFINN with one command, and with Transformers' Trainer beside it.

python tools/benchmarks/worked_example.py [--steps N]

AFINN-en-165 is Finn Årup Nielsen's list of English words and phrases, each rated for sentiment from
-5 to 5. It comes from his `afinn` package, under the Open Database License. He asks to cite "A new
ANEW: evaluation of a word list for sentiment analysis in microblogs" (2011).
"""

import argparse
import collections
import hashlib
import json
import os
import shlex
import sys
import tarfile
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import peer_environment
from measure import Measured, measure
from tabulate import tabulate

from meshrun.data.batches.hold_out import Split
from meshrun.data.readers.input_files import pairs_of
from meshrun.models import locate
from meshrun.settings.sections import Settings
from meshrun.telemetry import metrics, run_record

MESHRUN = [sys.executable, "-m", "meshrun"]
MODEL = "google/flan-t5-small"
FILE = "AFINN-en-165.txt"
SHA256 = "3a06ace6047b203fc1adff0dd3d498ff68528d9206b84242fbce4fc2083a389b"
TEMPLATE = "Sentiment from -5 to 5: {1}"
HOLD_OUT, EPOCHS, LEARNING_RATE, WARMUP_STEPS = 0.2, 2, 5e-4, 10
TARGET_LENGTH = 32
TRAIN = [
    *("train", f"--pretrained={MODEL}", f"--train_file={FILE}", "--model_dir=afinn"),
    *(f"--input_template={TEMPLATE}", f"--hold_out={HOLD_OUT}", "--eval_every=1000"),
    *("--optimizer=adamw", f"--learning_rate={LEARNING_RATE}", f"--warmup_steps={WARMUP_STEPS}"),
    *("--schedule=linear", "--max_grad_norm=1", f"--epochs={EPOCHS}", "--batch_size=4"),
    *("--input_sequence_length=128", f"--target_sequence_length={TARGET_LENGTH}"),
]


def fetch() -> None:
    """Nothing is installed. The file is taken from the package's source archive as it is."""
    measure([sys.executable, "-m", "pip", "download", "--no-deps", "afinn==0.1"])
    with tarfile.open("afinn-0.1.tar.gz") as archive:
        content = archive.extractfile(f"afinn-0.1/afinn/data/{FILE}").read()
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise SystemExit(f"{FILE} is not the published file. Check which index pip uses.")
    Path(FILE).write_bytes(content)


def write_split() -> dict[str, list[tuple[str, str]]]:
    """The examples that meshrun trains and validates on, by its own reader and its own split."""
    settings = Settings.of(input_template=TEMPLATE, hold_out=HOLD_OUT)
    split, sides = Split.of(settings), {"train": [], "held_out": []}
    for text, target in pairs_of(FILE, settings):
        sides["train" if split.hold_out_hash(text) is None else "held_out"].append((text, target))
    for name, pairs in sides.items():
        rows = (json.dumps({"input": text, "target": target}) for text, target in pairs)
        Path(f"{name}.jsonl").write_text("\n".join(rows) + "\n")
    return sides


def timed(command: list[str], cache: str | None = None) -> tuple[Measured, float]:
    environment = {**os.environ, "MESHRUN_CACHE_DIR": os.path.abspath(cache)} if cache else None
    began = time.perf_counter()
    return measure(command, environment), time.perf_counter() - began


def meshrun_before() -> float:
    files = ["--eval_file=held_out.jsonl", "--output_file=before.json"]
    command = [*MESHRUN, "eval", f"--pretrained={MODEL}", f"--max_decode_length={TARGET_LENGTH}"]
    timed([*command, *files], cache="eval-cache")
    return json.loads(Path("before.json").read_text())["exact_match"]


def trainer(arguments: dict[str, object]) -> tuple[dict[str, float], float]:
    words = (MODEL, ".", TARGET_LENGTH, json.dumps(arguments))
    run, seconds = timed(peer_environment.command("trainer.py", *words))
    (line,) = (line for _, line in run.lines if line.startswith("result:"))
    return json.loads(line.removeprefix("result:")), seconds


def main(most_steps: int | None) -> None:
    peer_environment.command("trainer.py")  # Its absence shows before anything slow.
    fetch()
    locate.open_weights(MODEL)  # So that neither time includes the download.
    sides = write_split()
    trained, held_out = len(sides["train"]), len(sides["held_out"])
    command = [*TRAIN, *([f"--steps={most_steps}"] if most_steps else [])]
    print(shlex.join(["meshrun", *command]), flush=True)

    _, own_seconds = timed([*MESHRUN, *command], cache="train-cache")  # Empty, so it compiles.
    facts, last = run_record.read("afinn")["data"], metrics.read("afinn")[-1]
    if (facts["examples"], facts["held_out"]) != (trained, held_out):
        raise SystemExit("meshrun's examples are not those that were written for Trainer.")
    own_after = metrics.read("afinn", metrics.VALIDATION)[-1]["metrics"]["exact_match"]
    # meshrun's --batch_size counts packed rows, so Trainer gets their mean number of examples.
    each_step = last["examples"] if most_steps else trained * EPOCHS / last["step"]
    peer, peer_seconds = trainer(
        {
            "per_device_train_batch_size": round(each_step),
            "num_train_epochs": EPOCHS,
            "max_steps": most_steps or -1,
            "learning_rate": LEARNING_RATE,
            "warmup_steps": WARMUP_STEPS,
            "lr_scheduler_type": "linear",
            "max_grad_norm": 1.0,
            "weight_decay": 0.0,
        }
    )
    rows = [
        ["meshrun", meshrun_before(), own_after, last["step"], each_step, own_seconds],
        [
            *("Trainer", trainer({})[0]["accuracy"], peer["accuracy"]),
            *(peer["steps"], round(each_step), peer_seconds),
        ],
    ]
    headers = ["", "Before, %", "After, %", "Steps", "Examples a step", "Whole command, s"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))
    if not most_steps and abs(peer["steps"] / last["step"] - 1) > 0.05:
        raise SystemExit("The two took different numbers of steps, so they cannot be compared.")
    ((commonest, _),) = collections.Counter(target for _, target in sides["train"]).most_common(1)
    share = sum(target == commonest for _, target in sides["held_out"]) / held_out
    print(
        f"\nExact ratings of {held_out:,} held-out entries, after training on {trained:,}. "
        f"Always answering {commonest} scores {share:.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="stop early, to try the script")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(steps)
