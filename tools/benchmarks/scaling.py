"""The input pipeline alone, and how a step scales with its microbatches.

python tools/benchmarks/scaling.py
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import in_process
import workload

MODEL = "google-t5/t5-small"
LENGTHS = {"inputs": 128, "targets": 32}


def input_pipeline(pairs: Path) -> None:
    """From opening the file to the last packed batch of an epoch, in seconds of all threads."""
    import numpy as np

    from meshrun.data.batches.file_data import FileData
    from meshrun.data.batches.token_store import TokenStore
    from meshrun.data.readers.read_options import ReadOptions
    from meshrun.models import vocabulary_files

    words = vocabulary_files.named(MODEL, None, None)
    print("| Pass over the file | Real tokens a second and core |\n|---|---|")
    for name in ("First, which tokenizes", "Second"):
        began = time.process_time()
        with contextlib.closing(TokenStore([str(pairs)], words, ReadOptions())) as store:
            batches = FileData(store, LENGTHS, seed=0, epochs=1).batches(16, None)
            tokens = sum(np.count_nonzero(b.features[n]) for b in batches for n in LENGTHS)
        print(f"| {name} | {tokens / (time.process_time() - began):,.0f} |", flush=True)


def microbatches(support: ModuleType, pairs: Path, count: int) -> str:
    import jax

    from meshrun.runtime.xla import costs

    arguments = [
        *("--gin_file=models/t5.1.0.small.gin", f"--vocabulary={MODEL}", "--device=cpu"),
        *(f"--{name[:-1]}_sequence_length={length}" for name, length in LENGTHS.items()),
        *(f"--train_file={pairs}", f"--model_dir={pairs.parent / 'model'}", "--steps=1"),
        f"--batch_size={4 * count}",
        *support.bind("num_layers = 2", f"{support.MICROBATCH} = 512"),
    ]
    with contextlib.redirect_stdout(io.StringIO()), support.training_step(*arguments) as run:
        step = run.step
        lowered, began = step.lowered, time.perf_counter()
        lowered.compile()
        compiling = time.perf_counter() - began
        state = run.first_state()
        batch, times = step.put_batch(next(run.data.batches(4 * count, None)).features), []
        for number in range(4):
            began = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, batch, number, 0))
            times.append(time.perf_counter() - began)
    seconds, memory = statistics.median(times[1:]), costs.bytes_per_device(step.compiled) / 2**20
    times_taken = f"{seconds:.2f} s | {seconds / count:.2f} s | {compiling:.1f} s"
    return f"| {count} | {times_taken} | {memory:.0f} MiB |"


if __name__ == "__main__":
    tests_support = in_process.start()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MESHRUN_CACHE_DIR"] = scratch
        file = workload.write_pairs(Path(scratch, "pairs.tsv"), 200_000)
        input_pipeline(file)
        print("\n| Microbatches | Step | For each | Compiling | Memory |\n|---|---|---|---|---|")
        for microbatch_count in (2, 4, 8, 16):
            print(microbatches(tests_support, file, microbatch_count), flush=True)
