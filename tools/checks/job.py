"""Fine-tunes flan-t5-small on real data from a job on jax alone, and by the ordinary command.

    python tools/checks/job.py [WORDNET_FOLDER]

The job's run is killed, resumes and predicts in .venv-run, which tools/run_only/install makes.
The task is to give a noun's category from its definition. The data and its categories are WordNet
3.0's, by Princeton University's lexicographers; Debian's wordnet-base installs it.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FULL = [sys.executable, "-m", "meshrun"]
RUN_ONLY = [ROOT / ".venv-run" / "bin" / "meshrun"]
# By the number of the lexicographer file, from WordNet's lexnames(5WN).
CATEGORIES = {"05": "animal", "06": "artifact", "08": "body", "13": "food", "15": "location"}
CATEGORIES |= {"04": "act", "10": "communication", "18": "person", "20": "plant", "27": "substance"}
HELD_OUT = 32
TRAINING = [
    *("--pretrained=google/flan-t5-small", "--train_file=train.csv", "--eval_file=held_out.csv"),
    *("--input_column=definition", "--target_column=category", "--batch_size=8", "--steps=12"),
    *("--input_sequence_length=64", "--target_sequence_length=16", "--eval_every=6"),
    *("--log_every=1", "--gin_param=run.save_checkpoints_steps = 4"),
]


def write_data(wordnet: Path, folder: Path) -> None:
    rows = []
    for line in (wordnet / "data.noun").read_text().splitlines():
        if line[0] != " " and (category := CATEGORIES.get(line.split()[1])):
            definition = line.partition("| ")[2].split(";")[0].strip().replace('"', "")
            rows.append((f"category: {definition}", category))
    random.Random(0).shuffle(rows)
    for name, part in (("held_out", rows[:HELD_OUT]), ("train", rows[HELD_OUT:])):
        text = "".join(f'"{definition}",{category}\n' for definition, category in part)
        (folder / f"{name}.csv").write_text("definition,category\n" + text)
    (folder / "inputs.txt").write_text("".join(f"{text}\n" for text, _ in rows[:HELD_OUT]))


def column(path: Path, key: str) -> list[object]:
    return [json.loads(line)[key] for line in path.read_text().splitlines()]


def check(folder: Path) -> bool:
    def call(*command: object) -> None:
        subprocess.run(command, cwd=folder, check=True)

    call(*FULL, "prepare", "job", *TRAINING)
    train = [*RUN_ONLY, "train", "--job=job", "--model_dir=from_job"]
    with subprocess.Popen(train, cwd=folder) as run:
        while run.poll() is None and not (folder / "from_job" / "model.ckpt-4.orbax").exists():
            time.sleep(0.1)
        time.sleep(2)
        run.kill()
    call(*train)
    call(*FULL, "train", "--model_dir=ordinary", *TRAINING)
    for meshrun, name in ((RUN_ONLY, "from_job"), (FULL, "ordinary")):
        files = ["--input_file=inputs.txt", f"--output_file={name}/predictions.jsonl"]
        call(*meshrun, "predict", f"--model_dir={name}", *files)
    agrees = run.returncode == -signal.SIGKILL
    for file, key in (("metrics.jsonl", "loss"), ("predictions.jsonl", "prediction")):
        ours, theirs = (column(folder / name / file, key) for name in ("from_job", "ordinary"))
        equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
        print(f"{key}: {equal} of {len(ours)} equal")
        agrees &= equal == len(ours)
    for name in ("from_job", "ordinary"):
        print(f"validation, {name}:", column(folder / name / "validation.jsonl", "metrics"))
    return agrees


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(*sys.argv[1:] or ["/usr/share/wordnet"]), Path(scratch))
        sys.exit(0 if check(Path(scratch)) else "The job's run is not the ordinary one.")
