"""Stand-ins for GPUs, which XLA's real GPU compiler accepts with no GPU present."""

from typing import Any

from jax.experimental import topologies

from meshrun.layout import specs
from meshrun.runtime.devices import hardware

# Autotuning needs a device, and XLA's own product kernels cannot be tiled without it.
OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def is_installed() -> bool:
    return hardware.inspect_host().cuda_plugin is not None


def devices_of(target: specs.Target) -> tuple[Any, ...]:
    hosts = -(-target.count // target.per_host)
    shape, config = f"1x{hosts}x{target.per_host}", _description(target)
    topology = topologies.get_topology_desc(
        target.kind, "cuda", target_config=config, topology=shape
    )
    return tuple(topology.devices)[: target.count]


def _description(target: specs.Target) -> str:
    """Returns XLA's GpuTargetConfigProto for the target, as text."""
    chip = specs.chip_of(target.kind)
    assert chip is not None and chip.gpu is not None
    gpu = chip.gpu
    major, minor = gpu.compute_capability
    threads, lanes, shared_kib = specs.MULTIPROCESSORS[gpu.compute_capability]
    reserved = 1024 if major >= 8 else 0  # Of shared memory, in each block.
    fields = {
        "core_count": gpu.multiprocessors,
        "fpus_per_core": lanes,
        "clock_rate_ghz": gpu.gigahertz,
        "threads_per_core_limit": threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_core": shared_kib * 1024,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared_kib * 1024 - reserved,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": gpu.l2_mib * 2**20,
        "memory_bandwidth": int(gpu.bandwidth),
        "device_memory_size": target.card_memory,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
    }
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{ {info} }} platform_name: "CUDA" '
        f'device_description_str: "{target.kind}" '
        "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }"
    )
