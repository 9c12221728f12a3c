"""The devices that a launch's settings ask for."""

import shlex
from collections.abc import Sequence

from meshrun.errors import PlacementError
from meshrun.io import console
from meshrun.runtime.devices import hardware, runtime
from meshrun.settings import Settings


def find(
    settings: Settings, mesh_devices: Sequence[str] | None, command: Sequence[str]
) -> runtime.Devices:
    """Joins any other hosts, and starts the runtime."""
    launch = settings.launch
    wanted, is_strict = launch.device, launch.placement == "strict"
    if launch.tpu and wanted == "auto" and not launch.cpu_devices:
        wanted = "tpu"
        if launch.tpu != "local" and is_strict and not hardware.inspect_host().tpu_chips:
            raise PlacementError(_remote_tpu_advice(settings, command))
    elif launch.tpu and wanted != "tpu":
        console.notice(f"Not using --tpu={launch.tpu}, because other devices were asked for.")
    cluster = (launch.coordinator_address, launch.num_processes, launch.process_id)
    return runtime.select(wanted, launch.cpu_devices, mesh_devices, is_strict, cluster)


def _remote_tpu_advice(settings: Settings, command: Sequence[str]) -> str:
    place = {"zone": settings.launch.tpu_zone, "project": settings.launch.gcp_project}
    remote = [
        *("meshrun", "tpu", str(settings.launch.tpu)),
        *(f"--{flag}={value}" for flag, value in place.items() if value),
        *("--", *(command or ["python", "your_script.py"])),
    ]
    return (
        "This host has no TPU, and meshrun runs on the TPU VM itself (a TPU node needs "
        f"--engine=estimator). To install meshrun there and start this, run: {shlex.join(remote)}"
    )
