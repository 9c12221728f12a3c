"""Peak memory of training from, and of predicting from, a file and one ten times as large.

python tools/benchmark_file_size.py
"""

import os
import sys
import tempfile
from pathlib import Path

import workload
from measure import measure

ROOT = Path(__file__).resolve().parent.parent
MESHRUN = [sys.executable, "-m", "meshrun"]
TRAINING_ROWS, PREDICTED_ROWS = 100_000, 10_000


def main(folder: Path) -> None:
    environment = {**os.environ, "MESHRUN_CACHE_DIR": str(folder / "cache")}
    data = ROOT / "tests" / "data"
    model = [
        f"--gin_file={data}/tiny.gin",
        f"--vocabulary={data}/reference/spiece.model",
        "--steps=200",
    ]

    def train(name: str, rows: int) -> list[object]:
        pairs = workload.write_pairs(folder / f"{name}.tsv", rows)
        return [*MESHRUN, "train", *model, f"--train_file={pairs}", f"--model_dir={folder / name}"]

    def predict(name: str, rows: int) -> list[object]:
        texts = workload.write_pairs(folder / f"{name}.txt", rows)
        files = [f"--input_file={texts}", f"--output_file={folder / 'out'}"]
        return [
            *MESHRUN,
            "predict",
            f"--model_dir={folder / 'warm'}",
            "--max_decode_length=2",
            *files,
        ]

    for command, rows in ((train, TRAINING_ROWS), (predict, PREDICTED_ROWS)):
        measure(command("warm", 100), environment)  # Compiling would hide the difference.
        small, large = (
            measure(command(f"x{n}", n * rows), environment).peak_bytes for n in (1, 10)
        )
        print(
            f"{command.__name__}: {rows:,} rows {small / 2**20:.0f} MiB, "
            f"{10 * rows:,} rows {large / 2**20:.0f} MiB, ratio {large / small:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
