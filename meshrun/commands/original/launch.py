"""What these modes share: a live config, and the way from it to a trained model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from meshrun.inference.trained_model import TrainedModel
from meshrun.job import Job
from meshrun.launch import inputs, route
from meshrun.launch.site import Site
from meshrun.prepare.configure import Config
from meshrun.prepare.inference_job import Draft
from meshrun.settings import Request


@dataclasses.dataclass(frozen=True)
class Launch:
    config: Config
    site: Site

    def draft(self, task: Any = None) -> Draft:
        return self.site.builder.preparer.draft(self.site.start_devices, task)

    def start(self, job: Job, only_one: bool = False) -> TrainedModel:
        """Opens the job's model. Call it once the mode has read all of its settings."""
        trained = route.bind_model(self.site, inputs.complete(job), only_one)
        self.config.bindings.report_unread()
        return trained

    def folder(self, given: str | None, name: str) -> str:
        suffix = self.config.values.text("run.eval_dir_suffix")
        return (given or self.site.directory.file(name)) + (f"_{suffix}" if suffix else "")


@contextlib.contextmanager
def launched(request: Request, mode: str) -> Iterator[Launch]:
    with Site(dataclasses.replace(request, mode=mode)) as site:
        yield Launch(route.live_config(site), site)
