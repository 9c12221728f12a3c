"""Where a launch happens: this machine's devices, and the state of its model directory."""

import contextlib
import dataclasses
import time
from typing import TYPE_CHECKING

from meshrun.checkpoints import ModelDirectory, selection, stores
from meshrun.checkpoints.lock import DirectoryLock
from meshrun.cluster import hosts
from meshrun.errors import UsageError
from meshrun.io import console, observations, storage
from meshrun.job import Job
from meshrun.launch.builder import LazyBuilder
from meshrun.layout import Target, gpu_options, specs
from meshrun.libraries import quiet
from meshrun.models import hub
from meshrun.prepare.situation import Situation
from meshrun.settings import Request, Settings
from meshrun.training import resume

if TYPE_CHECKING:  # These import jax, which a mistake in a flag need not wait for.
    from meshrun.runtime.devices.runtime import Devices
    from meshrun.runtime.xla.placed_job import PlacedJob

_NEEDS_DIRECTORY = "This run needs a model directory. Give --model_dir."


class Site(contextlib.ExitStack):
    """One launch of a request. Everything that it takes, it gives back on exit."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        if request.trains and not (request.model_dir or request.runs_later):
            raise UsageError(_NEEDS_DIRECTORY)
        self.began = time.perf_counter()
        self.request = request if request.trains else _with_newest_weights(request)
        self.builder = LazyBuilder(self)
        self._target = specs.parse_target(request.target) if request.target else None
        self._directory = ModelDirectory(request.model_dir) if request.model_dir else None
        self._situation: Situation | None = None
        self._has_voted = False
        self.enter_context(hub.asking_once())  # Last, since nothing unwinds if this method raises.

    @property
    def directory(self) -> ModelDirectory:
        if self._directory is None:
            raise UsageError(_NEEDS_DIRECTORY)
        return self._directory

    @property
    def resumed(self) -> resume.ResumePoint | None:
        return self._situation.resumed if self._situation else None

    def look(self, settings: Settings, mesh_devices: tuple[str, ...] | None) -> Situation:
        """Starts the runtime, locks a training run's directory, and finds its checkpoint."""
        if self._situation:
            return self._situation
        if self.request.mode == "export":  # No program runs, so jax is left unstarted.
            return self.look_with(specs.parse_target("cpu"))
        with quiet.stderr_held_back():
            from meshrun.runtime.devices import runtime
            from meshrun.runtime.devices.selection import find
        if self._target:
            runtime.select("cpu", None, None, strict=False)  # Any accelerator here stays free.
            return self.look_with(self._target)
        share = gpu_options.whole_cards if self.request.trains else contextlib.nullcontext
        with console.diverted(None), observations.recording(None), share():
            self.devices: Devices = find(settings, mesh_devices, self.request.command)
        return self.look_with(self.devices.as_target(), self.devices.are_named)

    def look_with(self, target: Target, are_named: bool = False) -> Situation:
        """Does the same for devices that jax does not run, or that are elsewhere."""
        request, resumed = self.request, None
        with console.diverted(None), observations.recording(None):
            if request.trains and not request.runs_later:
                self.lock = DirectoryLock(self.directory, self)
            # A plan opens only what is on this machine.
            is_at_hand = request.needs_weights or storage.is_local(request.model_dir or "")
            if request.trains and request.model_dir and is_at_hand:
                resumed = resume.newest_whole_checkpoint(self.directory)
        self._situation = Situation(target, are_named, resumed)
        return self._situation

    def start_devices(self, settings: Settings, mesh_devices: tuple[str, ...] | None) -> Situation:
        """Calls `look`, and tells the other hosts that this one prepares, so that they do too."""
        situation = self.look(settings, mesh_devices)
        self.all_hosts_have_job(False)
        return situation

    def all_hosts_have_job(self, has_job: bool) -> bool:
        """Whether every host has a cached job. Preparing is collective, so it is all or none."""
        has_voted, self._has_voted = self._has_voted, True
        return not has_voted and all(hosts.gather(has_job))

    def place(self, job: Job, builder: LazyBuilder | None = None) -> "PlacedJob":
        from meshrun.runtime.xla.placed_job import PlacedJob

        return PlacedJob(job, self.devices, builder or self.builder, self.request.model_dir)


def _with_newest_weights(request: Request) -> Request:
    """Prefers a model directory's own checkpoints to the --pretrained that it was tuned from."""
    if not request.pretrained:
        return request
    if not (request.model_dir and stores.steps_in(request.model_dir)):
        last = selection.last_checkpoint(request.pretrained) if request.is_original else None
        return dataclasses.replace(request, pretrained=last or request.pretrained)
    console.notice(
        f"Using the weights in {request.model_dir}, not those of {request.pretrained}. "
        "For those, leave out --model_dir."
    )
    return dataclasses.replace(request, pretrained=None, use_saved_config=True)
