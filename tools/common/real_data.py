"""Public data sets in the T5 paper's text form, from a folder of the files as they are published.

docs/benchmarks.md lists the files.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

Pairs = Iterator[tuple[str, str]]


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig").rstrip("\n").split("\n")


def _sst2(path: Path) -> Pairs:
    for sentence, label in (line.split("\t") for line in _lines(path)[1:]):
        yield f"sst2 sentence: {sentence}", ("negative", "positive")[int(label)]


def _mrpc(path: Path) -> Pairs:
    for line in _lines(path)[1:]:
        label, _, _, first, second = line.split("\t")
        text = f"mrpc sentence1: {first} sentence2: {second}"
        yield text, ("not_equivalent", "equivalent")[int(label)]


def _newstest(folder: Path, year: int) -> Pairs:
    english, german = (_lines(folder / f"newstest{year}.en-de.{side}") for side in ("en", "de"))
    return zip((f"translate English to German: {text}" for text in english), german, strict=True)


def squad_with_all_answers(folder: Path) -> Iterator[tuple[str, list[str]]]:
    with zipfile.ZipFile(folder / "dev-v1.1.json.zip") as archive:
        articles = json.loads(archive.read("dev-v1.1.json"))["data"]
    for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
        for asked in paragraph["qas"]:
            text = f"question: {asked['question']} context: {paragraph['context']}"
            yield text, [answer["text"] for answer in asked["answers"]]


def _sts(folder: Path) -> Pairs:
    for cells in (line.split("\t") for line in _lines(folder / "sts-test.tsv")):
        yield f"stsb sentence1: {cells[5]} sentence2: {cells[6]}", cells[4]


def sts_sentences(folder: Path) -> list[str]:
    return [one for line in _lines(folder / "sts-test.tsv") for one in line.split("\t")[5:7]]


READERS: dict[str, Callable[[Path], Pairs]] = {
    "SST-2": lambda folder: _sst2(folder / "sst2.train_8000.tsv"),
    "SST-2 dev": lambda folder: _sst2(folder / "sst2.dev.tsv"),
    "MRPC": lambda folder: _mrpc(folder / "mrpc.train.tsv"),
    "MRPC test": lambda folder: _mrpc(folder / "msr_paraphrase_test.txt"),
    "STS-B test": _sts,
    "newstest2013": lambda folder: _newstest(folder, 2013),
    "newstest2014": lambda folder: _newstest(folder, 2014),
    "SQuAD": lambda folder: ((text, every[0]) for text, every in squad_with_all_answers(folder)),
}


def write(name: str, published: Path, folder: Path) -> Path:
    """Writes a data set as a TSV with a header, and returns its path."""
    path = folder / f"{name}.tsv"
    pairs = [("input", "target"), *READERS[name](published)]
    lines = ("\t".join(" ".join(text.split()) for text in pair) + "\n" for pair in pairs)
    path.write_text("".join(lines), "utf-8")
    return path
