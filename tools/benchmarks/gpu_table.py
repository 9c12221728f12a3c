"""The GPU table of docs/benchmarks.md: what XLA's GPU compiler makes of T5, with no GPU present.

    python tools/benchmarks/gpu_table.py [ROW ...]

Needs `tools/setup dev`, or the `gpu-compiler` extra. A row takes two to six minutes of one core.
"""

import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import gpu_compiler_path

MICROBATCH = "serialize_num_microbatches.tokens_per_microbatch_per_replica"


def base(*more: str, batch: int = 128, lengths: tuple[int, int] = (512, 114)) -> list[str]:
    return [
        *("--gin_file=models/t5.1.1.base.gin", "--target=H100", f"--batch_size={batch}"),
        *(f"--input_sequence_length={lengths[0]}", f"--target_sequence_length={lengths[1]}"),
        *(f"--gin_param={MICROBATCH} = 32768", "--gin_param=dropout_rate = 0.0", *more),
    ]


ROWS = {
    "fused": base(),
    "dropout": base("--gin_param=dropout_rate = 0.1"),
    "plain": base("--attention=plain"),
    "own_ops": base("--rewrites=no"),
    "2048": base(batch=8, lengths=(2048, 512)),
    "4096": base(batch=8, lengths=(4096, 1024)),
    "mt5": base("--vocabulary=bytes", "--extra_ids=249841"),
    "8xH100": base("--target=8xH100", batch=1024),
    "A100": base("--target=A100"),
    "L4": base("--target=L4", f"--gin_param={MICROBATCH} = 16384"),
    "xl_lora": [
        *("--gin_file=models/t5.1.1.xl.gin", "--lora_rank=8", "--target=L4", "--batch_size=8"),
        *("--input_sequence_length=512", "--target_sequence_length=128"),
    ],
}


def row(name: str) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "meshrun", "plan", "--json", *ROWS[name]],
        env=gpu_compiler_path.environment(),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    plan = json.loads(done.stdout)
    compiled, estimated = plan["bytes_per_device"], plan["estimated_bytes_per_device"]
    exchanged = [
        f"{entry['count']} {kind}, {entry['bytes'] / 4 / plan['parameters']:.3f} of the gradients"
        for kind, entry in plan["collectives"].items()
    ]
    cells = [
        name,
        f"{plan['traffic_bytes'] / 1e9:.0f} GB",
        f"{plan['estimated_step_seconds']:.3f} s",
        f"{compiled / 2**30:.1f} GiB",
        f"{estimated / compiled - 1:+.0%}",
        *exchanged,
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ROWS:
        print(row(chosen), flush=True)
