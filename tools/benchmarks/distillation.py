"""Students of t5-small with two decoder layers, with and without a teacher: BLEU and speed.

    python tools/benchmarks/distillation.py FOLDER [--work DIR] [--only quality|speed]

FOLDER has the data sets that docs/benchmarks.md lists. All students start alike, and train on
newstest2013 by the same recipe. With --work, a second call finds them trained. The part `speed`
needs a machine with nothing else to do.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import peer_environment
import real_data
from figures import spread
from measure import passes_in_turns

from meshrun.models import locate, vocabulary_files

MESHRUN = [sys.executable, "-m", "meshrun"]
TEACHER, LIMIT, PASSES, TIMED_SENTENCES = "google-t5/t5-small", 128, 5, 500
TEMPLATE = "--input_template=translate English to German: {input}"
RECIPE = ["--keep_decoder_layers=2", "--epochs=3", "--schedule=linear", "--keep_vocabulary"]
TARGETS = "--target_file=newstest2013.en-de.de"
STUDENTS = {
    "No teacher": [f"--pretrained={TEACHER}", TARGETS],
    "The teacher's logits, on the same pairs": [f"--teacher={TEACHER}", TARGETS],
    "The teacher's logits and targets, on the English alone": [f"--teacher={TEACHER}"],
}


def run(data: Path, *arguments: object) -> None:
    subprocess.run([*MESHRUN, *map(str, arguments)], check=True, cwd=data, stdout=sys.stderr)


def bleu(model: object, data: Path, result: Path) -> float:
    files = ["--eval_file=newstest2014.en-de.en", "--target_file=newstest2014.en-de.de"]
    flags = ["--metrics=bleu", "--bleu_tokenizer=intl", f"--max_decode_length={LIMIT}"]
    run(data, "eval", f"--pretrained={model}", TEMPLATE, *files, *flags, f"--output_file={result}")
    return json.loads(result.read_text())["bleu"]


def quality(data: Path, work: Path) -> None:
    print("| Model | BLEU |\n|---|---|")
    for number, (name, flags) in enumerate(STUDENTS.items()):
        folder, inputs = work / f"student-{number}", "--train_file=newstest2013.en-de.en"
        run(data, "train", f"--model_dir={folder}", inputs, TEMPLATE, *RECIPE, *flags)
        print(f"| {name} | {bleu(folder, data, work / 'result.json'):.2f} |", flush=True)
    print(f"| The teacher | {bleu(TEACHER, data, work / 'result.json'):.2f} |", flush=True)


def speed(data: Path, work: Path) -> None:
    texts = work / "texts"
    inputs = [text for text, _ in real_data.READERS["newstest2014"](data)]
    texts.write_text("".join(f"{text}\n" for text in inputs[:: len(inputs) // TIMED_SENTENCES]))
    script = peer_environment.ROOT / "tools" / "common" / "decode_passes.py"
    models = {"The teacher": TEACHER, "The student": work / f"student-{len(STUDENTS) - 1}"}
    flags = [f"--limit={LIMIT}", "--whole_inputs"]
    commands = {
        name: [sys.executable, script, model, texts, PASSES, 1, work / name, *flags]
        for name, model in models.items()
    }
    times = {
        name: spread(one) for name, one in passes_in_turns(commands, os.environ, PASSES).items()
    }
    words, rates = vocabulary_files.of_weights(locate.open_weights(TEACHER)).targets, []
    print("| Model | Time | Speed | Tokens written | A second | Speed |\n|---|---|---|---|---|---|")
    for name, (seconds, shown) in times.items():
        tokens = sum(len(ids) + 1 for ids in words.encode(json.loads((work / name).read_text())))
        rates.append(tokens / seconds)
        by_text = f"{shown} | {times['The teacher'][0] / seconds:.2f}x"
        print(
            f"| {name} | {by_text} | {tokens:,} | {rates[-1]:,.0f} | {rates[-1] / rates[0]:.2f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--only", choices=["quality", "speed"])
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in (quality, speed):
            if asked.only in (None, part.__name__):
                part(asked.data.resolve(), (asked.work or Path(scratch)).resolve())
