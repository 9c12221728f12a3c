"""What preparing must be told, because only the launching process can find it out."""

import dataclasses
from collections.abc import Callable

from meshrun.layout import Target
from meshrun.settings import Settings
from meshrun.training.resume import ResumePoint


@dataclasses.dataclass(frozen=True)
class Situation:
    target: Target
    devices_are_named: bool = False
    resumed: ResumePoint | None = None


# Takes the settings and `mesh_devices`, which say what devices to look for.
Look = Callable[[Settings, tuple[str, ...] | None], Situation]
