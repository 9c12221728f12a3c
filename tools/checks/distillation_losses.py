"""Compares ten losses of distillation with a plain PyTorch loop's, on the same batches.

    python tools/checks/distillation_losses.py [FOLDER]

Needs tools/peers/install. It rewrites tests/fixtures/transformers/distilled.json.
With FOLDER, which has the data sets that docs/benchmarks.md lists, it also checks t5-small.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import in_process
import numpy as np
import peer_environment
import real_data

support = in_process.start()
STEPS, BOUND = 10, 1e-4
RECIPE = {
    "learning_rate": 0.003,
    "warmup_steps": 3,
    "schedule": "linear",
    "max_grad_norm": 1.0,
    "weight_decay": 0.1,
    "label_smoothing": 0.1,
    "teacher_temperature": 2.0,
    "true_target_share": 0.3,
}


def flags_of(recipe: dict, rows: tuple[int, int, int]) -> list[str]:
    shapes = zip(
        ("batch_size", "input_sequence_length", "target_sequence_length"), rows, strict=True
    )
    flags = [f"--{name}={value}" for name, value in (*recipe.items(), *shapes)]
    return [*flags, f"--steps={STEPS}", "--log_every=1", "--dropout=0", "--optimizer=adamw"]


def compare(
    what: str, student: object, teacher: object, layers: list[int], flags: list[str], recipe: dict
) -> list[float]:
    """Returns PyTorch's losses. `layers` are those of the student's decoder that are kept."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [*flags, f"--pretrained={student}", f"--teacher={teacher}", "--cpu_devices=1"]
        flags += [f"--keep_decoder_layers={len(layers)}"] if layers else []
        with support.training_step(f"--model_dir={folder}/probe", *flags) as started:
            batches = started.data.batches(started.job.plan.batch_size, None)
            pairs = [support.unpacked(one.features) for one in itertools.islice(batches, STEPS)]
        support.succeed("train", f"--model_dir={folder}/run", *flags)
        request, result = Path(folder, "request.json"), Path(folder, "result.json")
        lesson = {"batches": pairs, "teacher": str(teacher), "decoder_layers": layers}
        request.write_text(json.dumps(recipe | lesson))
        command = peer_environment.command("fine_tune.py", "losses", student, request, result)
        subprocess.run(command, check=True)
        ours, theirs = support.losses(f"{folder}/run"), json.loads(result.read_text())
    difference = np.abs(ours - theirs).max()
    print(f"{what}: within {difference:.1e}, from {theirs[0]:.4f} to {theirs[-1]:.4f}")
    if not difference < BOUND:
        raise SystemExit(f"That is more than {BOUND}.\n{ours}\n{theirs}")
    return theirs


def tiny(folder: Path) -> None:
    student, shallow, other = support.student_and_teachers(folder)
    flags = flags_of(RECIPE, (8, 32, 24))
    own = [*flags, f"--train_file={support.PAIRS}"]
    found = {
        "flags": flags,
        "shallow": compare("One layer of a tiny T5 1.1", shallow, shallow, [0], own, RECIPE),
        "other": compare("A tiny T5 1.1, taught by a T5 1.0", student, other, [], own, RECIPE),
    }
    (support.DATA / "transformers" / "distilled.json").write_text(json.dumps(found) + "\n")


def t5_small(data: Path, folder: Path) -> None:
    model, recipe = "google-t5/t5-small", RECIPE | {"learning_rate": 1e-4}
    flags = [*flags_of(recipe, (4, 64, 64)), "--keep_vocabulary"]
    flags.append(f"--train_file={real_data.write('newstest2013', data, folder)}")
    compare("Two layers of t5-small", model, model, [0, 5], flags, recipe)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny(Path(scratch))
        if sys.argv[1:]:
            t5_small(Path(sys.argv[1]), Path(scratch))
