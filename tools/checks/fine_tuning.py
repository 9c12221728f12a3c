"""Compares AdamW with a plain PyTorch loop, and LoRA with PEFT, on the same batches.

    python tools/checks/fine_tuning.py [flan] [tiny]

Needs tools/peers/install. `tiny` rewrites the tests' records in tests/fixtures/peft.
"""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import in_process
import numpy as np
import peer_environment
import workload

support = in_process.start()
RECORDS = support.DATA / "peft"
STEPS = 10
RECIPE = {
    "learning_rate": 0.001,
    "warmup_steps": 3,
    "schedule": "linear",
    "max_grad_norm": 1.0,
    "weight_decay": 0.1,
    "label_smoothing": 0.0,
}
# Large enough that ten steps would show a mistake in any of them.
TINY_RECIPE = RECIPE | {
    "learning_rate": 0.01,
    "schedule": "cosine",
    "max_grad_norm": 0.3,
    "weight_decay": 1.0,
    "label_smoothing": 0.1,
}


def from_peer(task: str, model: object, request: dict, folder: Path, *adapters: Path) -> np.ndarray:
    files = (folder / "request.json", folder / "result.json")
    files[0].write_text(json.dumps(request))
    command = peer_environment.command("fine_tune.py", task, model, *files, *adapters)
    subprocess.run(command, check=True)
    return np.array(json.loads(files[1].read_text()))


def compare(model: object, pairs: Path, shapes: list[str], recipe: dict, folder: Path) -> dict:
    """What the peers computed. Stops at the first figure that is out of bounds."""
    flags = [f"--{name}={value}" for name, value in recipe.items()]
    flags += [*shapes, f"--train_file={pairs}", f"--steps={STEPS}", "--log_every=1", "--dropout=0"]
    flags += ["--optimizer=adamw", "--cpu_devices=1"]
    probe = [f"--pretrained={model}", f"--model_dir={folder}/probe", *flags]
    with support.training_step(*probe) as started:
        batches = itertools.islice(started.data.batches(started.job.plan.batch_size, None), STEPS)
        request = recipe | {"batches": [support.unpacked(batch.features) for batch in batches]}
    fresh = folder / "fresh"
    subprocess.run(
        peer_environment.command("fine_tune.py", "new_adapters", model, fresh), check=True
    )
    found = {}

    def agree(what: str, ours: np.ndarray, theirs: np.ndarray, bound: float) -> None:
        difference = np.abs(ours - theirs).max()
        print(f"{what}: within {difference:.1e}, from {theirs[0]:.4f} to {theirs[-1]:.4f}")
        if not difference < bound:
            raise SystemExit(f"That is more than {bound}.\n{ours}\n{theirs}")
        found[what] = theirs.tolist()

    for name, adapters in (("AdamW", []), ("LoRA", [fresh])):
        start = f"--pretrained={adapters[0] if adapters else model}"
        support.succeed("train", start, f"--model_dir={folder / name}", *flags)
        theirs = from_peer("losses", model, request, folder, *adapters)
        agree(f"{name} losses", support.losses(folder / name), theirs, 1e-4)

    tuned = f"--model_dir={folder / 'LoRA'}"
    inputs, targets = zip(*(line.split("\t") for line in support.lines(pairs)[:16]), strict=True)
    with support.text_model(tuned) as trained:
        ids = zip(trained.encode("inputs", inputs), trained.encode("targets", targets), strict=True)
        request = {"pairs": [[list(map(int, side)) for side in pair] for pair in ids]}
    (folder / "few.tsv").write_text("".join(f"{line}\n" for line in support.lines(pairs)[:16]))
    support.succeed(
        "score", tuned, f"--input_file={folder}/few.tsv", f"--output_file={folder}/ours"
    )
    ours = np.loadtxt(folder / "ours")
    for kind in ("peft", "huggingface"):
        support.succeed("export", tuned, f"--format={kind}", f"--export_dir={folder / kind}")
    agree(
        "Scores in PEFT", ours, from_peer("scores", model, request, folder, folder / "peft"), 1e-3
    )
    agree("Scores merged", ours, from_peer("scores", folder / "huggingface", request, folder), 1e-3)
    moved = np.abs(ours - from_peer("scores", model, request, folder)).mean()
    print(f"The adapters move a score by {moved:.2f} on average.")
    return found


def flan(folder: Path) -> None:
    shapes = ["--batch_size=4", "--input_sequence_length=128", "--target_sequence_length=32"]
    pairs = workload.write_pairs(folder / "pairs.tsv", 500)
    compare("google/flan-t5-small", pairs, shapes, RECIPE, folder)


def tiny(folder: Path) -> None:
    base = support.tiny_huggingface_model(folder / "base")
    shapes = ["--batch_size=8", "--input_sequence_length=32", "--target_sequence_length=24"]
    found = compare(base, support.PAIRS, shapes, TINY_RECIPE, folder)
    RECORDS.mkdir(exist_ok=True)
    shutil.copy(folder / "fresh" / "adapter_model.safetensors", RECORDS)
    config = json.loads((folder / "fresh" / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "base"
    (RECORDS / "adapter_config.json").write_text(json.dumps(config, indent=1) + "\n")
    flags = [*shapes, *(f"--{name}={value}" for name, value in TINY_RECIPE.items())]
    (RECORDS / "expected.json").write_text(json.dumps({"flags": flags} | found) + "\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("flan", "tiny"):
        with tempfile.TemporaryDirectory() as scratch:
            {"flan": flan, "tiny": tiny}[chosen](Path(scratch))
