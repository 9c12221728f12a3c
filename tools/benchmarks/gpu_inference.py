"""What XLA's GPU compiler makes of decoding and scoring for an H100, with no GPU present.

    python tools/benchmarks/gpu_inference.py {step,scoring} [flags of meshrun predict]

It needs `tools/setup dev`. The model is t5-small, unless the flags name another.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import absent_devices
import gpu_compiler_path

from meshrun.inference import program_kinds
from meshrun.inference.decoding.slots import TOKENS_PER_VISIT
from meshrun.layout import specs
from meshrun.runtime.xla import costs, roofline

TARGET = "H100"


def step(prepared: absent_devices.Prepared) -> None:
    """The bytes that a greedy step moves for one token in every slot."""
    for inputs, outputs in ((64, 64), (512, 64)):
        slots = prepared.slots(prepared.job.inference.search, inputs, outputs)
        kernels = roofline.kernels(slots.compiled.as_text(), specs.chip_of(TARGET))
        moved = sum(kernel.traffic_bytes for kernel in kernels) / TOKENS_PER_VISIT["gpu"]
        weights = sum(v.size * v.item_bytes for v in slots.portable.held_variables.values())
        print(
            f"| {slots.count} slots, caches of {inputs}/{outputs} | {moved / 1e6:.0f} MB a token | "
            f"{weights / 1e6:.0f} MB of weights |"
        )


def scoring(prepared: absent_devices.Prepared) -> None:
    """The memory that scoring one pair takes, with both its texts of one length."""
    job = prepared.job
    for length in (4096, 8192):
        lengths = (("inputs", length), ("targets", length))
        compiled = prepared.program(
            job.request(program_kinds.scoring(job.model), 1, lengths)
        ).compiled
        whole, scratch = (
            costs.bytes_per_device(compiled),
            compiled.memory_analysis().temp_size_in_bytes,
        )
        sizes = f"{whole / 2**20:.1f} MiB | {scratch / 2**20:.0f} MiB of scratch"
        print(f"| Scoring at {length:,} | {sizes} |")


if __name__ == "__main__":
    if str(gpu_compiler_path.FOLDER) not in os.environ.get("PYTHONPATH", ""):
        os.execve(sys.executable, [sys.executable, *sys.argv], gpu_compiler_path.environment())
    part, *flags = sys.argv[1:]
    has_model = any(flag.startswith(("--pretrained", "--model_dir")) for flag in flags)
    model = [] if has_model else ["--pretrained=google-t5/t5-small"]
    with absent_devices.prepared(TARGET, [*model, *flags]) as ready:
        {"step": step, "scoring": scoring}[part](ready)
