"""What these modes share: a live config, and the way from it to a trained model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from meshrun.config.request import Request
from meshrun.inference.trained_model import TrainedModel
from meshrun.job.spec import Job
from meshrun.launch import ordinary, running
from meshrun.launch.builder import LazyBuilder
from meshrun.launch.site import Site
from meshrun.prepare import inference_job
from meshrun.prepare.configure import Config
from meshrun.prepare.inference_job import Draft


@dataclasses.dataclass(frozen=True)
class Launch:
    config: Config
    site: Site
    builder: LazyBuilder

    def draft(self, task: Any = None) -> Draft:
        drafted = inference_job.draft(self.config, self.site.look_to_prepare, task)
        self.builder.preparer.keep_vocabularies(drafted.vocabularies)
        return drafted

    def start(self, job: Job, only_one: bool = False) -> TrainedModel:
        """Call it once the mode has read all of its settings."""
        pretrained = self.config.request.pretrained
        trained = running.trained_model(self.site, job, self.builder, pretrained, only_one)
        self.config.bindings.report_unread()
        return trained

    def folder(self, given: str | None, name: str) -> str:
        suffix = self.config.values.text("run.eval_dir_suffix")
        return (given or self.site.directory.file(name)) + (f"_{suffix}" if suffix else "")


@contextlib.contextmanager
def launched(request: Request, mode: str) -> Iterator[Launch]:
    request = ordinary.with_newest_weights(dataclasses.replace(request, mode=mode))
    with Site(request.model_dir, request.command) as site:
        builder = LazyBuilder(site)
        config = builder.preparer.configure(request)
        config.bindings.mark_read("run.mode")
        yield Launch(config, site, builder)
