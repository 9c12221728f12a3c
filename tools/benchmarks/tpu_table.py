"""The table of docs/benchmarks.md: what the TPU compiler needs for T5, against the estimate.

    python tools/benchmarks/tpu_table.py [MODEL ...]

Needs the `tpu` extra and no TPU. On two cores, a row takes minutes; 11B needs 22 GiB.
"""

import json
import subprocess
import sys

ROWS = {
    "small": ["--target=v3-8", "--batch_size=128"],
    "base": ["--target=v5litepod-8", "--batch_size=256"],
    "large": ["--target=v6e-4", "--batch_size=128"],
    "3B": ["--target=v5litepod-16", "--batch_size=32"],
    "11B": ["--target=v4-32", "--batch_size=8"],
}


def row(model: str) -> str:
    lengths = ["--input_sequence_length=512", "--target_sequence_length=114"]
    arguments = [
        "plan",
        "--json",
        "--rewrites=no",
        f"--gin_file=models/t5.1.0.{model}.gin",
        *lengths,
        *ROWS[model],
    ]
    done = subprocess.run(
        [sys.executable, "-m", "meshrun", *arguments], capture_output=True, check=True
    )
    plan = json.loads(done.stdout)
    compiled, estimated = plan["bytes_per_device"], plan["estimated_bytes_per_device"]
    cells = [
        model,
        ROWS[model][0].partition("=")[2],
        plan["batch_size"],
        f"`{plan['mesh_shape']}`",
        plan["num_microbatches"],
        f"{compiled / 2**30:.2f} of {plan['capacity_bytes'] / 2**30:.0f}",
        f"{estimated / 2**30:.2f} ({estimated / compiled - 1:+.0%})",
    ]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    for name in sys.argv[1:] or ROWS:
        print(row(name), flush=True)
