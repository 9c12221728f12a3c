"""The released t5-small on five of the T5 paper's tasks, beside Transformers and the paper.

    python tools/benchmarks/papers.py FOLDER [--work DIR] [--only transformers]

FOLDER has the data sets that docs/benchmarks.md lists. Each of meshrun's figures comes from one
`meshrun eval` on the published files. Transformers' side shares nothing with that: real_data.py
reads the files, and t5's own functions measure. Its predictions take longest, and are kept in DIR.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import peer_environment
import real_data

MODEL, LIMIT, AGREEMENT = "google-t5/t5-small", 256, 0.2


class Task(NamedTuple):
    command: str  # The flags of `meshrun eval`, in FOLDER.
    paper: dict[str, float]  # Table 14, by meshrun's names for the metrics.
    measure: Callable[[Any, list[Any], list[str]], list[float]]  # With t5's module of metrics.
    beams: int = 1


def _accuracy(t5: Any, targets: list[str], found: list[str]) -> list[float]:
    return list(t5.accuracy(targets, found).values())


def _f1_and_accuracy(t5: Any, targets: list[str], found: list[str]) -> list[float]:
    classes = {"not_equivalent": 0, "equivalent": 1}
    numbers = ([classes.get(text, -1) for text in texts] for texts in (targets, found))
    return [*t5.f1_score_with_invalid(*numbers).values(), *_accuracy(t5, targets, found)]


def _correlations(t5: Any, targets: list[str], found: list[str]) -> list[float]:
    from t5.data.postprocessors import string_to_float

    numbers = [list(map(string_to_float, texts)) for texts in (targets, found)]
    return [*t5.pearson_corrcoef(*numbers).values(), *t5.spearman_corrcoef(*numbers).values()]


TASKS = {
    "SST-2 dev": Task(
        "--eval_file sst2.dev.tsv --input_template 'sst2 sentence: {sentence}' "
        "--labels 0=negative,1=positive --metrics accuracy",
        {"accuracy": 91.8},
        _accuracy,
    ),
    "MRPC test": Task(
        "--eval_file msr_paraphrase_test.txt --target_column Quality "
        "--input_template 'mrpc sentence1: {#1 String} sentence2: {#2 String}' "
        "--labels 0=not_equivalent,1=equivalent --metrics f1,accuracy",
        {"f1": 89.7, "accuracy": 86.6},
        _f1_and_accuracy,
    ),
    "STS-B test": Task(
        "--eval_file sts-test.tsv --input_template 'stsb sentence1: {6} sentence2: {7}' "
        "--target_column 5 --metrics pearson,spearman",
        {"pearson": 85.6, "spearman": 85.0},
        _correlations,
    ),
    "newstest2014": Task(
        "--eval_file newstest2014.en-de.en --target_file newstest2014.en-de.de "
        "--input_template 'translate English to German: {input}' "
        "--beam_size 4 --length_penalty 1 --metrics bleu --bleu_tokenizer intl",
        {"bleu": 26.7},
        lambda t5, targets, found: list(t5.bleu(targets, found).values()),
        beams=4,
    ),
    "SQuAD": Task(
        "--eval_file dev-v1.1.json.zip --input_template 'question: {question} context: {context}' "
        "--target_column answers.text --metrics squad_exact_match,token_f1",
        {"squad_exact_match": 79.10, "token_f1": 87.24},
        lambda t5, targets, found: list(t5.squad(targets, found).values()),
    ),
}


def examples(name: str, data: Path) -> list[tuple[str, Any]]:
    read = real_data.squad_with_all_answers if name == "SQuAD" else real_data.READERS[name]
    return list(read(data))


def transformers_ids(name: str, data: Path, work: Path) -> list[list[int]]:
    texts, found = work / f"{name}.txt", work / f"{name}.transformers.json"
    if not found.exists():
        texts.write_text("".join(" ".join(text.split()) + "\n" for text, _ in examples(name, data)))
        arguments = (MODEL, texts, 1, TASKS[name].beams, found, f"--limit={LIMIT}")
        command = peer_environment.command("decode.py", *arguments)
        subprocess.run(command, check=True, stdout=sys.stderr)
    return json.loads(found.read_text())


def by_transformers(name: str, data: Path, work: Path) -> list[float]:
    import huggingface_hub
    import tokenizers

    from meshrun.libraries import compat  # noqa: F401  Without it, t5 cannot be imported.

    # isort: split
    from t5.evaluation import metrics

    path = huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    found = tokenizers.Tokenizer.from_file(path).decode_batch(transformers_ids(name, data, work))
    targets = [target for _, target in examples(name, data)]
    return TASKS[name].measure(metrics, targets, [text.strip() for text in found])


def by_meshrun(name: str, data: Path, work: Path) -> list[float]:
    result = work / f"{name}.meshrun.json"
    command = [sys.executable, "-m", "meshrun", "eval", f"--pretrained={MODEL}"]
    command += [*shlex.split(TASKS[name].command), f"--max_decode_length={LIMIT}"]
    command += [f"--output_file={result}", f"--save_predictions={work / name}.meshrun.txt"]
    subprocess.run(command, check=True, cwd=data, stdout=sys.stderr)
    return [json.loads(result.read_text())[metric] for metric in TASKS[name].paper]


def main(data: Path, work: Path) -> None:
    print("| Data | Metric | meshrun | Transformers | The paper |\n|---|---|---|---|---|")
    apart = []
    for name, task in TASKS.items():
        sides = by_meshrun(name, data, work), by_transformers(name, data, work)
        for (metric, paper), ours, theirs in zip(task.paper.items(), *sides, strict=True):
            print(f"| {name} | `{metric}` | {ours:.2f} | {theirs:.2f} | {paper:g} |", flush=True)
            if not abs(ours - theirs) <= AGREEMENT:
                apart.append(f"{name}'s {metric}")
    if apart:
        raise SystemExit(f"More than {AGREEMENT} apart: {', '.join(apart)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--only", choices=["transformers"], help="just write its predictions")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (flags.work or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for one in TASKS if flags.only else ():
            transformers_ids(one, flags.data, folder)
        if not flags.only:
            main(flags.data.resolve(), folder)
