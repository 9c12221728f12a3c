"""Stand-ins for a TPU slice's devices, which the real compiler accepts with no TPU present."""

import importlib.util
import os
from typing import Any

from jax.experimental import topologies

from meshrun.layout import Target


def is_installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def devices_of(target: Target) -> tuple[Any, ...]:
    for name, value in {
        "TPU_SKIP_MDS_QUERY": "1",  # With the next two, keeps libtpu from the metadata server.
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Its lock guards hardware that we do not touch.
        "TPU_LOG_DIR": "disabled",
    }.items():
        os.environ.setdefault(name, value)
    options: dict[str, Any] = {}
    if str(target.topology).startswith(("v4", "v5p")):
        options["chip_config_name"] = "megacore"  # Otherwise each core counts as a device.
    if target.count == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    return tuple(topologies.get_topology_desc(str(target.topology), "tpu", **options).devices)
