"""Shows that a LoRA fine-tune writes `<`, `{` and line breaks, here and from every export.

    python tools/checks/new_tokens.py [--steps N] [--folder DIR]

T5's vocabulary has none of them, and no flag here asks for them. The outputs must equal the targets
of inputs that were not trained on, space for space. Needs tools/peers/install.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import in_process
import peer_environment

support = in_process.start()
MODEL = "google/flan-t5-small"
NAMES = ("price", "age", "size", "count", "speed", "weight", "score", "level")
CHECKED = 16


def examples() -> list[dict[str, str]]:
    """Only the input says which of two new tokens comes next, so they must be told apart."""
    made = []
    for name in NAMES:
        for number in range(10, 60):
            made.append({"input": f"{name} under {number}", "target": f"{name} < {number}"})
            made.append({"input": f"{name} holds {number}", "target": f"{name} {{\n  {number}\n}}"})
    random.Random(0).shuffle(made)
    return made


def write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def meshrun(*arguments: object) -> None:
    subprocess.run(support.command(*arguments), check=True)


def outputs(folder: Path, checked: list[dict[str, str]]) -> dict[str, list[str]]:
    """Returns what each way of running the model writes."""
    model, texts = f"--model_dir={folder / 'run'}", [row["input"] for row in checked]
    inputs, predictions = write(folder / "checked.jsonl", checked), folder / "predictions.jsonl"
    meshrun("predict", model, f"--input_file={inputs}", f"--output_file={predictions}")
    found = {"meshrun": [json.loads(line)["prediction"] for line in support.lines(predictions)]}
    for kind in ("huggingface", "peft", "saved_model"):
        support.succeed("export", model, f"--format={kind}", f"--export_dir={folder / kind}")
    command = peer_environment.command(
        "generate_everywhere.py", folder / "huggingface", folder / "peft"
    )
    peers = subprocess.check_output(command, input=json.dumps(texts), text=True)
    served = support.serve_in_plain_tensorflow(folder / "saved_model", inputs=texts)
    return found | json.loads(peers) | {"SavedModel": served["outputs"]}


def check(folder: Path, steps: int) -> bool:
    rows = examples()
    checked, file = rows[:CHECKED], write(folder / "train.jsonl", rows[CHECKED:])
    flags = [f"--pretrained={MODEL}", f"--train_file={file}", "--lora_rank=8", f"--steps={steps}"]
    meshrun("train", f"--model_dir={folder / 'run'}", *flags)
    targets, is_right = [row["target"] for row in checked], True
    for name, texts in outputs(folder, checked).items():
        wrong = [pair for pair in zip(texts, targets, strict=True) if pair[0] != pair[1]]
        print(f"{name}: {CHECKED - len(wrong)} of {CHECKED} exact, beginning with {texts[:3]}")
        for text, target in wrong:
            print(f"  {text!r}, not {target!r}")
        is_right &= not wrong
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--folder", type=Path, help="a new folder, to keep the run and its exports")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kept = asked.folder or Path(scratch)
        kept.mkdir(parents=True, exist_ok=True)
        sys.exit(not check(kept, asked.steps))
