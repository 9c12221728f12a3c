"""Accelerators by name: their memory, their peak speed, and the shapes they come in."""

import dataclasses
import math
import re

from meshrun.errors import UsageError

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """Figures are for one device as XLA counts them."""

    name: str
    kinds: str  # A pattern for the runtime's `device_kind`.
    memory: int
    peak_flops: float  # Dense bfloat16; float32 for a chip without it.
    has_bfloat16: bool = True
    devices_per_chip: int = 1
    named_per_chip: int = 1  # A TPU's name counts cores or chips, by generation.
    axes: int = 2  # Of the network between TPU chips.


# From Google Cloud's page for each generation. jax puts v3 at 70 TFLOP/s a core.
TPUS = {
    "v2": Chip("TPU v2", "TPU v2", 8 * _GIB, 22.5e12, devices_per_chip=2, named_per_chip=2),
    "v3": Chip("TPU v3", "TPU v3", 16 * _GIB, 61.5e12, devices_per_chip=2, named_per_chip=2),
    "v4": Chip("TPU v4", "TPU v4", 32 * _GIB, 275e12, named_per_chip=2, axes=3),
    "v5e": Chip("TPU v5e", "TPU v5 lite|TPU v5e", 16 * _GIB, 197e12),
    "v5p": Chip("TPU v5p", "TPU v5p?", 95 * _GIB, 459e12, named_per_chip=2, axes=3),
    "v6e": Chip("TPU v6e", "TPU v6 lite|TPU v6e", 32 * _GIB, 918e12),
}
# From NVIDIA's data sheet for each, without sparsity. A100, H100 and V100 are the SXM cards.
GPUS = {
    "T4": Chip("T4", "Tesla T4", 16 * _GIB, 8.1e12, has_bfloat16=False),
    "V100": Chip("V100", "Tesla V100-SXM2.*", 16 * _GIB, 15.7e12, has_bfloat16=False),
    "L4": Chip("L4", "NVIDIA L4", 24 * _GIB, 121e12),
    "A100": Chip("A100", "NVIDIA A100.*", 40 * _GIB, 312e12),
    "H100": Chip("H100", "NVIDIA H100 80GB HBM3", 80 * _GIB, 989e12),
    "H200": Chip("H200", "NVIDIA H200", 141 * _GIB, 989e12),
}
GPU_MEMORY_SHARE = 0.75  # What XLA takes of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says more.
_GPUS_PER_HOST = 8


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices that a plan is made for, present or not."""

    platform: str
    kind: str
    count: int
    memory: int | None  # Bytes that a program may use on each device.
    has_bfloat16: bool
    per_host: int
    topology: str | None = None  # For the TPU compiler, such as "v4:2x2x1".

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}"


def peak_flops(device_kind: str) -> float | None:
    chips = [*TPUS.values(), *GPUS.values()]
    return next((c.peak_flops for c in chips if re.fullmatch(c.kinds, device_kind)), None)


def target_name(target: Target) -> str | None:
    """What --target calls these devices; None for hardware that is not in the tables."""
    if target.platform == "cpu":
        return "cpu" if target.count == 1 else f"{target.count}xCPU"
    for name, chip in (TPUS | GPUS).items():
        if re.fullmatch(chip.kinds, target.kind):
            if name in TPUS:
                return f"{name}-{target.count // chip.devices_per_chip * chip.named_per_chip}"
            return f"{target.count}x{name}"
    return None


def parse_target(name: str) -> Target:
    if cpu := re.fullmatch(r"(?:([1-9]\d*)x)?cpu", name.lower()):
        return Target("cpu", "cpu", int(cpu[1] or 1), None, False, int(cpu[1] or 1))
    tpu = re.fullmatch(r"(v\d[ep]?)-([1-9]\d*)", name.lower().replace("v5litepod", "v5e"))
    gpu = re.fullmatch(r"(?:([1-9]\d*)X)?([A-Z]\d+)(?:-([1-9]\d*)GB?)?", name.upper())
    if tpu and tpu[1] in TPUS:
        return _tpu(name, tpu[1], int(tpu[2]))
    if gpu and gpu[2] in GPUS:
        chip, count = GPUS[gpu[2]], int(gpu[1] or 1)
        memory = int((int(gpu[3]) * _GIB if gpu[3] else chip.memory) * GPU_MEMORY_SHARE)
        return Target(
            "gpu", chip.name, count, memory, chip.has_bfloat16, min(count, _GPUS_PER_HOST)
        )
    raise UsageError(
        f"Unknown target {name!r}. Name a TPU ({', '.join(TPUS)}) like v4-32 or v5litepod-16, "
        f"GPUs ({', '.join(GPUS)}) like 8xH100 or 4xV100-32GB, or cpu."
    )


def _tpu(name: str, generation: str, number: int) -> Target:
    chip = TPUS[generation]
    chips, odd = divmod(number, chip.named_per_chip)
    is_single = chips == 1 and chip.named_per_chip == 1
    if odd or chips & (chips - 1) or (chips < 4 and not is_single):
        sizes = [f"{generation}-{n * chip.named_per_chip}" for n in (4, 8, 16, 32)]
        raise UsageError(f"meshrun knows no slice {name}. Sizes double: {', '.join(sizes)}, ...")
    # As near a square or a cube as powers of two allow, with the longer sides last.
    doublings = int(math.log2(chips))
    sides = [2 ** ((doublings + axis) // chip.axes) for axis in range(chip.axes)]
    if sides == [1, 2, 2]:
        sides = [2, 2, 1]
    count = chips * chip.devices_per_chip
    topology = f"{generation}:{'x'.join(map(str, sides))}"
    return Target(
        "tpu", chip.name, count, chip.memory, True, min(count, 4 * chip.devices_per_chip), topology
    )
