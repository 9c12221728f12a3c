"""Hands a job to the lower half. Its modules import jax, so they are imported only now."""

import contextlib
from typing import TYPE_CHECKING

from meshrun.job.spec import Job
from meshrun.launch.builder import LazyBuilder
from meshrun.launch.site import Site

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel
    from meshrun.runtime.xla.placed_job import PlacedJob
    from meshrun.training.train_run import TrainRun


def train(site: Site, job: Job, builder: LazyBuilder) -> None:
    from meshrun.training import trainer

    trainer.train(*train_run(site, job, builder), site.began)


def train_run(site: Site, job: Job, builder: LazyBuilder) -> tuple["TrainRun", "PlacedJob"]:
    from meshrun.training import trainer
    from meshrun.training.train_run import TrainRun

    placed = site.place(job, builder)
    data = site.enter_context(contextlib.closing(trainer.open_data(placed)))
    return TrainRun(job, site.directory, site.lock, site.resumed, data, site.command), placed


def trained_model(
    site: Site, job: Job, builder: LazyBuilder, pretrained: str | None, only_one: bool = True
) -> "TrainedModel":
    from meshrun.inference.trained_model import open_model

    return open_model(site.place(job, builder), pretrained, only_one)


def own_weights_notice(model_dir: str, pretrained: str) -> str:
    return (
        f"Using the weights in {model_dir}, not those of {pretrained}. "
        "For those, leave out --model_dir."
    )
