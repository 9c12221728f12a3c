"""Starts XLA's runtime and picks the devices for a run."""

import contextlib
import dataclasses
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from meshrun.cluster import hosts
from meshrun.errors import PlacementError, UsageError, summarize
from meshrun.io import console
from meshrun.layout import Target
from meshrun.libraries import quiet
from meshrun.runtime.devices import compile_cache, hardware, host_memory

ACCELERATORS = ("tpu", "gpu")
_PLUGIN_LOGGER = "jax._src.xla_bridge"
_DEVICE_NAME = re.compile(r"(?:.*/)?(?:device:)?(cpu|gpu|tpu):(\d+)", re.IGNORECASE)
# Split devices take turns on the cores, so one can wait long for another.
_CPU_COLLECTIVE_FLAGS = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=3600 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=7200"
)
_started_platforms: list[str] | None = None  # jax starts once in a process.


@dataclasses.dataclass(frozen=True)
class Devices:
    usable: tuple[Any, ...]  # Those that the mesh may cover, in order.
    found: tuple[Any, ...]  # All that could have done the work.
    are_named: bool = False
    failure: str = ""  # What an accelerator's runtime said, if it did not start.

    @property
    def platform(self) -> str:
        return str(self.usable[0].platform)

    def as_target(self) -> Target:
        local = [device for device in self.usable if device.process_index == jax.process_index()]
        if self.platform == "cpu":
            memory: int | None = host_memory.total_bytes() * 3 // 4 // max(1, len(local))
        else:
            limits = [(device.memory_stats() or {}).get("bytes_limit") for device in local]
            memory = min(filter(None, limits), default=None)
        # Every host must come to the same plan.
        has_vnni = self.platform == "cpu" and hardware.has_vnni()
        own = memory, all(map(has_bfloat16, local)), len(local), has_vnni
        memories, fast, counts, vnni = zip(*hosts.gather(own), strict=True)
        memory = min(filter(None, memories), default=None)
        kind, count, per_host = self.usable[0].device_kind, len(self.usable), math.gcd(*counts)
        return Target(self.platform, kind, count, memory, all(fast), per_host, has_vnni=all(vnni))


def has_bfloat16(device: Any) -> bool:
    is_ampere_or_later = float(getattr(device, "compute_capability", 0)) >= 8
    return bool(device.platform == "tpu" or (device.platform == "gpu" and is_ampere_or_later))


def host_cpu() -> Devices:
    """Returns one CPU device of a runtime that has started, whatever else it has."""
    cpu = (jax.local_devices(backend="cpu")[0],)
    return Devices(cpu, cpu)


def name_of(device: Any) -> str:
    return f"{device.platform}:{device.id}"


def select(
    wanted: str,
    cpu_devices: int | None,
    names: Sequence[str] | None,
    strict: bool,
    cluster: tuple[str | None, int | None, int | None] | None = None,
) -> Devices:
    """Starts the runtime, and returns the devices for --device (`wanted`) and mesh_devices.

    It looks for other hosts only if `cluster` is given.
    """
    kind, indices = parse_names(names) if names else (None, [])
    if cpu_devices and {wanted, kind} & set(ACCELERATORS):
        raise UsageError(
            "--cpu_devices rehearses a mesh on the CPU, but --device or mesh_devices asks for "
            "an accelerator. Drop one of them, or name cpu:0, cpu:1, ... in mesh_devices."
        )
    if wanted == "auto":
        wanted = kind or ("cpu" if cpu_devices else "auto")
    host = hardware.inspect_host()
    cpu_count = cpu_devices or (max(indices) + 1 if kind == "cpu" else None)
    if cluster:
        tpu_chips = host.tpu_chips if wanted in ("auto", "tpu") else 0
        hosts.join(*cluster, tpu_chips, host.gpus if wanted in ("auto", "gpu") else 0)
    failure = _start(host, wanted, cpu_count)
    hosts.note_runtime_started()
    found = {name: _devices(name) for name in ACCELERATORS}
    for name in ACCELERATORS:
        is_expected = wanted == name or (wanted == "auto" and host.count(name))
        if is_expected and not found[name] and not (wanted == "auto" and any(found.values())):
            _report_missing(host, name, wanted == name, failure, strict)
            wanted, kind, indices = "cpu", None, []
    if kind not in (None, wanted):
        raise UsageError(f"--device={wanted} contradicts mesh_devices {names}. Drop one of them.")
    if wanted == "auto":
        wanted = next((name for name in ACCELERATORS if found[name]), "cpu")
        if wanted == "cpu":
            console.say("No GPU or TPU on this host: running on the CPU.")
    devices = found.get(wanted) or _cpus(cpu_count)
    compile_cache.avoid_if_hosts_compile_together(devices[0].platform)
    chosen = _pick(devices, indices, strict, others=found["tpu"] + found["gpu"])
    return dataclasses.replace(chosen, failure=failure)


def _pick(
    devices: tuple[Any, ...], indices: list[int], strict: bool, others: tuple[Any, ...]
) -> Devices:
    found = tuple(dict.fromkeys(devices + others))
    if indices and max(indices) >= len(devices):
        kind = devices[0].platform
        problem = f"mesh_devices names {kind}:{max(indices)}, but the runtime has {len(devices)}."
        if kind == "cpu":
            raise UsageError(f"{problem} Raise --cpu_devices, or drop it.")
        if strict:
            raise PlacementError(f"{problem} Name fewer, or check CUDA_VISIBLE_DEVICES.")
        console.warn(f"{problem} Using those.")
        indices = []
    return Devices(tuple(devices[i] for i in indices) or devices, found, are_named=bool(indices))


def parse_names(names: Sequence[str]) -> tuple[str, list[int]]:
    matches = [match for name in names if (match := _DEVICE_NAME.fullmatch(name.strip()))]
    kinds, indices = {match[1].lower() for match in matches}, [int(match[2]) for match in matches]
    if len(kinds) != 1 or len(set(indices)) != len(names):
        raise UsageError(
            f"mesh_devices {list(names)} must name different devices of one kind, "
            "like ['gpu:0', 'gpu:1']."
        )
    return kinds.pop(), indices


def _start(host: hardware.Host, wanted: str, cpu_count: int | None) -> str:
    """Starts the runtime if it is not running. Returns an accelerator's complaint, if any."""
    global _started_platforms
    if "xla_cpu_collective" not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_CPU_COLLECTIVE_FLAGS}"
    compile_cache.choose_folder()
    if cpu_count and cpu_count > jax.config.values["jax_num_cpu_devices"]:
        with contextlib.suppress(RuntimeError):  # Running already; `_cpus` checks the number.
            jax.config.update("jax_num_cpu_devices", cpu_count)
    # Left to try every plugin, jax would have libtpu look for a cloud metadata server.
    kinds = [kind for kind in ACCELERATORS if wanted in ("auto", kind) and host.count(kind)]
    platforms = ["cuda" if k == "gpu" else k for k in kinds if not _is_ruled_out(host, k)]
    if _started_platforms is not None and not set(platforms) <= set(_started_platforms):
        return "an earlier call in this process chose the CPU, and jax starts only once"
    _started_platforms = platforms
    jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))
    # On a host without GPUs, the CUDA plugin says that it finds no driver.
    is_noisy = host.cuda_plugin and not host.gpus
    hushed = quiet.stderr_held_back if is_noisy else contextlib.nullcontext
    with _plugin_failures() as failures, hushed():
        try:
            jax.devices()
        except RuntimeError as error:
            jax.config.update("jax_platforms", "cpu")
            failures.append(summarize(error))
    return failures[0].rstrip(".") if failures else ""


@contextlib.contextmanager
def _plugin_failures() -> Iterator[list[str]]:
    """Collects why plugins did not load. jax only logs that, and raises a vaguer error."""
    failures: list[str] = []

    def keep_reason(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            failures.append(summarize(record.exc_info[1]))
        return record.levelno >= shown_from

    logger = logging.getLogger(_PLUGIN_LOGGER)
    level, shown_from = logger.level, logger.getEffectiveLevel()
    logger.setLevel(min(shown_from, logging.ERROR))
    logger.addFilter(keep_reason)
    try:
        yield failures
    finally:
        logger.removeFilter(keep_reason)
        logger.setLevel(level)


def _is_ruled_out(host: hardware.Host, kind: str) -> bool:
    """Returns whether the plugin is missing or the user hid it. Other diagnoses may be wrong."""
    is_installed = host.cuda_plugin if kind == "gpu" else host.has_libtpu
    return not is_installed or "JAX_PLATFORMS" in (host.why_unusable(kind) or "")


def _devices(kind: str) -> tuple[Any, ...]:
    try:
        return tuple(jax.devices(kind))
    except RuntimeError:
        return ()


def _cpus(count: int | None) -> tuple[Any, ...]:
    devices = _devices("cpu")
    if count and count > len(devices):
        raise UsageError(
            f"This process started with {console.counted(len(devices), 'CPU device')} and cannot "
            f"have {count} now. Restart it, and ask for the largest number first."
        )
    return devices if hosts.share().count > 1 else devices[:count]


def _report_missing(
    host: hardware.Host, kind: str, was_asked: bool, failure: str, strict: bool
) -> None:
    fix = f"{failure}. Mend that" if failure else "it did not start. Check the driver"
    cause = host.why_unusable(kind) or f"{fix}, and start a new process."
    if was_asked:
        message = f"A {kind.upper()} was asked for, but {cause}"
    else:
        message = (
            f"This host has a {kind.upper()} that the runtime cannot use: {cause} "
            "To run on the CPU anyway, use --device=cpu."
        )
    if strict:
        raise PlacementError(message)
    console.warn(f"{message} Going on with the CPU, because of --placement=warn.")
