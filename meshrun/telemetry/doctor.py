"""`meshrun doctor`: what the host has, what the runtime sees, and how to close the gap."""

import contextlib
import importlib.metadata
import io
import platform
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshrun import __version__, console, versions
from meshrun.devices import hardware, runtime, specs
from meshrun.errors import MeshrunError, PlacementError, summarize

_PACKAGES = re.compile(
    r"jax.*|libtpu.*|tensorflow(-text|-datasets)?|mesh-tensorflow|t5|seqio.*|gin-config|numpy|orbax.*"
)
_VARIABLES = re.compile(r"(JAX|XLA|TPU|LIBTPU|CUDA|NVIDIA|NCCL|MESHRUN)_.*|LD_LIBRARY_PATH")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")
_RUN_ONLY = "prepared jobs (`meshrun train --job`); preparing needs TensorFlow, Mesh-TF, t5 and gin"
_MATRIX_SIDE = {"cpu": 1024, "gpu": 8192, "tpu": 8192}


def examine(cpu_devices: int | None, import_libraries: Callable[[], object]) -> None:
    host = hardware.inspect_host()
    with contextlib.redirect_stdout(io.StringIO()):  # Its complaints are ours to make.
        devices = runtime.select("auto", cpu_devices, None, strict=False)
    local = [device for device in devices.usable if device.process_index == jax.process_index()]
    problems = [] if cpu_devices else mismatches(host, devices.found, devices.failure)
    # After jax's runtime, whose libraries must load first.
    problems += _library_problems(import_libraries) if versions.can_prepare() else []
    installed = {
        (p.name or "").replace("_", "-").lower(): p.version
        for p in importlib.metadata.distributions()
    }
    variables = {
        k: "(hidden)" if _SECRET.search(k) else v
        for k, v in host.environment.items()
        if _VARIABLES.fullmatch(k)
    }
    driver = f" (driver {host.driver})" if host.driver else ""
    console.table(
        [
            (
                "meshrun",
                f"{__version__} on Python {platform.python_version()}, {platform.platform()}",
            ),
            (
                "hardware",
                f"{console.counted(host.gpus, 'GPU')}{driver}, "
                f"{console.counted(host.tpu_chips, 'TPU chip')}",
            ),
            ("runtime sees", str(devices.as_target())),
            ("can run", "every command" if versions.can_prepare() else _RUN_ONLY),
            (
                "versions",
                " ".join(
                    f"{n}=={v}" for n, v in sorted(installed.items()) if _PACKAGES.fullmatch(n)
                ),
            ),
            (
                "variables",
                " ".join(f"{k}={v!r}" for k, v in sorted(variables.items())) or "none set",
            ),
            *((runtime.name_of(device), _checked(_matmul, device, problems)) for device in local),
            ("all-reduce", _checked(_all_reduce, local, problems)),
        ]
    )
    for problem in problems:
        console.say(f"Problem: {problem}")
    if problems:
        raise PlacementError(
            f"Found {console.counted(len(problems), 'problem')}; the fixes are above."
        )
    console.say("No problem found.")


def mismatches(host: hardware.Host, seen: Sequence[Any], failure: str) -> list[str]:
    problems = []
    for kind in runtime.ACCELERATORS:
        present, usable = host.count(kind), sum(device.platform == kind for device in seen)
        if present and not usable:
            cause = host.why_unusable(kind) or f"{failure or 'it did not start. Check the driver'}."
            problems.append(f"the runtime cannot use the {kind.upper()}: {cause}")
        elif kind == "gpu" and usable < present and "CUDA_VISIBLE_DEVICES" in host.environment:
            problems.append(
                f"CUDA_VISIBLE_DEVICES shows {usable} of {present} GPUs. Unset it to use all."
            )
    return problems


def _library_problems(import_libraries: Callable[[], object]) -> list[str]:
    try:
        import_libraries()
    except Exception as error:
        return [
            f"TensorFlow or t5 does not import ({summarize(error)}). Install meshrun in a new venv."
        ]
    return []


def _checked(check: Callable[[Any], str], subject: Any, problems: list[str]) -> str:
    try:
        return check(subject)
    except (RuntimeError, MeshrunError) as error:
        problems.append(
            f"{summarize(error)}. Check the driver, and that no other job has the device."
        )
        return "failed"


def _best_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(4):  # The first compiles.
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return min(times)


def _matmul(device: Any) -> str:
    side = _MATRIX_SIDE[device.platform]
    dtype = jnp.bfloat16 if runtime.has_bfloat16(device) else jnp.float32
    matrix = jax.device_put(
        np.random.default_rng(0).standard_normal((side, side), "f").astype(dtype), device
    )
    rate = 2 * side**3 / _best_seconds(lambda: matrix @ matrix)
    peak = specs.peak_flops(device.device_kind)
    share = f", {rate / peak:.0%} of its peak" if peak else ""
    return f"{device.device_kind}: {rate / 1e12:.3g} TFLOP/s in {jnp.dtype(dtype).name}{share}"


def _all_reduce(devices: Sequence[Any]) -> str:
    if len(devices) == 1:
        return "not needed on one device"
    mesh = jax.sharding.Mesh(np.array(devices), ("all",))
    split, whole = (jax.sharding.NamedSharding(mesh, jax.P(*axes)) for axes in (["all"], []))
    ones = jax.device_put(np.ones((len(devices), 2**22), np.float32), split)
    total = jax.jit(lambda values: values.sum(0), out_shardings=whole)
    seconds = _best_seconds(lambda: total(ones))
    if not np.all(np.asarray(total(ones)) == len(devices)):
        raise MeshrunError("An all-reduce gave a wrong sum")
    return f"16 MiB over {len(devices)} devices in {seconds * 1000:.1f} ms"
