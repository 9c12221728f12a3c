"""The devices that a launch's settings ask for."""

import shlex
from collections.abc import Sequence

from meshrun.errors import PlacementError
from meshrun.io import console
from meshrun.runtime.devices import hardware, runtime
from meshrun.settings.sections import Settings


def find(
    settings: Settings, mesh_devices: Sequence[str] | None, command: Sequence[str]
) -> runtime.Devices:
    """Joins any other hosts, and starts the runtime."""
    is_strict = settings.placement == "strict"
    wanted = settings.device
    if settings.tpu and wanted == "auto" and not settings.cpu_devices:
        wanted = "tpu"
        if settings.tpu != "local" and is_strict and not hardware.inspect_host().tpu_chips:
            raise PlacementError(_remote_tpu_advice(settings, command))
    elif settings.tpu and wanted != "tpu":
        console.notice(f"Not using --tpu={settings.tpu}, because other devices were asked for.")
    cluster = (settings.coordinator_address, settings.num_processes, settings.process_id)
    return runtime.select(wanted, settings.cpu_devices, mesh_devices, is_strict, cluster)


def _remote_tpu_advice(settings: Settings, command: Sequence[str]) -> str:
    place = {"zone": settings.tpu_zone, "project": settings.gcp_project}
    remote = [
        *("meshrun", "tpu", str(settings.tpu)),
        *(f"--{flag}={value}" for flag, value in place.items() if value),
        *("--", *(command or ["python", "your_script.py"])),
    ]
    return (
        "This host has no TPU, and meshrun runs on the TPU VM itself (a TPU node needs "
        f"--engine=estimator). To install meshrun there and start this, run: {shlex.join(remote)}"
    )
