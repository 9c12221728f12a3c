"""An ordinary launch: the job comes from the cache or is prepared now, and then runs here."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshrun.checkpoints import selection, stores
from meshrun.config.request import Request
from meshrun.io import console
from meshrun.job.spec import Job
from meshrun.launch import early_checks, job_cache, running
from meshrun.launch.builder import LazyBuilder
from meshrun.launch.site import Site
from meshrun.training import stop_requests

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel


def train(request: Request) -> None:
    signals = contextlib.nullcontext() if request.command else stop_requests.passed_on()
    with signals, Site(request.model_dir, request.command, trains=True) as site:
        running.train(site, *job_for(request, site))


@contextlib.contextmanager
def trained_model(
    request: Request, reads_pairs: bool = False, later_builder: LazyBuilder | None = None
) -> Iterator["TrainedModel"]:
    """For the commands that read files. `reads_pairs` says that those must have targets.

    A model that is to be used after the launch has ended needs a `later_builder`.
    """
    request = with_newest_weights(request)
    with Site(request.model_dir, request.command) as site:
        job, builder = job_for(request, site, reads_pairs)
        builder = later_builder or builder
        yield running.trained_model(site, job, builder, request.pretrained, request.mode != "eval")


def job_for(request: Request, site: Site, reads_pairs: bool = False) -> tuple[Job, LazyBuilder]:
    builder = LazyBuilder(site)
    found = early_checks.check(request, reads_pairs)
    if not found.inherits_data_settings:  # Then one cached job serves whatever file is read.
        request = dataclasses.replace(request, data_files=())
    if job := job_cache.find(request, site):
        return job, builder
    prepared = builder.prepare(request, site.look_to_prepare, found.needs_own_process)
    job_cache.keep(request, site, prepared)
    return prepared.job, builder


def with_newest_weights(request: Request) -> Request:
    """A model directory's own checkpoints come before the --pretrained that it was tuned from."""
    if not request.pretrained:
        return request
    if not (request.model_dir and stores.steps_in(request.model_dir)):
        last = selection.last_checkpoint(request.pretrained) if request.is_original else None
        return dataclasses.replace(request, pretrained=last or request.pretrained)
    console.notice(running.own_weights_notice(request.model_dir, request.pretrained))
    return dataclasses.replace(request, pretrained=None, use_saved_config=True)
