"""Describes the device and the libraries, and refuses a machine that the parts cannot run on."""

import os
import platform
from collections.abc import Iterator

import jax

import meshrun
from meshrun.layout import specs
from meshrun.runtime.devices import hardware
from prove_gpu.context import Context, Figures
from prove_gpu.folder import ProofError
from prove_gpu.prepare import why_no_gpu

_AMPERE = 8.0


def describe(context: Context) -> Iterator[Figures]:
    device, host = jax.devices()[0], hardware.inspect_host()
    if not context.prepared["rehearsal"]:
        if device.platform != "gpu":
            raise ProofError(f"jax sees no GPU: {why_no_gpu() or '`meshrun doctor` may say why.'}")
        if float(device.compute_capability) < _AMPERE:
            raise ProofError(f"{device.device_kind} is too old: the kernels need Ampere or later.")
    yield {
        "device": device.device_kind,
        "peak_flops": specs.peak_flops(device.device_kind),
        "driver": host.driver,
        "cuda": host.cuda_plugin,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "meshrun": meshrun.__version__,
    }
