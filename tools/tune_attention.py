"""Times each fused attention kernel with every block size, and prints the best `Tilings`.

    python tools/tune_attention.py [--batch 64] [--heads 12] [--length 512] [--head_size 64]
    python tools/tune_attention.py --compile_for L4     # Needs no GPU: do today's sizes compile?

Needs jax 0.10 or 0.11, which have Pallas's Triton backend, and no TensorFlow. Put the result in
meshrun/kernels/tilings.py. Without a GPU, it rehearses two sizes in the interpreter.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import statistics
import sys
import timeit
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from meshrun.devices import gpu_compiler, specs
from meshrun.kernels import fused_attention, plain_attention, tilings
from meshrun.kernels.plain_attention import Operands
from meshrun.kernels.tilings import Tiling, Tilings
from meshrun.xla import costs

SIZES, WARPS, STAGES = (32, 64, 128), (4, 8), (1, 2, 3)
# The gradients that need each backward kernel. XLA drops the kernels whose results are unused.
RESULTS = {"queries": ["q"], "keys": ["k", "v"], "bias": ["bias"]}


def operands(batch: int, length: int, heads: int, head_size: int, dtype: str) -> Operands:
    q, k, v = jax.random.normal(jax.random.key(0), (3, batch, length, heads, head_size), dtype)
    bias = jax.random.normal(jax.random.key(1), (heads, 2 * length - 1), dtype)
    segments = jnp.ones((batch, length), jnp.int32)
    return Operands(q * head_size**-0.5, k, v, segments, segments, bias)


def both_passes(form: Any, x: Operands, **options: Any) -> Any:
    out, saved = form.forward(x, False, **options)
    return out, form.backward(x, out, saved, x.v, False, **options)


def compiled(function: Any, *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile()


def seconds(program: Any, *arguments: Any) -> float:
    calls = 20 if jax.default_backend() == "gpu" else 1

    def run() -> None:
        jax.block_until_ready([program(*arguments) for _ in range(calls)])

    return statistics.median(timeit.repeat(run, number=1, repeat=6)[1:]) / calls


def one_kernel(kernel: str, options: dict[str, Any], x: Operands, saved: Any) -> Any:
    """The keys' and the bias's kernels need the queries', whose time is then in theirs."""
    if kernel == "forward":
        return fused_attention.forward(x, False, **options)
    gradients = fused_attention.backward(x, *saved, x.v, False, **options)
    return [getattr(gradients, name) for name in RESULTS[kernel]]


def tune(x: Operands) -> Tilings:
    interpret = jax.default_backend() != "gpu"
    best = tilings.for_heads(x.q.shape[-1] * x.q.dtype.itemsize)
    saved = jax.jit(lambda x: fused_attention.forward(x, False, interpret))(x)
    choices = [Tiling(*each) for each in itertools.product(SIZES, SIZES, WARPS, STAGES)]
    for kernel in ("forward", *RESULTS):
        times, programs = {}, {}
        fitting = [tile for tile in choices if kernel != "bias" or tile.own == tile.other]
        with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling is most of the time.
            for tile in fitting[:2] if interpret else fitting:
                tiles = dataclasses.replace(best, **{kernel: tile})
                one = functools.partial(
                    one_kernel, kernel, {"interpret": interpret, "tiles": tiles}
                )
                programs[tile] = pool.submit(compiled, one, x, saved)
        for tile, program in programs.items():
            try:
                times[tile] = seconds(program.result(), x, saved)
            except jax.errors.JaxRuntimeError as error:
                print(f"{kernel:8} {tile}: {str(error).splitlines()[0][:80]}")
            else:
                print(f"{kernel:8} {tile}: {times[tile] * 1000:.3f} ms", flush=True)
        best = dataclasses.replace(best, **{kernel: min(times, key=times.get)})
    forms = {
        "plain": functools.partial(both_passes, plain_attention),
        "fused": functools.partial(both_passes, fused_attention, interpret=interpret),
        "tuned": functools.partial(both_passes, fused_attention, interpret=interpret, tiles=best),
    }
    for name, function in forms.items():
        print(f"Both passes, {name}: {seconds(compiled(function, x), x) * 1000:.3f} ms")
    return best


def compile_for(name: str) -> None:
    """One line for each row of `tilings.for_heads`."""
    device = jax.sharding.SingleDeviceSharding(gpu_compiler.devices_of(specs.parse_target(name))[0])

    def memory(length: int, head_size: int, dtype: str) -> int:
        x = jax.eval_shape(lambda: operands(8, length, 12, head_size, dtype))
        x = x._replace(keep=jax.ShapeDtypeStruct((8, 12, length), dtype))
        step = jax.jit(functools.partial(both_passes, fused_attention), in_shardings=device)
        return costs.bytes_per_device(step.lower(x).compile(gpu_compiler.OPTIONS))

    for kind in [(64, "bfloat16"), (128, "bfloat16"), (128, "float32")]:
        growth = memory(4096, *kind) / memory(2040, *kind)
        print(*kind, f"compiles. Memory at length 4,096 over that at 2,040: {growth:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, default in {"batch": 64, "length": 512, "heads": 12, "head_size": 64}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--compile_for", metavar="GPU")
    flags = parser.parse_args()
    if flags.compile_for:
        compile_for(flags.compile_for)
    else:
        print(tune(operands(flags.batch, flags.length, flags.heads, flags.head_size, flags.dtype)))
