"""The learning rate at each step, by Transformers' formulas. The host works it out."""

import math

from meshrun.job import Job
from meshrun.settings.sections import OptimizerSettings

_RSQRT_TIMESCALE = 10_000  # Where there is no warm-up to give one.
_FROM_GIN = -1.0  # Has the step use the schedule that gin binds.


def factor(settings: OptimizerSettings, done: int, total: int) -> float:
    """Returns the share of the peak rate, after `done` of a run's `total` steps."""
    warmup = settings.warmup_steps
    if done < warmup:
        return done / warmup
    progress = min((done - warmup) / max(1, total - warmup), 1.0)
    return {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "rsqrt": (1 + (done - warmup) / (warmup or _RSQRT_TIMESCALE)) ** -0.5,
    }.get(settings.schedule or "", 1.0)


def hyperparameters(job: Job, step: int) -> tuple[float, float, float]:
    """Returns the input `programs.HYPERPARAMETERS` of the step that follows `step` others."""
    settings, first, last = (
        job.settings.optimizer,
        job.training_spec.first_step,
        job.training_spec.last_step,
    )
    peak = settings.learning_rate
    rate = _FROM_GIN if peak is None else peak * factor(settings, step - first, last - first)
    return rate, last, settings.weight_decay
