"""Times each fused attention kernel with other block sizes, for meshrun/kernels/tilings.py."""

import concurrent.futures
import dataclasses
import functools
import itertools
import statistics
import timeit
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshrun.kernels import fused_attention, plain_attention, tilings
from meshrun.kernels.plain_attention import Operands
from meshrun.kernels.tilings import Tiling, Tilings
from prove_gpu.context import Context, Figures
from prove_gpu.folder import ProofError
from prove_gpu.kernels import TOLERANCE, both_passes, needs_interpreter, shape_of
from prove_gpu.workloads import Layer, Workload

# The gradients that need each backward kernel. XLA drops the kernels whose results are unused.
_GRADIENTS = {"queries": ["q"], "keys": ["k", "v"], "bias": ["bias"]}


def tune(context: Context) -> Iterator[Figures]:
    """For each kernel, finds the best blocks, and then the best warps and stages for those."""
    workload, found = context.workload, {}
    for layer in workload.tuned:
        timer = _Timer(layer, workload)
        best = tilings.for_heads(layer.head_size * jnp.dtype(layer.dtype).itemsize)
        trials = {}
        for kernel in ("forward", "queries", "keys", *(["bias"] if timer.has_bias else [])):
            times = timer.try_tiles(kernel, best, _blocks(kernel, best, layer, workload))
            launches = [
                dataclasses.replace(min(times, key=times.get), warps=warps, stages=stages)
                for warps, stages in itertools.product(workload.warps, workload.stages)
            ]
            times |= timer.try_tiles(kernel, best, [t for t in launches if t not in times])
            best = dataclasses.replace(best, **{kernel: min(times, key=times.get)})
            trials[kernel] = {str(tile): seconds for tile, seconds in times.items()}
        found[str(layer)] = {"best": str(best), **timer.compare(best), "trials": trials}
        yield {"layers": found}
        if not found[str(layer)]["difference"] <= TOLERANCE:
            raise ProofError(f"For {layer}, the tuned kernels differ from today's: {best}")


def _blocks(kernel: str, tiles: Tilings, layer: Layer, workload: Workload) -> list[Tiling]:
    """Returns today's tiling, and those whose blocks are not twice what they must hold."""

    def sizes(length: int) -> list[int]:
        return [size for size in workload.blocks if size < 2 * length] or [min(workload.blocks)]

    sides = (layer.memory, layer.length) if kernel == "keys" else (layer.length, layer.memory)
    others = (Tiling(*pair) for pair in itertools.product(*map(sizes, sides)))
    fitting = [tile for tile in others if kernel != "bias" or tile.own == tile.other]
    return list(dict.fromkeys([getattr(tiles, kernel), *fitting]))


class _Timer:
    """Times one layer's kernels on full rows of random numbers."""

    def __init__(self, layer: Layer, workload: Workload) -> None:
        shape, heads = shape_of(layer), workload.base.num_heads
        rows, keys = workload.tuning_tokens // layer.memory, iter(range(5))

        def normal(*sizes: int) -> Any:
            return jax.random.normal(jax.random.key(next(keys)), sizes, layer.dtype)

        lengths = (layer.length, layer.memory, layer.memory, layer.length)
        q, k, v, self._d_out = (normal(rows, n, heads, layer.head_size) for n in lengths)
        segments = (jnp.ones((rows, length), jnp.int32) for length in lengths[:2])
        bias = normal(heads, layer.length + layer.memory - 1) if shape.has_bias else None
        self._x = Operands(q * layer.head_size**-0.5, k, v, *segments, bias)
        self._causal, self._interpret = shape.causal, needs_interpreter()
        self._saved = jax.jit(functools.partial(self._one_kernel, "forward", None))(self._x)
        self.has_bias = shape.has_bias

    def try_tiles(
        self, kernel: str, tiles: Tilings, tried: Sequence[Tiling]
    ) -> dict[Tiling, float]:
        """Returns the seconds of each tiling that this GPU can run."""
        arguments, times = (self._x, *self._saved, self._d_out), {}

        def compile_with(tile: Tiling) -> Any:
            changed = dataclasses.replace(tiles, **{kernel: tile})
            one = functools.partial(self._one_kernel, kernel, changed)
            return jax.jit(one).lower(*arguments).compile()

        with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling is most of the time.
            programs = {tile: pool.submit(compile_with, tile) for tile in tried}
        for tile, program in programs.items():
            try:
                times[tile] = self._seconds(program.result(), *arguments)
            except Exception as error:  # Such as for too much shared memory.
                if tile == getattr(tiles, kernel):
                    raise
                print(f"{kernel}, {tile}: {error}")
        return times

    def compare(self, tuned: Tilings) -> Figures:
        """Times both passes in each form, and compares the tuned kernels' results with today's."""
        fused = functools.partial(
            both_passes, fused_attention, self._causal, interpret=self._interpret
        )
        forms = {
            "plain": jax.jit(functools.partial(both_passes, plain_attention, self._causal)),
            "fused": jax.jit(fused),
            "tuned": jax.jit(functools.partial(fused, tiles=tuned)),
        }
        arguments = (self._x, self._d_out)
        results = (jax.tree.leaves(forms[name](*arguments)) for name in ("fused", "tuned"))
        differences = [abs(a - b).max() / abs(a).max() for a, b in zip(*results, strict=True)]
        return {
            "rows": len(self._x.q),
            "seconds": {name: self._seconds(form, *arguments) for name, form in forms.items()},
            "difference": float(jnp.stack(differences).max()),
        }

    def _one_kernel(self, kernel: str, tiles: Tilings | None, x: Operands, *saved: Any) -> Any:
        """The keys' and the bias's kernels need the queries', whose time is then in theirs."""
        if kernel == "forward":
            return fused_attention.forward(x, self._causal, self._interpret, tiles)
        gradients = fused_attention.backward(x, *saved, self._causal, self._interpret, tiles)
        return [getattr(gradients, name) for name in _GRADIENTS[kernel]]

    def _seconds(self, program: Any, *arguments: Any) -> float:
        calls = 1 if self._interpret else 20

        def run() -> None:
            jax.block_until_ready([program(*arguments) for _ in range(calls)])

        return statistics.median(timeit.repeat(run, number=1, repeat=6)[1:]) / calls
