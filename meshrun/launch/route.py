"""The one route from a request to a run: get its job, bind that to this machine, and run it.

The lower half imports jax, and resolving imports gin, so each is imported only when it is reached.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshrun.job import Job
from meshrun.launch import inputs, job_fit, job_folder
from meshrun.launch.builder import LazyBuilder
from meshrun.launch.site import Site
from meshrun.libraries import jax_support
from meshrun.settings import Request
from meshrun.telemetry.tracking import trackers
from meshrun.training import stop_requests
from meshrun.training.own_code import OwnCode

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel
    from meshrun.prepare.configure import Config
    from meshrun.runtime.xla.placed_job import PlacedJob
    from meshrun.training.train_run import TrainRun


def train(request: Request) -> None:
    signals = contextlib.nullcontext() if request.command else stop_requests.raise_for_caller()
    own_code = OwnCode.of(request)
    trackers.require_installed(request.settings.get("report_to"))
    with signals, launch(request) as site:
        run, placed = bind_training(site, get_job(site))
        from meshrun.training import trainer

        trainer.train(dataclasses.replace(run, own_code=own_code), placed, site.began)


@contextlib.contextmanager
def trained_model(request: Request, builder: LazyBuilder | None = None) -> Iterator["TrainedModel"]:
    """Opens the model of a request. One that is to outlive the launch needs its own `builder`."""
    with launch(request) as site:
        yield bind_model(site, get_job(site), request.mode != "eval", builder)


@contextlib.contextmanager
def launch(request: Request) -> Iterator[Site]:
    # Preparing insists on its own version of jax, and a folder's job tries any.
    is_from_folder = job_folder.is_needed(request)
    with (
        jax_support.running_a_job() if is_from_folder else contextlib.nullcontext(),
        Site(request) as site,
    ):
        yield site


def get_job(site: Site) -> Job:
    """Returns the request's job with its inputs: from a folder, the cache or preparing."""
    if job_folder.is_needed(site.request):
        job = job_fit.on_this_machine(job_folder.open_job(site.request), site)
    else:
        from meshrun.config.resolve import resolve
        from meshrun.launch import early_checks, job_cache, teacher_targets

        resolved = teacher_targets.complete(resolve(site.request), trained_model)
        early_checks.check(resolved)
        job = job_cache.find_or_prepare(resolved, site)
    job = inputs.complete(job)
    return inputs.with_last_step(job, None, None) if site.request.runs_later else job


def live_config(site: Site) -> "Config":
    """Opens the request's gin config in this process, for a mode that prepares in stages."""
    from meshrun.config.resolve import resolve

    config = site.builder.preparer.configure(resolve(site.request))
    config.bindings.mark_read("run.mode")
    return config


def bind_training(site: Site, job: Job) -> tuple["TrainRun", "PlacedJob"]:
    """Opens the job's data, counts its steps, and places it on the devices."""
    from meshrun.training import trainer
    from meshrun.training.train_run import TrainRun

    data = site.enter_context(contextlib.closing(trainer.open_data(site.place(job))))
    job = inputs.with_last_step(job, data, site.resumed)
    run = TrainRun(job, site.directory, site.lock, site.resumed, data, site.request.command)
    if job.is_from_folder:
        job_fit.check_directory(run)
    return run, site.place(job)


def bind_model(
    site: Site, job: Job, only_one: bool, builder: LazyBuilder | None = None
) -> "TrainedModel":
    """Places the job on the devices. `only_one` refuses a choice of several checkpoints."""
    from meshrun.inference.trained_model import open_model

    return open_model(site.place(job, builder), site.request.pretrained, only_one)
