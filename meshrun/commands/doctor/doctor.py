"""`meshrun doctor`: what the host has, what the runtime sees, and how to close the gap."""

import contextlib
import importlib.metadata
import io
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from meshrun import __version__
from meshrun.cluster import hosts, slurm
from meshrun.commands import requests
from meshrun.commands.doctor import trial_step
from meshrun.errors import MeshrunError, PlacementError, UsageError, summarize
from meshrun.io import console
from meshrun.layout import specs
from meshrun.libraries import jax_support, quiet, versions
from meshrun.runtime.devices import hardware, product_speed, runtime
from meshrun.runtime.xla import out_of_memory
from meshrun.settings import Settings

Row = tuple[str, str]
PATIENCE_SECONDS = 60  # For each stage that can hang.
_PACKAGES = re.compile(
    r"jax.*|libtpu.*|tensorflow(-text|-datasets)?|mesh-tensorflow|t5|seqio.*|gin-config|numpy|orbax.*"
)
_VARIABLES = re.compile(
    r"(JAX|XLA|TPU|LIBTPU|CUDA|NVIDIA|NCCL|MESHRUN|SLURM_GPUS?)_.*|LD_LIBRARY_PATH"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")
_RUN_ONLY = "prepared jobs (`meshrun train --job`); preparing needs TensorFlow, Mesh-TF, t5 and gin"


def examine(settings: Settings, takes_step: bool) -> None:
    """Prints what it finds, and raises `PlacementError` if any of that is a problem."""
    if versions.has_estimator():  # A newer jax would break that environment.
        raise UsageError("The doctor examines the XLA engine. Run it in meshrun's own environment.")
    jax_support.refuse_if_too_old()
    host, launch = hardware.inspect_host(), settings.launch
    address = (launch.coordinator_address, launch.num_processes, launch.process_id)
    cluster = address if takes_step or address != (None, None, None) else None
    with (
        _time_limit("finding the other hosts and starting the devices"),
        contextlib.redirect_stdout(io.StringIO()),  # The doctor words the problems itself.
    ):
        devices = runtime.select("auto", launch.cpu_devices, None, strict=False, cluster=cluster)
        target = devices.as_target()
    problems = [] if launch.cpu_devices else mismatches(host, devices.found, devices.failure)
    if wrong := jax_support.problem():
        problems.append(f"{wrong}. Run: {jax_support.install_command()}")
    # After jax's runtime, whose libraries must load first.
    problems += _library_problems() if versions.can_prepare() else []
    console.table(_description(host, target))
    console.table(_measurements(devices.usable, takes_step, problems))
    found = _from_all_hosts(problems)
    for problem in found:
        console.say(f"Problem: {problem}")
    hosts.gather(None)  # Let the first host finish printing: any host's exit would end it.
    if found:
        where = "above" if hosts.is_first() else "in the first host's output"
        raise PlacementError(
            f"Found {console.counted(len(found), 'problem')}; the fixes are {where}."
        )
    console.say("No problem found.")


def _description(host: hardware.Host, target: specs.Target) -> list[Row]:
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
    gpus = console.counted(host.gpus, "GPU")
    packages = [f"{n}=={v}" for n, v in sorted(installed.items()) if _PACKAGES.fullmatch(n)]
    count = hosts.share().count
    return [
        ("meshrun", f"{__version__} on Python {platform.python_version()}, {platform.platform()}"),
        ("hardware", f"{gpus}{driver}, {console.counted(host.tpu_chips, 'TPU chip')}"),
        ("runtime sees", f"{target}, on {count} hosts" if count > 1 else str(target)),
        ("can run", "every command" if versions.can_prepare() else _RUN_ONLY),
        ("versions", " ".join(packages)),
        ("variables", " ".join(f"{k}={v!r}" for k, v in sorted(variables.items())) or "none set"),
    ]


def _measurements(devices: Sequence[Any], takes_step: bool, problems: list[str]) -> list[Row]:
    own = []
    for device in devices:
        if device.process_index == jax.process_index():
            name = runtime.name_of(device)
            own.append((name, _run_check(f"a product on {name}", _matmul, device, problems)))
    rows = [(name, text) for of_host in hosts.gather(own) for name, text in of_host]
    rows.append(("all-reduce", _run_check("an all-reduce", _all_reduce, devices, problems)))
    if takes_step:
        rows.append(("training step", _run_check("a training step", _train, devices, problems)))
    return rows


def _from_all_hosts(problems: list[str]) -> list[str]:
    by_host = hosts.gather(problems)
    if len(by_host) == 1:
        return problems
    return [f"on host {index}, {one}" for index, some in enumerate(by_host) for one in some]


@contextlib.contextmanager
def _time_limit(stage: str) -> Iterator[None]:
    """Ends the process from a thread if `stage` hangs. A stuck device never returns to Python."""

    def give_up() -> None:
        print(
            f"meshrun: error: Gave up on {stage} after {PATIENCE_SECONDS} s. Check that every "
            "host runs this command and can reach the others, and that no other job has the "
            "devices. On GPUs, NCCL_DEBUG=INFO says more.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(PlacementError.exit_code)

    timer = threading.Timer(PATIENCE_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def mismatches(host: hardware.Host, seen: Sequence[Any], failure: str) -> list[str]:
    problems = []
    # Slurm hides the GPUs of other jobs and tasks, as do people who start several processes.
    is_part = slurm.is_job(host.environment) or hosts.share().count > 1
    hides_some = "CUDA_VISIBLE_DEVICES" in host.environment and not is_part
    for kind in runtime.ACCELERATORS:
        present, usable = host.count(kind), sum(device.platform == kind for device in seen)
        if present and not usable:
            cause = host.why_unusable(kind) or f"{failure or 'it did not start. Check the driver'}."
            problems.append(f"the runtime cannot use the {kind.upper()}: {cause}")
        elif kind == "gpu" and usable < present and hides_some:
            problems.append(
                f"CUDA_VISIBLE_DEVICES shows {usable} of {present} GPUs. Unset it to use all."
            )
    return problems


def _library_problems() -> list[str]:
    try:
        if not jax_support.problem():  # That has been reported.
            jax_support.require_for_preparing()
        quiet.import_quietly("meshrun.libraries.compat")
    except UsageError as error:
        return [str(error)]
    except Exception as error:
        return [
            f"TensorFlow or t5 does not import ({summarize(error)}). Install meshrun in a new venv."
        ]
    return []


def _run_check(stage: str, check: Callable[[Any], str], subject: Any, problems: list[str]) -> str:
    """Returns the check's result in words. A failure is added to `problems`."""
    try:
        with _time_limit(stage):
            return check(subject)
    except (RuntimeError, ValueError, MeshrunError) as error:
        cause = f"{summarize(error)}. Check the driver, and that no other job has the device."
        if out_of_memory.is_outside_pool(error):
            cause = str(out_of_memory.smaller_pool_error(error, is_training=False))
        problems.append(f"{stage} failed: {cause}")
        return "failed"


def _matmul(device: Any) -> str:
    rate, dtype = product_speed.flops_per_second(device), product_speed.fastest_dtype(device)
    peak = specs.peak_flops(device.device_kind)
    share = f", {rate / peak:.0%} of its peak" if peak else ""
    return f"{device.device_kind}: {rate / 1e12:.3g} TFLOP/s in {dtype.name}{share}"


def _all_reduce(devices: Sequence[Any]) -> str:
    if len(devices) == 1:
        return "not needed on one device"
    mesh = jax.sharding.Mesh(np.array(devices), ("all",))
    split, whole = (jax.sharding.NamedSharding(mesh, jax.P(*axes)) for axes in (["all"], []))
    row = np.ones((1, 2**22), np.float32)
    ones = jax.make_array_from_callback((len(devices), row.size), split, lambda _: row)
    total = jax.jit(lambda values: values.sum(0), out_shardings=whole)
    seconds = product_speed.best_seconds(lambda: total(ones))
    if not np.all(np.asarray(total(ones)) == len(devices)):
        raise MeshrunError("the sum is wrong")
    return f"16 MiB over {len(devices)} devices in {seconds * 1000:.1f} ms"


def _train(devices: Sequence[Any]) -> str:
    outcomes = trial_step.take(devices)
    own = [(runtime.name_of(one.device), one.loss, one.is_right) for one in outcomes]
    results = [result for of_host in hosts.gather(own) for result in of_host]
    if wrong := [name for name, _, is_right in results if not is_right]:
        if all(one.is_right for one in outcomes):
            return f"wrong on {console.listed(wrong)}"  # Their own hosts report the problem.
        raise MeshrunError(f"the result on {console.listed(wrong)} is not the CPU's")
    loss = np.mean([loss for _, loss, _ in results])
    return f"loss {loss:.4f}; right on {len(results)} of {console.counted(len(devices), 'device')}"


def run(flags: requests.Flags) -> None:
    examine(requests.settings_of(flags), bool(flags.run))
