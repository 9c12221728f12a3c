"""Checks that with default flags meshrun writes the text of Transformers' `generate()`.

    python tools/checks/generate.py PUBLISHED RESULTS [--inputs 100] [--models ...] [--cases ...]

PUBLISHED is the folder of data sets that docs/benchmarks.md lists. Transformers' texts are kept in
RESULTS under a digest of the model's files, the inputs and its version, so a later run takes only
meshrun's half. It needs tools/peers/install.

    plain     the model as it is on the hub
    settings  the same, with a generation_config.json that has beams and penalties
    export    its export after three steps on short pairs with a template, run by its card's code

Three things that Transformers' tokenizer does to the generated text are left out of the comparison.
It is told not to join " ." and "n't" to the word before. It drops the unknown token, so meshrun's
mark for that is dropped too. And it can leave a space before the text, unlike SentencePiece.
"""

import argparse
import hashlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import huggingface_hub
import peer_environment
import real_data
import sentencepiece

from meshrun.layout.batching import DEFAULT_OUTPUT_LIMIT

MODELS = ("google-t5/t5-small", "google/flan-t5-small")
CASES = ("plain", "settings", "export")
FILES = ("config.json", "model.safetensors", "spiece.model", "tokenizer.json")
FILES += ("tokenizer_config.json",)
SETTINGS = {
    **{"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0},
    **{"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
    **{"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "min_length": 5, "max_length": 100},
}
TEMPLATE = "{task}: {text}"
TRANSLATE = "translate English to German"
UNKNOWN = re.compile(" \u2047 |<unk>")  # SentencePiece's mark, and that of a tokenizer.json.
SHORTEST, LONG_SIZES = 5, (1500, 1184, 800, 600)
Row = dict[str, str]


def real_rows(published: Path, count: int) -> list[Row]:
    """Returns news to translate, reviews, questions on a passage, and articles to summarize."""
    path = huggingface_hub.hf_hub_download(MODELS[0], "spiece.model")
    pieces = sentencepiece.SentencePieceProcessor(path)

    def texts(name: str, step: int) -> list[str]:
        return [text for text, _ in real_data.READERS[name](published)][::step]

    def size(text: str) -> int:
        return len(pieces.encode(text)) + 1

    passages = list(dict.fromkeys(text.partition("context: ")[2] for text in texts("SQuAD", 1)))
    articles = []
    for number, tokens in enumerate(LONG_SIZES[: max(1, count // 25)]):
        words = " ".join(["summarize:", *passages[number * 300 :][:30]]).split()
        sizes = itertools.accumulate(size(word) - 1 for word in words)
        articles.append(" ".join(words[: sum(total < tokens for total in sizes)]))
    short = (f"summarize: {line.partition(': ')[2]}" for line in texts("newstest2013", 1))
    chosen = [next(text for text in short if size(text) == SHORTEST), *articles]
    chosen += texts("SQuAD", 997)[: count // 10] + texts("SST-2 dev", 41)[: count // 5]
    chosen += texts("newstest2013", 41)[: count - len(chosen)]
    sizes = sorted(map(size, chosen))
    print(f"{len(chosen)} inputs of {sizes[0]} to {sizes[-1]:,} tokens", flush=True)
    return [dict(zip(("task", "text"), text.split(": ", 1), strict=True)) for text in chosen]


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def meshrun(*arguments: object) -> None:
    command = [sys.executable, "-m", "meshrun", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)


def from_meshrun(model: str, rows: list[Row], scratch: Path) -> list[str]:
    inputs, outputs = write_rows(scratch / "in.jsonl", rows), scratch / "out.jsonl"
    meshrun("predict", model, f"--input_file={inputs}", f"--output_file={outputs}")
    texts = (json.loads(line)["prediction"] for line in outputs.read_text().splitlines())
    return [UNKNOWN.sub("", text).lstrip(" ") for text in texts]


def from_transformers(folder: Path, request: dict[str, object], results: Path) -> list[str]:
    command = peer_environment.command("generate.py", folder)
    installed = peer_environment.ROOT.glob(".venv-peers/lib/*/site-packages/transformers-*")
    digest = hashlib.sha256(json.dumps([request, [path.name for path in installed]]).encode())
    for path in [Path(command[1]), *sorted(folder.iterdir())]:
        digest.update(path.read_bytes())
    result = results / f"{digest.hexdigest()}.json"
    if not result.exists():
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(json.dumps(request))
            file.flush()
            subprocess.run([*command, file.name, result], check=True, stdout=subprocess.DEVNULL)
    return [text.lstrip(" ") for text in json.loads(result.read_text())]


def linked(name: str, folder: Path) -> Path:
    folder.mkdir()
    for file in FILES:
        (folder / file).symlink_to(huggingface_hub.hf_hub_download(name, file))
    return folder


def exported(name: str, published: Path, scratch: Path) -> Path:
    """Trains on pairs far shorter than the inputs, so that a limit from training would show."""
    pairs = real_data.READERS["newstest2013"](published)
    rows = [
        {"task": TRANSLATE, "text": text.partition(": ")[2], "target": target}
        for text, target in pairs
        if len(text) < 70 and len(target) < 50
    ]
    data = [f"--train_file={write_rows(scratch / 'train.jsonl', rows[:64])}", "--batch_size=4"]
    model = f"--model_dir={scratch / 'model'}"
    meshrun(
        "train", f"--pretrained={name}", model, *data, f"--input_template={TEMPLATE}", "--steps=3"
    )
    meshrun("export", model, "--format=huggingface", f"--export_dir={scratch / 'export'}")
    return scratch / "export"


def compare(
    name: str, case: str, rows: list[Row], flags: argparse.Namespace, scratch: Path
) -> bool:
    texts = [TEMPLATE.format(**row) for row in rows]
    request: dict[str, object] = {"texts": texts, "most_tokens": DEFAULT_OUTPUT_LIMIT}
    if case == "export":
        folder, request = exported(name, flags.published, scratch), {"rows": rows}
        models = {"its source": f"--model_dir={scratch / 'model'}", "it": f"--pretrained={folder}"}
    else:
        folder, rows = linked(name, scratch / "linked"), [{"input": text} for text in texts]
        models = {"it": f"--pretrained={name if case == 'plain' else folder}"}
    if case == "settings":
        (folder / "generation_config.json").write_text(json.dumps(SETTINGS))
    theirs, agrees = from_transformers(folder, request, flags.results), True
    for which, model in models.items():
        ours = from_meshrun(model, rows, scratch)
        others = [
            triple for triple in zip(texts, ours, theirs, strict=True) if triple[1] != triple[2]
        ]
        print(f"{name}, {case}: {which} gives {len(ours) - len(others)} of {len(ours)} equal texts")
        for text, one, other in others:
            print(f"  {text[:60]!r}\n    meshrun:      {one!r}\n    Transformers: {other!r}")
        agrees &= not others
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("published", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--inputs", type=int, default=100, choices=range(2, 101), metavar="N")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    flags = parser.parse_args()
    flags.results.mkdir(parents=True, exist_ok=True)
    rows, failed = real_rows(flags.published, flags.inputs), []
    for name, case in itertools.product(flags.models, flags.cases):
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            if not compare(name, case, rows, flags, Path(scratch)):
                failed.append(f"{name} ({case})")
        print(f"  in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
