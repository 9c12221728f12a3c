"""Runs files and flags that could exhaust a machine, and checks that each is refused or finished.

    python tools/checks/limits.py [CASE ...]

A case may take 1 GiB and 10 s more than its baseline, which is the same command on ordinary input,
with a tiny model. Every run starts with an empty cache, and memory is that of all its processes.
A case that passes its cap is killed. Exits with 1 after that, a traceback, or a missing hint.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from tabulate import tabulate

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "fixtures"
REFERENCE = DATA / "reference"
SPARE_SECONDS, SPARE_BYTES = 10, 2**30
MESHRUN = (sys.executable, "-m", "meshrun")
VOCABULARY = f"--vocabulary={REFERENCE / 'spiece.model'}"
PAIRS = f"--train_file={REFERENCE / 'train.tsv'}"
TRAIN = (*MESHRUN, "train", "--model_dir=out", f"--gin_file={DATA / 'tiny.gin'}", VOCABULARY)
PREDICT = (*MESHRUN, "predict", "--max_decode_length=8")
MODEL, FEW, MANY = "--pretrained=../model", "--input_file=../few.txt", "--input_file=../many.txt"
EVAL = (*MESHRUN, "eval", "--max_decode_length=8", MODEL)
VALIDATE = (*TRAIN, PAIRS, "--steps=4", "--eval_every=1", "--eval_file=../few.tsv", "--verbose")
LOAD = """
import shutil, sys, meshrun
from meshrun.errors import MeshrunError
model = meshrun.load(shutil.copytree("../model", "copy"), max_decode_length=8)
if sys.argv[1] == "delete":
    shutil.rmtree("copy")
try:
    print(model.predict(["spell: 1"]))
except MeshrunError as error:
    print("meshrun: error:", error)
    sys.exit(error.exit_code)
"""
BASELINES = {
    "train": (*TRAIN, PAIRS, "--steps=2"),
    "validate": VALIDATE,
    "predict": (*PREDICT, MODEL, FEW),
    "eval": (*EVAL, "--eval_file=../few.tsv"),
    "data": (*MESHRUN, "data", "../few.tsv", VOCABULARY),
    "python": (sys.executable, "-c", LOAD, "keep"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    baseline: str | None  # None where the answer must come at once, before any model is opened.
    command: Sequence[str]
    says: str = ""
    never_says: str = ""
    signal_at: str = ""  # Once it has printed this, it gets SIGTERM.
    begun_at: str = ""  # For hours of real work: once it has printed this, it has not hung.


@dataclasses.dataclass(frozen=True)
class Run:
    outcome: str
    seconds: float
    peak_bytes: int
    output: str


def _table_cases(name: str, file: str) -> dict[str, Case]:
    return {
        f"{name}_train": Case("train", (*TRAIN, f"--train_file={file}", "--steps=2")),
        f"{name}_predict": Case("predict", (*PREDICT, MODEL, f"--input_file={file}")),
        f"{name}_eval": Case("eval", (*EVAL, f"--eval_file={file}")),
    }


CASES = {
    "closed_pipe": Case(
        "predict", ("bash", "-o", "pipefail", "-c", '"$@" | head -1', "-", *PREDICT, MODEL, MANY)
    ),
    # `timeout` passes a signal on to its whole process group, as it does when its time is up.
    "sigterm_in_validation": Case(
        "validate", ("timeout", "600", *VALIDATE), "Stopped by SIGTERM", signal_at="Validating."
    ),
    "memory_limit": Case(None, (*BASELINES["train"], "--memory_limit=1e400"), "memory_limit must"),
    "deleted_folder": Case("python", (sys.executable, "-c", LOAD, "delete")),
    **_table_cases("parquet", str(DATA / "cases" / "one_value_repeated.parquet")),
    **_table_cases("arrow_dictionary", "../dictionary.arrow"),
    **_table_cases("arrow_run_end", "../run_end.arrow"),
    **_table_cases("arrow_compressed", "../compressed.arrow"),
    "token_id": Case("predict", (*PREDICT, "--pretrained=../token_id", FEW)),
    "many_samples": Case(
        "predict", (*PREDICT, MODEL, MANY, "--temperature=1", "--num_samples=65536")
    ),
    "num_layers_json": Case("predict", (*PREDICT, "--pretrained=../num_layers", FEW)),
    "num_layers_gin": Case("train", (*BASELINES["train"], "--gin_param=num_layers=1000000000")),
    "extra_ids": Case("train", (*BASELINES["train"], "--extra_ids=1000000000000")),
    "epochs": Case("train", (*TRAIN, PAIRS, "--epochs=100000"), begun_at="\nstep 1"),
    "long_line_train": Case("train", (*TRAIN, "--train_file=../long.tsv", "--steps=2")),
    "long_line_predict": Case("predict", (*PREDICT, MODEL, "--input_file=../long.txt")),
    "samples_without_temperature": Case(
        None, (*BASELINES["predict"], "--num_samples=4"), "--temperature"
    ),
    "data_advice": Case(
        "data", (*MESHRUN, "data", "../code.tsv", VOCABULARY), never_says="--add_tokens"
    ),
    "num_beams": Case(None, (*BASELINES["predict"], "--num_beams=4"), "--beam_size"),
    "max_new_tokens": Case(None, (*BASELINES["predict"], "--max_new_tokens=4"), "--max_decode_"),
    "report_to": Case(None, (*BASELINES["train"], "--report_to=wandb"), "TensorBoard"),
}


def write_inputs(folder: Path) -> None:
    pairs = (REFERENCE / "train.tsv").read_text().splitlines(keepends=True)[:16]
    line = "one two " * (15_000_000 // 8)
    texts = {
        "few.tsv": "".join(pairs),
        "few.txt": "".join(f"spell: {number}\n" for number in range(16)),
        "many.txt": "".join(f"spell: {number}\n" for number in range(5000)),
        "long.tsv": "".join([*pairs, f"{line}\tone\n"]),
        "long.txt": f"{line}\n",
        "code.tsv": "".join(f"spell: {number}\tone < {{two}}\n" for number in range(16)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    write_arrow_twins(folder)
    start = f"--pretrained={REFERENCE / 't5_1_1' / 'model.ckpt-1200'}"
    export = (
        *MESHRUN,
        "export",
        start,
        VOCABULARY,
        "--format=huggingface",
        "--export_dir=../model",
    )
    run_ordinary(export, folder)
    for copy, file, changes in (
        ("token_id", "added_tokens.json", {"<far>": 10**10}),
        ("num_layers", "config.json", {"num_layers": 10**9}),
    ):
        path = Path(shutil.copytree(folder / "model", folder / copy), file)
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )
    (folder / "token_id" / "tokenizer.json").unlink(missing_ok=True)  # It would be read instead.


def write_arrow_twins(folder: Path) -> None:
    """Like one_value_repeated.parquet, each has 3,000 rows with one text of 8 MB."""
    text, rows = "one two " * 10**6, 3000

    def write(name: str, column: pa.Array, times: int = 1, codec: str | None = None) -> None:
        table = pa.table({"text": column, "label": ["one"] * len(column)})
        options = pa.ipc.IpcWriteOptions(compression=codec)
        with pa.ipc.new_stream(str(folder / name), table.schema, options=options) as writer:
            for _ in range(times):
                writer.write_table(table)

    write("dictionary.arrow", pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text]))
    write("run_end.arrow", pa.RunEndEncodedArray.from_arrays([rows], [text]))
    write("compressed.arrow", pa.array([text] * 30), rows // 30, "zstd")


def run(case: Case, folder: Path, most_seconds: float, most_bytes: float) -> Run:
    with tempfile.TemporaryDirectory(dir=folder) as place:
        log = Path(place, "output")
        variables = {"MESHRUN_CACHE_DIR": f"{place}/cache", "PYTHONPATH": str(ROOT)}
        with log.open("w") as output:
            process = subprocess.Popen(
                case.command,
                cwd=place,
                env={**os.environ, **variables, "JAX_PLATFORMS": "cpu"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        began, peak, outcome, signal_at = time.monotonic(), 0, "", case.signal_at
        try:
            while not outcome and process.poll() is None:
                time.sleep(0.02)
                peak = max(peak, resident_bytes(process.pid))
                said = log.read_text(errors="replace") if signal_at or case.begun_at else ""
                if signal_at and signal_at in said:
                    signal_at = ""
                    process.terminate()
                if peak > most_bytes:
                    outcome = "PASSED THE MEMORY CAP"
                elif time.monotonic() - began > most_seconds:
                    outcome = "PASSED THE TIME CAP"
                elif case.begun_at and case.begun_at in said:
                    outcome = "began its work"
        finally:
            seconds = time.monotonic() - began
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        code, said = process.wait(), log.read_text(errors="replace")
    return Run(outcome or outcome_of(case, code, said), seconds, peak, said)


def resident_bytes(process_id: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(process_id)
        for one in (process, *process.children(recursive=True)):
            total += one.memory_info().rss
    return total


def outcome_of(case: Case, code: int, output: str) -> str:
    """Failures are in capitals."""
    # --verbose shows the traceback behind a message, and such a run is judged by its last line.
    has_message = output.rstrip().rpartition("\n")[2].startswith("meshrun: error: ")
    if "Traceback" in output and not (has_message and "--verbose" in case.command):
        return "TRACEBACK"
    if case.says not in output or (case.never_says and case.never_says in output):
        return "WRONG MESSAGE"
    if code in (0, 128 + signal.SIGPIPE):
        return "quiet exit" if code else "finished"
    return f"one message, exit {code}" if has_message else f"EXIT {code} WITH NO MESSAGE"


def run_ordinary(command: Sequence[str], folder: Path) -> Run:
    done = run(Case(None, command), folder, math.inf, math.inf)
    if done.outcome != "finished":
        raise SystemExit(f"An ordinary command failed: {command}\n{done.output}")
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; see --help")
    rows = []
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        write_inputs(folder)
        baseline = functools.cache(lambda name: run_ordinary(BASELINES[name], folder))
        for name in names:
            case = CASES[name]
            own = baseline(case.baseline) if case.baseline else Run("", 0, 0, "")
            caps = (own.seconds + SPARE_SECONDS, own.peak_bytes + SPARE_BYTES)
            done = run(case, folder, *caps)
            ending = done.output.splitlines()[-12 if done.outcome.isupper() else -1 :]
            print(
                f"{name}: {done.outcome}", *(line[:240] for line in ending), sep="\n  ", flush=True
            )
            mebibytes = [one.peak_bytes // 2**20 for one in (done, own)]
            rows.append([name, done.outcome, done.seconds, own.seconds, *mebibytes])
    headers = ["case", "outcome", "s", "baseline s", "peak MiB", "baseline MiB"]
    print(f"\n{tabulate(rows, headers, 'github', floatfmt='.1f')}")
    return int(any(row[1].isupper() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
