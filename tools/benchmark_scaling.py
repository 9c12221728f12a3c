"""The input pipeline alone, and how a step scales with its microbatches.

python tools/benchmark_scaling.py
"""

import contextlib
import io
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workload

from meshrun.cli import quiet

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
SMALL = ["--gin_file=models/t5.1.0.small.gin", "--vocabulary=google-t5/t5-small", "--device=cpu"]
LENGTHS = ["--input_sequence_length=128", "--target_sequence_length=32", "--steps=1"]


def main(folder: Path) -> None:
    os.environ["MESHRUN_CACHE_DIR"] = str(folder / "cache")
    quiet.load_libraries(verbose=False)
    import jax
    import support

    from meshrun.program import costs

    pairs = workload.write_pairs(folder / "pairs.tsv", 100_000)
    train = [*SMALL, *LENGTHS, f"--train_file={pairs}", f"--model_dir={folder / 'model'}"]
    for count in (2, 4, 16):
        settings = support.bind("num_layers = 1", f"{support.MICROBATCH} = 256")
        with (
            contextlib.redirect_stdout(io.StringIO()),
            support.training_step(*train, *settings, f"--batch_size={2 * count}") as run,
        ):
            step = run.step
            lowered, began = step.lowered, time.perf_counter()
            lowered.compile()
            compiling = time.perf_counter() - began
            values = run.sources.values(step.variables, seed=0)
            state = {name: step.mesh.put(value, step.variables[name]) for name, value in values}
            batch, times = step.put_batch(next(run.data.batches(2 * count, None)).features), []
            for number in range(5):
                began = time.perf_counter()
                state, _ = jax.block_until_ready(step(state, batch, number, 0))
                times.append(time.perf_counter() - began)
            began = time.process_time()
            tokens = sum(
                batch.tokens for batch in itertools.islice(run.data.batches(128, None), 400)
            )
            rate = tokens / (time.process_time() - began)
        print(
            f"{count} microbatches: step {statistics.median(times[1:]):.2f} "
            f"s, compiling {compiling:.1f} s, "
            f"{costs.bytes_per_device(step.compiled) / 2**20:.0f} "
            f"MiB; input {rate:,.0f} tokens a core-second",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
