"""Times t5-small's encoder on STS-B's test sentences, in meshrun and sentence-transformers.

    python tools/benchmarks/embedding.py FOLDER [speed] [memory]

FOLDER has the data sets that docs/benchmarks.md lists. It needs tools/peers/install and a machine
with nothing else to do. The programs take turns, a pass each, while the others are stopped.
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import numpy as np
import peer_environment
import real_data
from figures import HEADER, peak, row, spread
from measure import measure, passes_in_turns

import meshrun
from meshrun.cli import huge_pages

MODEL, PASSES = "google-t5/t5-small", 3


def our_passes(texts: str, output: str) -> None:
    huge_pages.restart_with_them()  # As the command does.
    model = meshrun.load(MODEL, device="cpu")
    for number in range(1 + PASSES):
        np.save(output, model.embed(Path(texts).read_text().splitlines()))
        print("pass done" if number else "warm", flush=True)


def speed(texts: Path, environment: dict[str, str]) -> None:
    files = {"meshrun": texts.with_name("ours.npy")}
    commands = {"meshrun": [sys.executable, __file__, "--passes", texts, files["meshrun"]]}
    for batch in (32, 64, 128):
        name = f"sentence-transformers, batches of {batch}"
        files[name] = texts.with_name(f"{batch}.npy")
        commands[name] = peer_environment.command(
            "embed.py", MODEL, texts, PASSES, files[name], batch
        )
    figures = {}
    for name, seconds in passes_in_turns(commands, environment, PASSES).items():
        median, text = spread(seconds)
        difference = np.abs(np.load(files[name]) - np.load(files["meshrun"])).max()
        figures[name] = median, f"{text}; within {difference:.0e}" if difference else text
    row(f"{len(np.load(files['meshrun'])):,} sentences", figures)


def memory(texts: Path, environment: dict[str, str]) -> None:
    """The whole command's peak, once its programs are cached."""
    more = texts.with_name("more")
    more.write_text(texts.read_text() * 10)
    command = [sys.executable, "-m", "meshrun", "embed", f"--pretrained={MODEL}", "--device=cpu"]
    command.append(f"--output_file={texts.with_name('out.parquet')}")
    for number, file in enumerate((texts, texts, more)):
        run = measure([*command, f"--input_file={file}"], environment)
        if number:
            row(f"{len(file.read_text().splitlines()):,} texts to Parquet", {"meshrun": peak(run)})


if __name__ == "__main__":
    data, *parts = sys.argv[1:]
    if data == "--passes":
        sys.exit(our_passes(*parts))
    print(f"{os.cpu_count()} cores\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        sentences = Path(scratch, "sentences")
        sentences.write_text("".join(f"{one}\n" for one in real_data.sts_sentences(Path(data))))
        for part in parts or ("speed", "memory"):
            variables = {**os.environ, "MESHRUN_CACHE_DIR": f"{scratch}/cache"}
            {"speed": speed, "memory": memory}[part](sentences, variables)
