"""Memory and time for a file and for one ten times as large, and for files beyond each limit.

python tools/benchmarks/file_size.py [formats] [published] [commands] [limits]

A row gives the larger file's rows, its memory and its time, each with its ratio to the smaller's.
"""

import bz2
import concurrent.futures
import gzip
import json
import lzma
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import workload
from measure import measure
from tabulate import tabulate

ROOT = Path(__file__).resolve().parents[2]
MESHRUN = [sys.executable, "-m", "meshrun"]
TINY_MODEL = [
    f"--gin_file={ROOT}/tests/fixtures/tiny.gin",
    f"--vocabulary={ROOT}/tests/fixtures/reference/spiece.model",
    "--steps=2",
]
READ_ALL = """
import sys
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.read_options import ReadOptions
options = ReadOptions(train_file=sys.argv[1:2], target_file=sys.argv[2:])
print(sum(1 for _ in ExampleReader(options).pairs(sys.argv[1])), "examples")"""
ROWS, PUBLISHED_ROWS, PREDICTED_ROWS = 50_000, 20_000, 3_000
PUBLISHED = (
    "nested.json",
    "parallel.input parallel.target",
    "chats.jsonl",
    "pairs.csv.zip",
    "pairs.xlsx",
)
CAP = ["timeout", "10", "prlimit", f"--data={2**30}"]
WRITERS: dict[str, Callable[[Any, Path], None]] = {
    "pairs.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "pairs.csv": lambda table, path: table.to_csv(path, index=False),
    "utf16.csv": lambda table, path: table.to_csv(path, index=False, encoding="utf-16"),
    "pairs.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "pairs.jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True),
    "records.json": lambda table, path: table.to_json(path, orient="records"),
    "columns.json": lambda table, path: table.to_json(path),
    "pairs.parquet": lambda table, path: table.to_parquet(path, row_group_size=50_000),
}
BEYOND_LIMITS: dict[str, Callable[[], bytes]] = {
    "long_line.tsv": lambda: b"a\t" + b"b" * 2**30,
    "long_string.json": lambda: b'[{"input": "' + b"b" * 2**30,
    "long_list.json": lambda: b'[{"input": [' + b"1," * 2**28,
    "long_list.jsonl": lambda: b'{"input": [' + b"1," * 8_000_000 + b"1]}\n",
    "open_quote.csv": lambda: b'input,target\na,"b\n' + b"c,d\n" * 2**26,
    "columns.csv": lambda: (b"a," * 2**22 + b"b\n") * 8,
    "columns.jsonl": lambda: b"{" + b",".join(b'"%d":1' % n for n in range(2**20)) + b"}\n",
    "nested.jsonl": lambda: b'{"input": ' + b"[" * 2**23 + b"\n",
    "nested.json": lambda: b"[" * 2**28,
    "expanding.tsv.gz": lambda: gzip.compress(b"a\tb\n" * 2**24) * 100,
    "expanding.tsv.bz2": lambda: bz2.compress(b"a\tb\n" * 2**22) * 400,
    "expanding.tsv.xz": lambda: lzma.compress(b"a\tb\n" * 2**24) * 100,
}


def apart(function: Callable[..., None], *arguments: object) -> None:
    """A child's peak memory starts at its parent's, so this process has to stay small."""
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def write_formats(folder: Path, rows: int) -> None:
    import pandas

    folder.mkdir()
    plain = workload.write_pairs(folder / "plain", rows)
    table = pandas.read_csv(plain, sep="\t", names=["input", "target"])
    for name, write in WRITERS.items():
        write(table, folder / name)


def write_beyond_limit(path: Path) -> None:
    path.write_bytes(BEYOND_LIMITS[path.name]())


def cost(command: Sequence[object], says: str, exit_code: int = 0) -> tuple[float, float]:
    """MiB and seconds."""
    began = time.perf_counter()
    found = measure(command, exit_code=exit_code)
    if not found.times_of(says):
        raise SystemExit(f"{command} did not say {says!r}, but {found.lines[-3:]}")
    return found.peak_bytes / 2**20, time.perf_counter() - began


def show(work: str, rows: int, small: tuple[float, float], large: tuple[float, float]) -> None:
    memory = f"{large[0]:,.0f} MiB | {large[0] / small[0]:.2f}"
    print(
        f"| {work} | {rows:,} | {memory} | {large[1]:.1f} s | {large[1] / small[1]:.1f} |",
        flush=True,
    )


def formats(folder: Path) -> None:
    """The reader alone, since a model's memory and start-up would hide its growth."""
    sizes = (ROWS, 10 * ROWS)
    for size in sizes:
        apart(write_formats, folder / str(size), size)
    for name in WRITERS:
        reading = {n: [sys.executable, "-c", READ_ALL, folder / str(n) / name] for n in sizes}
        show(f"Reading {name}", sizes[1], *(cost(reading[n], f"{n} examples") for n in sizes))


def write_published(folder: Path, rows: int) -> None:
    import pandas

    folder.mkdir()
    plain = workload.write_pairs(folder / "plain", rows)
    table = pandas.read_csv(plain, sep="\t", names=["input", "target"])
    table.to_csv(folder / "pairs.csv.zip", index=False)
    table.to_excel(folder / "pairs.xlsx", index=False)
    pairs = table.to_numpy().tolist()
    for side in table:
        (folder / f"parallel.{side}").write_text("\n".join(table[side]))
    roles = ("user", "assistant")
    turns = (
        [{"role": r, "content": c} for r, c in zip(roles, pair, strict=True)] for pair in pairs
    )
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": one}) for one in turns))
    asked = [{"question": question, "answer": answer} for question, answer in pairs]
    articles = [{"qas": asked[start : start + 100]} for start in range(0, rows, 100)]
    (folder / "nested.json").write_text(json.dumps({"data": articles}))


def published(folder: Path) -> None:
    sizes = (PUBLISHED_ROWS, 10 * PUBLISHED_ROWS)
    for size in sizes:
        apart(write_published, folder / str(size), size)
    for names in PUBLISHED:
        files = {n: [folder / str(n) / name for name in names.split()] for n in sizes}
        costs = (cost([sys.executable, "-c", READ_ALL, *files[n]], f"{n} examples") for n in sizes)
        show(f"Reading {names}", sizes[1], *costs)


def commands(folder: Path) -> None:
    def train(rows: int) -> tuple[float, float]:
        pairs = workload.write_pairs(folder / f"train-{rows}.tsv", rows)
        files = [f"--train_file={pairs}", f"--model_dir={folder / str(rows)}"]
        return cost([*MESHRUN, "train", *TINY_MODEL, *files], f"{rows:,} examples")

    def predict(rows: int) -> tuple[float, float]:
        texts = workload.write_pairs(folder / f"predict-{rows}.tsv", rows)
        files = [f"--model_dir={folder / '100'}", f"--input_file={texts}"]
        command = [*MESHRUN, "predict", *files, f"--output_file={folder / 'out'}"]
        return cost([*command, "--max_decode_length=2"], f"Wrote {rows:,} ")

    for run, rows in ((train, ROWS), (predict, PREDICTED_ROWS)):
        run(100)  # Compiling would hide the difference.
        show(f"meshrun {run.__name__}", 10 * rows, run(rows), run(10 * rows))


def limits(folder: Path) -> None:
    rows = []
    for name in BEYOND_LIMITS:
        apart(write_beyond_limit, folder / name)
        says = "a row may have" if name == "open_quote.csv" else "the limit"
        rows.append([name, *cost([*CAP, *MESHRUN, "data", folder / name], says, exit_code=2)])
        (folder / name).unlink()
    print(tabulate(rows, ["Refused", "MiB", "s"], "github", floatfmt=("", ".0f", ".1f")))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (formats, published, commands, limits)}
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MESHRUN_CACHE_DIR"] = f"{scratch}/cache"
            parts[chosen](Path(scratch))
