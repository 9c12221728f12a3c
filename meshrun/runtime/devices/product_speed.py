"""How fast a device multiplies large matrices, found by timing it."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshrun.runtime.devices import runtime

MATRIX_SIDE = {"cpu": 1024, "gpu": 8192, "tpu": 8192}


def fastest_dtype(device: Any) -> Any:
    return jnp.dtype(jnp.bfloat16 if runtime.has_bfloat16(device) else jnp.float32)


def flops_per_second(device: Any) -> float:
    side = MATRIX_SIDE[device.platform]
    values = np.random.default_rng(0).standard_normal((side, side), "f")
    matrix = jax.device_put(values.astype(fastest_dtype(device)), device)
    return 2 * side**3 / best_seconds(lambda: matrix @ matrix)


def best_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(4):  # The first compiles.
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return min(times)
