"""Runs a step that `meshrun plan --save_program` wrote, on random weights and tokens.

    python tools/replay.py FILE [--steps N]

Needs jax, numpy, and flatbuffers, which jax reads exported programs with. No TensorFlow.
"""

import argparse
import json
import math
import statistics
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from meshrun.layout.specs import peak_flops
from meshrun.telemetry.placement import trace


def random_arguments(exported: Any, description: dict[str, Any], mesh: Any) -> tuple[Any, ...]:
    random = np.random.default_rng(0)

    def value(name: str, aval: Any) -> np.ndarray:
        if name in description["weights"]:
            return random.standard_normal(aval.shape, np.float32) * 0.02
        if name in ("inputs", "targets"):
            return random.integers(3, description["vocabulary_size"], aval.shape)
        if name.endswith("_position"):
            return np.broadcast_to(np.arange(aval.shape[-1]), aval.shape)
        return np.full(aval.shape, name.endswith("_segmentation"))

    avals, _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    shardings, _ = jax.tree.unflatten(exported.in_tree, exported.in_shardings_jax(mesh))
    return jax.tree.map_with_path(
        lambda path, aval, sharding: jax.device_put(
            value(getattr(path[-1], "key", ""), aval).astype(aval.dtype), sharding
        ),
        avals,
        shardings,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--steps", type=int, default=10)
    flags = parser.parse_args()
    with zipfile.ZipFile(flags.file) as archive:
        description = json.loads(archive.read("step.json"))
        exported = jax.export.deserialize(bytearray(archive.read("step.jax_export")))
    names, sizes = zip(*description["mesh"], strict=True)
    devices = jax.devices()[: math.prod(sizes)]
    if len(devices) < math.prod(sizes):
        sys.exit(
            f"The step needs {math.prod(sizes)} devices, and "
            f"jax sees {len(devices)}. Plan for those."
        )
    mesh = jax.sharding.Mesh(np.array(devices).reshape(sizes), names)
    state, *inputs = random_arguments(exported, description, mesh)
    step = jax.jit(exported.call, donate_argnums=0).lower(state, *inputs).compile()
    times = []
    for _ in range(flags.steps + 2):
        began = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, *inputs))
        times.append(time.perf_counter() - began)
    times = times[2:]
    seconds, peak = statistics.median(times), peak_flops(devices[0].device_kind)
    rate = description["flops"] / seconds / len(devices)
    memory = step.memory_analysis()
    print(f"devices      {len(devices)} x {devices[0].device_kind}, jax {jax.__version__}")
    print(
        f"step time    {seconds:.4f} s (from {min(times):.4f} to "
        f"{max(times):.4f}); loss {metrics['loss']:.3f}"
    )
    print(
        f"utilization  {rate / 1e12:.3g} TFLOP/s a device, "
        + (f"{rate / peak:.1%} of peak" if peak else "peak unknown")
    )
    print(
        f"memory       {(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30:.2f} "
        "GiB a device"
    )
    _, seen_by_profiler = trace.run_traced(lambda: step(state, *inputs), devices[0].platform)
    for ordinal, seen in sorted(seen_by_profiler.activity.items()):
        print(
            f"placement    {devices[0].platform}:{ordinal} ran "
            f"{len(seen.ops):,} ops, busy {seen.busy_seconds:.4f} s"
        )


if __name__ == "__main__":
    main()
