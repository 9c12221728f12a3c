"""Where a launch happens: this machine's devices, and the state of its model directory."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshrun.checkpoints.directory import ModelDirectory
from meshrun.checkpoints.lock import DirectoryLock
from meshrun.cluster import hosts
from meshrun.errors import UsageError
from meshrun.io import console, observations
from meshrun.job.spec import Job
from meshrun.layout.specs import Target
from meshrun.libraries import quiet
from meshrun.prepare.situation import Situation
from meshrun.runtime.devices import gpu_options
from meshrun.settings.sections import Settings
from meshrun.training import resume

if TYPE_CHECKING:  # These import jax, which a mistake in a flag need not wait for.
    from meshrun.runtime.devices.runtime import Devices
    from meshrun.runtime.xla.placed_job import Builder, PlacedJob


class Site(contextlib.ExitStack):
    """Everything that a launch takes, it gives back on exit."""

    def __init__(
        self,
        model_dir: str | None,
        command: Sequence[str],
        trains: bool = False,
        plans_training: bool = False,
    ) -> None:
        super().__init__()
        if trains and not model_dir:
            raise UsageError("This run needs a model directory. Give --model_dir.")
        self.began = time.perf_counter()
        self.model_dir = model_dir
        self.command = command
        self._trains = trains
        self._takes_whole_gpus = trains or plans_training
        self._directory = ModelDirectory(model_dir) if model_dir else None
        self._situation: Situation | None = None
        self._has_voted = False

    @property
    def directory(self) -> ModelDirectory:
        if self._directory is None:
            raise UsageError("This run needs a model directory. Give --model_dir.")
        return self._directory

    @property
    def resumed(self) -> resume.ResumePoint | None:
        return self._situation.resumed if self._situation else None

    def look(self, settings: Settings, mesh_devices: tuple[str, ...] | None) -> Situation:
        """Starts the runtime, locks a training run's directory, and finds its checkpoint."""
        with quiet.stderr_held_back():
            from meshrun.runtime.devices import selection

        if self._situation is None:
            share = gpu_options.whole_cards if self._takes_whole_gpus else contextlib.nullcontext
            with console.diverted(None), observations.recording(None), share():
                self.devices: Devices = selection.find(settings, mesh_devices, self.command)
            return self.look_with(self.devices.as_target(), self.devices.are_named)
        return self._situation

    def look_with(self, target: Target, are_named: bool = False) -> Situation:
        """For devices that jax does not run."""
        resumed = None
        with console.diverted(None), observations.recording(None):
            if self._trains:
                self.lock = DirectoryLock(self.directory, self)
                resumed = resume.newest_whole_checkpoint(self.directory)
        self._situation = Situation(target, are_named, resumed)
        return self._situation

    def look_to_prepare(
        self, settings: Settings, mesh_devices: tuple[str, ...] | None
    ) -> Situation:
        situation = self.look(settings, mesh_devices)
        self.all_hosts_have_job(False)
        return situation

    def all_hosts_have_job(self, has_job: bool) -> bool:
        """Preparing is collective, so hosts use their cached jobs only if all have one."""
        has_voted, self._has_voted = self._has_voted, True
        return not has_voted and all(hosts.gather(has_job))

    def place(self, job: Job, builder: "Builder") -> "PlacedJob":
        from meshrun.runtime.xla.placed_job import PlacedJob

        return PlacedJob(job, self.devices, builder, self.model_dir)
