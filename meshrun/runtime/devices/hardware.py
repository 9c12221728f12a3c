"""What accelerators the host has, found without asking any runtime or any server."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from meshrun.cluster import slurm

_NVIDIA, _GOOGLE = "0x10de", "0x1ae0"
_DISPLAY_CONTROLLER = "0x03"
_TPU_PCI_IDS = {
    *("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f"),  # v2 to v6e.
    *("0x0076", "0x0083", "0x007c"),  # TPU7x, 8i and 8t.
}
# "Processing accelerator" and "unassigned", the PCI classes that TPUs have. Google's network cards
# and disks, which ordinary VMs have under the same vendor id, are of other classes.
_TPU_PCI_CLASSES = ("0x12", "0xff")
_OLDEST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version.
_NONE_FROM_SLURM = "Slurm gave this task no GPU. Ask for some, such as with --gpus-per-node=1."


@dataclasses.dataclass(frozen=True)
class Host:
    gpus: int = 0
    tpu_chips: int = 0
    driver: str | None = None  # NVIDIA's kernel driver.
    cuda_plugin: str | None = None  # The CUDA major version that jax's plugin was built for.
    has_libtpu: bool = False
    tpu_holders: tuple[int, ...] = ()  # Other processes that have a TPU open.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def count(self, kind: str) -> int:
        return self.gpus if kind == "gpu" else self.tpu_chips

    def why_unusable(self, kind: str) -> str | None:
        """Returns the cause and the fix, if the host shows why the runtime cannot use `kind`."""
        platforms = self.environment.get("JAX_PLATFORMS", "")
        if not self.count(kind):
            return f"this host has no {kind.upper()}. Run on one that has, or use --device=cpu."
        if platforms and not re.search("cuda|gpu" if kind == "gpu" else "tpu", platforms):
            return f"JAX_PLATFORMS={platforms} hides it. Unset that variable."
        return self._gpu_problem() if kind == "gpu" else self._tpu_problem()

    def _gpu_problem(self) -> str | None:
        visible = self.environment.get("CUDA_VISIBLE_DEVICES", "0")
        first = visible.split(",")[0].strip()
        is_index = first.isdecimal() and int(first) < self.gpus
        if not (is_index or first.startswith(("GPU-", "MIG-"))):
            if slurm.is_job(self.environment):
                return _NONE_FROM_SLURM
            return f"CUDA_VISIBLE_DEVICES={visible!r} hides it. Unset that variable."
        if not self.cuda_plugin:
            return "jax's CUDA plugin is not installed. In meshrun's folder: pip install '.[cuda]'."
        if not self.driver:
            return (
                "no NVIDIA driver is loaded. Install one, or start the container with --gpus all."
            )
        oldest = _OLDEST_DRIVER.get(self.cuda_plugin, 0)
        if self.driver[0].isdecimal() and int(self.driver.split(".")[0]) < oldest:
            return (
                f"the NVIDIA driver {self.driver} is too old for CUDA {self.cuda_plugin}. "
                f"Install {oldest} or newer."
            )
        return None

    def _tpu_problem(self) -> str | None:
        if not self.has_libtpu:
            return "libtpu is not installed. In meshrun's folder: pip install '.[tpu]'."
        if self.tpu_holders:
            holders = ", ".join(map(str, self.tpu_holders))
            return f"process {holders} holds the TPU. End it, or wait for it."
        return None


def inspect_host(root: Path = Path("/")) -> Host:
    slots = root.glob("sys/bus/pci/devices/*")
    cards = [
        [read_or_empty(slot / name) for name in ("vendor", "device", "class")] for slot in slots
    ]
    on_bus = sum(v == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER) for v, _, kind in cards)
    # A container sees every card on the bus, but has device files only for its own.
    gpus = len(list(root.glob("dev/nvidia[0-9]*"))) or on_bus
    version = re.search(r"\b\d{3,}\.[\d.]+", read_or_empty(root / "proc/driver/nvidia/version"))
    driver = version[0] if version else "unknown" if (root / "dev/nvidiactl").exists() else None
    if (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        gpus, driver = max(gpus, 1), "WSL"
    tpus = _count_tpus([(device, kind) for vendor, device, kind in cards if vendor == _GOOGLE])
    plugins = [cuda for cuda in _OLDEST_DRIVER if find_spec(f"jax_cuda{cuda}_plugin")]
    return Host(
        gpus=gpus,
        tpu_chips=tpus,
        driver=driver,
        cuda_plugin=max(plugins, default=None),
        has_libtpu=find_spec("libtpu") is not None,
        tpu_holders=_tpu_holders(root) if tpus else (),
        environment=dict(os.environ),
    )


def _count_tpus(googles: list[tuple[str, str]]) -> int:
    """Counts the TPU chips among Google's PCI devices, given as ids and classes.

    A generation that is not listed counts by its class, so that its host never runs on the CPU
    unasked. Beside listed chips, another accelerator is no further chip.
    """
    listed = sum(device in _TPU_PCI_IDS for device, _ in googles)
    return listed or sum(kind.startswith(_TPU_PCI_CLASSES) for _, kind in googles)


def _tpu_holders(root: Path) -> tuple[int, ...]:
    holders = set()
    for descriptor in root.glob("proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if re.fullmatch(r"/dev/(accel|vfio/)\d+", os.readlink(descriptor)):
                holders.add(int(descriptor.parts[-3]))
    return tuple(sorted(holders - {os.getpid()}))


@functools.cache
def has_vnni() -> bool:
    """Whether the CPU has AVX-512 VNNI, for which XLA has a product of unsigned by signed bytes."""
    return " avx512_vnni" in read_or_empty(Path("/proc/cpuinfo"))


def read_or_empty(path: Path) -> str:
    """Returns the text of a file in /proc or /sys, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
