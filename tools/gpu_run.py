"""Pre-trains T5 1.1 base in bfloat16 on a GPU that has only jax: with a kill, and a resume.

    python tools/gpu_run.py prepare FOLDER [--target H100] [--wheels 3.12]   # With all of meshrun.
    python tools/gpu_run.py run FOLDER                                        # On the GPU's host.

`run` then trains the same job with plain attention, to compare the two loss curves and speeds. With
PyTorch and Transformers on the host, it times those too, eager and compiled. With a jax that has
Pallas's Triton backend, `--tune` first times the kernels' block sizes.

The text is Python's own reference manual, which every Python has; --text names other files.
--wheels also fetches the small packages that a host with jax and Orbax, but no network, may lack.
`--target cpu` rehearses it, with two layers in each stack and a small batch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parent.parent
MESHRUN = [sys.executable, "-m", "meshrun"]
FULL = {
    "steps": 200,
    "save_every": 50,
    "flags": ["--batch_size=128", "--input_sequence_length=512"],
}
REHEARSAL = {
    "steps": 8,
    "save_every": 2,
    "flags": [
        "--batch_size=2",
        "--input_sequence_length=64",
        "--gin_param=num_layers = 2",
        "--attention=fused",
    ],
}
SMALL_PACKAGES = (
    "cramjam filelock flatbuffers fsspec google-crc32c msgspec psutil safetensors sentencepiece "
    "tabulate tensorboardX tqdm"
)


def prepare(folder: Path, target: str, text: Path | None, wheels: str | None) -> None:
    size = REHEARSAL if target.lower().endswith("cpu") else FULL
    folder.mkdir(parents=True, exist_ok=True)
    whole = text.read_text() if text else "\n\n".join(topics.values())
    documents = [" ".join(part.split()) + "\n" for part in whole.split("\n\n") if part.strip()]
    held_out = len(documents) // 50
    (folder / "held_out.txt").write_text("".join(documents[:held_out]))
    (folder / "text.txt").write_text("".join(documents[held_out:]))
    command = [
        *("prepare", folder / "job", f"--target={target}", "--gin_file=models/t5.1.1.base.gin"),
        *("--vocabulary=google-t5/t5-small", "--objective=span_corruption", "--precision=bfloat16"),
        *(f"--train_file={folder / 'text.txt'}", f"--eval_file={folder / 'held_out.txt'}"),
        *(f"--steps={size['steps']}", f"--eval_every={size['steps'] // 2}", "--eval_examples=32"),
        f"--gin_param=run.save_checkpoints_steps = {size['save_every']}",
        *("--gin_param=run.keep_checkpoint_max = 2", "--gin_param=dropout_rate = 0.0"),
        *("--log_every=1", *size["flags"]),
    ]
    subprocess.run([*MESHRUN, *command], check=True)
    if wheels:
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
        ]
        place = [f"--python-version={wheels}", f"--target={folder / 'packages'}"]
        subprocess.run([*pip, *place, *SMALL_PACKAGES.split()], check=True)


def records(model: Path, name: str = "metrics.jsonl") -> list[dict]:
    lines = (model / name).read_text().split("\n")[:-1] if (model / name).exists() else []
    return [json.loads(line) for line in lines]


def train_command(folder: Path, model: Path) -> list[str]:
    files = [f"--train_file={folder / 'text.txt'}", f"--eval_file={folder / 'held_out.txt'}"]
    job = [f"--job={folder / 'job'}", f"--model_dir={model}", "--checkpoint_format=orbax"]
    return [*MESHRUN, "train", *job, *files]


def environment_of(folder: Path) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder / "packages")])}


def speed(steady: list[dict]) -> dict:
    return {
        f"median_{key}": statistics.median(r[key] for r in steady) if key in steady[0] else None
        for key in ("step_seconds", "tokens_per_second", "utilization")
    }


def beside_plain(folder: Path, first: Path, model: Path) -> dict:
    command = [*train_command(folder, model), "--attention=plain"]
    subprocess.run(command, env=environment_of(folder), check=True)
    curves = [[record["loss_per_token"] for record in records(each)] for each in (first, model)]
    return {
        "plain": speed(records(model)[2:]),
        "largest_relative_difference_from_plain": max(
            abs(ours / plain - 1) for ours, plain in zip(*curves, strict=True)
        ),
        "loss_curves": dict(zip(("first_run", "plain"), curves, strict=True)),
    }


def beside_transformers(is_rehearsal: bool) -> Iterator[dict]:
    """Its figures as it prints them, or the end of its error."""
    script = [sys.executable, ROOT / "tools" / "replay_transformers.py"]
    small = ["--num_layers=2", "--batch=2", "--inputs=64", "--steps=1"] if is_rehearsal else []
    for name, mode in {"transformers_eager": [], "transformers_compiled": ["--compile"]}.items():
        done = subprocess.run([*script, *small, *mode], capture_output=True, text=True)
        yield {name: done.stderr.splitlines()[-1:] if done.returncode else done.stdout.splitlines()}


def run(folder: Path, model: Path) -> dict:
    command, environment = train_command(folder, model), environment_of(folder)
    subprocess.run([*MESHRUN, "doctor", "--run"], env=environment)

    def is_past_a_checkpoint() -> bool:
        saved = [int(path.name.split("-")[1].split(".")[0]) for path in model.glob("*.orbax")]
        return bool(saved) and len(records(model)) > max(saved)

    launched = time.time()
    with subprocess.Popen(command, env=environment) as first:
        while first.poll() is None and not is_past_a_checkpoint():
            time.sleep(0.05)
        first.kill()
    if first.returncode >= 0:
        sys.exit(f"The run ended by itself, with code {first.returncode}, before it was killed.")
    before, relaunched = records(model), time.time()
    subprocess.run(command, env=environment, check=True)
    after = records(model)
    resumed = next(record for record in after if record["time"] > relaunched)
    again = zip(before[resumed["step"] - 1 :], after[resumed["step"] - 1 :], strict=False)
    steady = after[resumed["step"] + 1 :]
    placement = json.loads((model / "placement.json").read_text())
    return {
        "devices": [device["kind"] for device in placement["devices"]],
        "placement": placement["verdict"],
        "ops_traced": [device["ops_executed"] for device in placement["devices"]],
        "seconds_to_first_step": before[0]["time"] - launched,
        "killed_at_step": before[-1]["step"],
        "resumed_from_step": resumed["step"] - 1,
        "seconds_to_first_step_on_resuming": resumed["time"] - relaunched,
        "largest_relative_change_in_repeated_losses": max(
            (abs(new["loss"] / old["loss"] - 1) for old, new in again), default=None
        ),
        "loss_per_token": [after[0]["loss_per_token"], after[-1]["loss_per_token"]],
        "validation": [record["metrics"] for record in records(model, "validation.jsonl")],
        "attention": json.loads((model / "run.json").read_text())["plan"].get("attention"),
        **speed(steady),
        "memory_bytes": after[-1]["memory_bytes"],
    }


def measurements(folder: Path, scratch: Path) -> Iterator[dict]:
    fused = run(folder, scratch / "model")
    yield fused
    yield beside_plain(folder, scratch / "model", scratch / "plain")
    yield from beside_transformers(is_rehearsal=fused["devices"][0] == "cpu")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=("prepare", "run"))
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--target", default="H100")
    parser.add_argument("--text", type=Path, help="plain text, with blank lines between documents")
    parser.add_argument("--wheels", metavar="PYTHON", help="the GPU host's Python, such as 3.12")
    parser.add_argument("--tune", action="store_true")
    flags = parser.parse_args()
    if flags.stage == "prepare":
        prepare(flags.folder, flags.target, flags.text, flags.wheels)
    else:
        if flags.tune:
            tuner = [sys.executable, ROOT / "tools" / "tune_attention.py"]
            subprocess.run(tuner, env=environment_of(flags.folder), check=True)
        found = {}
        with tempfile.TemporaryDirectory() as scratch:
            for figures in measurements(flags.folder, Path(scratch)):
                found |= figures  # Saved at once, since a rented host may go at any time.
                (flags.folder / "figures.json").write_text(json.dumps(found, indent=2) + "\n")
        print(json.dumps(found, indent=2))
