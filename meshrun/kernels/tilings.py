"""The block sizes of the fused attention kernels. `tools/prove_gpu` times the choices."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tiling:
    own: int  # Positions that one program gives the results of.
    other: int  # Positions of the other side that it reads at a time.
    warps: int = 4
    stages: int = 2  # Blocks that are being loaded at once.


@dataclasses.dataclass(frozen=True)
class Tilings:
    forward: Tiling
    queries: Tiling
    keys: Tiling
    bias: Tiling  # Its blocks must be square.


def for_heads(head_bytes: int) -> Tilings:
    """Returns blocks that fit an L4's 99 KiB of shared memory, and so any GPU from Ampere on."""
    if head_bytes <= 128:
        return Tilings(Tiling(64, 64), Tiling(64, 64), Tiling(64, 64), Tiling(64, 64))
    if head_bytes <= 256:
        return Tilings(Tiling(64, 32), Tiling(64, 32), Tiling(64, 32), Tiling(32, 32))
    return Tilings(Tiling(32, 16), Tiling(32, 16), Tiling(32, 16), Tiling(16, 16))
