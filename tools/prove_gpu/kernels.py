"""Checks the fused attention kernels: their results on a device, or that they compile for one."""

import concurrent.futures
import functools
from collections.abc import Iterator
from typing import Any

import jax

from meshrun.errors import UsageError, summarize
from meshrun.kernels import attention_check, fused_attention
from meshrun.kernels.plain_attention import Operands
from meshrun.layout import specs
from meshrun.layout.forms import AttentionShape
from meshrun.runtime.devices import gpu_compiler
from meshrun.runtime.xla import costs
from meshrun.runtime.xla.kernel_trial import TOLERANCE
from prove_gpu import workloads
from prove_gpu.context import Context, Figures
from prove_gpu.folder import ProofError
from prove_gpu.workloads import Layer

_ROWS_OF_TILINGS = ((64, "bfloat16"), (128, "bfloat16"), (128, "float32"))


def shape_of(layer: Layer, has_dropout: bool = True) -> AttentionShape:
    return AttentionShape(
        layer.length,
        layer.memory,
        layer.head_size,
        layer.dtype,
        causal=layer.kind == "decoder",
        has_bias=layer.kind != "cross",
        has_dropout=has_dropout,
    )


def needs_interpreter() -> bool:
    return jax.default_backend() != "gpu"


def both_passes(form: Any, causal: bool, x: Operands, d_out: Any, **options: Any) -> Any:
    """Returns the result and the gradients, by `form`, which is the plain or the fused module."""
    out, saved = form.forward(x, causal, **options)
    return out, form.backward(x, out, saved, d_out, causal, **options)


def check(context: Context) -> Iterator[Figures]:
    """Compares each layer's result and gradients with plain attention's in float32."""

    def compile_check(layer: Layer) -> Any:
        error = functools.partial(
            attention_check.largest_error, shape_of(layer), needs_interpreter()
        )
        return jax.jit(error).lower().compile()

    found, wrong = {}, []
    with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling is nearly all of the time.
        programs = {layer: pool.submit(compile_check, layer) for layer in context.workload.checked}
        for layer, program in programs.items():
            try:
                difference = float(program.result()())
                found[str(layer)] = {"difference": difference}
                if not difference <= TOLERANCE:
                    wrong.append(f"{layer} differs by {difference:.0%}")
            except Exception as error:  # Another layer's kernels may still work.
                found[str(layer)] = {"error": str(error)}
                wrong.append(f"{layer} does not run ({summarize(error)[:200]})")
            yield {"tolerance": TOLERANCE, "layers": found}
    if wrong:
        raise ProofError(f"{len(wrong)} of {len(found)} layers fail. The first: {wrong[0]}.")


def compile_for(target: str, every_layer: bool) -> None:
    """Compiles today's blocks for a GPU that need not be here, and prints a line for each layer."""
    try:
        gpus = specs.parse_target(target)
    except UsageError as error:
        raise ProofError(str(error)) from error
    if gpus.platform != "gpu" or not gpus.has_bfloat16:
        raise ProofError(f"The kernels need a GPU from Ampere on, such as L4, and not {target}.")
    if not gpu_compiler.is_installed():
        raise ProofError("The GPU compiler is not installed. Run: pip install '.[gpu-compiler]'")
    device = jax.sharding.SingleDeviceSharding(gpu_compiler.devices_of(gpus)[0])

    def memory(layer: Layer) -> int:
        shape = shape_of(layer)
        arguments = jax.eval_shape(
            lambda: attention_check.sample(shape, shape.length, shape.memory)
        )
        passes = functools.partial(both_passes, fused_attention, shape.causal)
        lowered = jax.jit(passes, in_shardings=device).lower(*arguments)
        return costs.bytes_per_device(lowered.compile(gpu_compiler.OPTIONS))

    for heads in _ROWS_OF_TILINGS:
        short, long = (Layer("encoder", length, length, *heads) for length in (2040, 4096))
        print(f"{long}: compiles. Memory over that at 2,040: {memory(long) / memory(short):.2f}")
    for layer in workloads.FULL.checked if every_layer else workloads.layers(75, 3)[1:]:
        memory(layer)
        print(f"{layer}: compiles.", flush=True)
