"""Accelerators by name: their memory, their peak speed, and the shapes they come in."""

import dataclasses
import math
import re

from meshrun.errors import UsageError
from meshrun.layout import gpu_options
from meshrun.layout.plan import GPUS_PER_HOST

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What the compiler and the estimate of a step's time need to know."""

    compute_capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float
    l2_mib: int
    bandwidth: float  # Of its memory, in bytes a second.


@dataclasses.dataclass(frozen=True)
class Chip:
    """An accelerator's data sheet. Figures are for one device as XLA counts them."""

    name: str
    kinds: str  # A pattern for the runtime's `device_kind`.
    memory: int
    peak_flops: float  # Dense bfloat16; float32 for a chip without it.
    has_bfloat16: bool = True
    devices_per_chip: int = 1
    named_per_chip: int = 1  # A TPU's name counts cores or chips, by generation.
    axes: int = 2  # Of the network between TPU chips.
    gpu: Gpu | None = None


# From Google Cloud's page for each generation. jax puts v3 at 70 TFLOP/s a core.
TPUS = {
    "v2": Chip("TPU v2", "TPU v2", 8 * _GIB, 22.5e12, devices_per_chip=2, named_per_chip=2),
    "v3": Chip("TPU v3", "TPU v3", 16 * _GIB, 61.5e12, devices_per_chip=2, named_per_chip=2),
    "v4": Chip("TPU v4", "TPU v4", 32 * _GIB, 275e12, named_per_chip=2, axes=3),
    "v5e": Chip("TPU v5e", "TPU v5 lite|TPU v5e", 16 * _GIB, 197e12),
    "v5p": Chip("TPU v5p", "TPU v5p?", 95 * _GIB, 459e12, named_per_chip=2, axes=3),
    "v6e": Chip("TPU v6e", "TPU v6 lite|TPU v6e", 32 * _GIB, 918e12),
}


def _gpu(name: str, kinds: str, mib: int, teraflops: float, gpu: Gpu) -> Chip:
    has_bfloat16 = gpu.compute_capability >= (8, 0)
    return Chip(name, kinds, mib * 2**20, teraflops * 1e12, has_bfloat16, gpu=gpu)


# From NVIDIA's data sheets, without sparsity. A100, B200, H100 and V100 are the SXM cards. Memory
# is what the driver reports, which error correction can leave below the nominal size. A GeForce's
# peak is for sums in float32. B200's `Gpu` is from XLA's b200.txtpb, RTX5090's from deviceQuery.
GPUS = {
    "T4": _gpu("T4", "Tesla T4", 15360, 8.1, Gpu((7, 5), 40, 1.59, 4, 320e9)),
    "V100": _gpu("V100-16GB", "Tesla V100-SXM2.*", 16384, 15.7, Gpu((7, 0), 80, 1.53, 6, 900e9)),
    "A10G": _gpu("A10G", "NVIDIA A10G", 23028, 70, Gpu((8, 6), 80, 1.71, 6, 600e9)),
    "L4": _gpu("L4", "NVIDIA L4", 23034, 121, Gpu((8, 9), 58, 2.04, 48, 300e9)),
    "L40S": _gpu("L40S", "NVIDIA L40S", 46068, 362, Gpu((8, 9), 142, 2.52, 96, 864e9)),
    "RTX4090": _gpu(
        "RTX4090", "NVIDIA GeForce RTX 4090", 24564, 165, Gpu((8, 9), 128, 2.52, 72, 1008e9)
    ),
    "RTX5090": _gpu(
        "RTX5090", "NVIDIA GeForce RTX 5090", 32607, 209.5, Gpu((12, 0), 170, 2.41, 96, 1792e9)
    ),
    "A100-80GB": _gpu(
        "A100-80GB", "NVIDIA A100.*80GB.*", 81920, 312, Gpu((8, 0), 108, 1.41, 40, 2039e9)
    ),
    "A100": _gpu("A100-40GB", "NVIDIA A100.*", 40960, 312, Gpu((8, 0), 108, 1.41, 40, 1555e9)),
    "H100": _gpu("H100", "NVIDIA H100 80GB HBM3", 81559, 989, Gpu((9, 0), 132, 1.98, 50, 3352e9)),
    "H200": _gpu("H200", "NVIDIA H200", 143771, 989, Gpu((9, 0), 132, 1.98, 50, 4800e9)),
    "B200": _gpu("B200", "NVIDIA B200", 183359, 2250, Gpu((10, 0), 148, 1.965, 126, 7672e9)),
}
# Threads, float32 lanes and KiB of shared memory, by compute capability, from CUDA's guide.
MULTIPROCESSORS = {
    (7, 0): (2048, 64, 96),
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 64, 164),
    (8, 6): (1536, 128, 100),
    (8, 9): (1536, 128, 100),
    (9, 0): (2048, 128, 228),
    (10, 0): (2048, 128, 228),
    (12, 0): (1536, 128, 100),
}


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
    card_memory: int | None = None  # All of a GPU that was named, of which `memory` is a share.
    has_vnni: bool = False  # Whether it is a CPU that multiplies unsigned by signed bytes quickly.

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}"


def chip_of(kind: str) -> Chip | None:
    """Returns the chip for a runtime's `device_kind` or a target's kind."""
    chips = [*TPUS.values(), *GPUS.values()]
    found = next((chip for chip in chips if re.fullmatch(chip.kinds, kind)), None)
    return found or GPUS.get(kind) or GPUS.get(kind.partition("-")[0])


def peak_flops(device_kind: str) -> float | None:
    chip = chip_of(device_kind)
    return chip.peak_flops if chip else None


def target_name(target: Target) -> str | None:
    """Returns what --target calls these devices; None for hardware that is not in the tables."""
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
    gpu = re.fullmatch(
        r"(?:([1-9]\d*)X)?([A-Z]+\d+[A-Z]?)(?:-([1-9]\d*)GB?)?",
        re.sub(r"(?<=RTX)-|\s", "", name.upper()),
    )
    if tpu and tpu[1] in TPUS:
        return _tpu(name, tpu[1], int(tpu[2]))
    if gpu and gpu[2] in GPUS:
        return _gpus(int(gpu[1] or 1), gpu[2], int(gpu[3] or 0))
    raise UsageError(
        f"Unknown target {name!r}. Name a TPU ({', '.join(TPUS)}) like v4-32 or v5litepod-16, "
        f"GPUs ({', '.join(GPUS)}) like 8xH100 or 4xV100-32GB, or cpu. For another GPU, name the "
        "nearest of these, and give its memory with --memory_limit."
    )


def _gpus(count: int, name: str, gigabytes: int) -> Target:
    chip = GPUS.get(f"{name}-{gigabytes}GB", GPUS[name])
    kind, card = chip.name, chip.memory
    if gigabytes and not 0.9 < card / (gigabytes * _GIB) <= 1:  # Another size than the table's.
        kind, card = f"{name}-{gigabytes}GB", gigabytes * _GIB
    memory = int(card * gpu_options.memory_share())
    per_host = min(count, GPUS_PER_HOST)
    return Target("gpu", kind, count, memory, chip.has_bfloat16, per_host, card_memory=card)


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
    per_host = min(count, 4 * chip.devices_per_chip)
    return Target("tpu", chip.name, count, chip.memory, True, per_host, topology)
