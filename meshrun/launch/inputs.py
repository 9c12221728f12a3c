"""Gives a job the settings that are inputs of its programs, wherever the job came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshrun.cluster import hosts
from meshrun.data.batches import TrainingData
from meshrun.errors import UsageError
from meshrun.inference.decoding import search_rules
from meshrun.io import console
from meshrun.job import Job
from meshrun.settings import CHOSEN, Origin, saved_config
from meshrun.settings.gin_names import short_name
from meshrun.settings.sections import FIELDS, FINE_TUNING_RATE, RATE, Settings
from meshrun.training import run_length
from meshrun.training.resume import ResumePoint

NAMES = [name for name, field in FIELDS.items() if field.job == "input"]
_DECIDE_LAST_STEP = {"steps", "epochs", "seed"}  # The seed changes how an epoch packs.


def changes(job: Job, settings: Settings) -> dict[str, Any]:
    """Returns the inputs in which these settings differ from the job's."""
    return {name: settings[name] for name in NAMES if settings[name] != job.settings[name]}


def built_in_names(job: Job, changed: Mapping[str, Any]) -> list[str]:
    """Returns those of the changed inputs that this job has built in."""
    return sorted(changed.keys() & job.training.built_in) if job.training else []


def with_inputs(job: Job, changed: Mapping[str, Any], origins: Mapping[str, Origin]) -> Job:
    """Returns the job with other inputs, in its settings and in the config that its run saves."""
    job = dataclasses.replace(job, settings=job.settings.updated(**changed))
    if not (job.training and job.mode == "train" and changed):
        return job
    rows = {short_name(row["name"]): row for row in job.training.origins}
    for name, value in changed.items():
        gin_name = FIELDS[name].gin_name
        row = rows.pop(short_name(gin_name), {"name": gin_name})
        if value is not None:
            origin = origins[name].as_row() if name in origins else {}
            rows[short_name(gin_name)] = CHOSEN.as_row() | row | origin | {"value": repr(value)}
    saved = {FIELDS[n].gin_name: value for n, value in changed.items() if FIELDS[n].is_saved}
    bound = {name: value for name, value in saved.items() if value is not None}
    training = dataclasses.replace(
        job.training,
        origins=tuple(rows.values()),
        is_counted=job.training.is_counted and not changed.keys() & _DECIDE_LAST_STEP,
    )
    text = saved_config.with_values(job.config_text, bound, without=saved.keys() - bound.keys())
    return dataclasses.replace(job, training=training, config_text=text)


def complete(job: Job) -> Job:
    """Returns the job with what follows from its inputs: a default rate, and the search."""
    as_original = job.is_original and job.mode != "train"

    def resolved(spec: Any) -> Any:
        spec = spec and search_rules.resolve(spec, job.settings, as_original)
        if spec and spec.search:
            search_rules.check(spec, job.model)
        return spec

    if job.mode != "train":
        return dataclasses.replace(job, inference=resolved(job.inference))
    training = dataclasses.replace(
        job.training_spec, validation=resolved(job.training_spec.validation)
    )
    return _with_rate(dataclasses.replace(job, training=training))


def _with_rate(job: Job) -> Job:
    asked, bound = job.settings.optimizer, job.training_spec.origin_of(RATE)
    is_adamw, where = asked.optimizer == "adamw", bound["origin"]
    if asked.learning_rate is not None:
        return job
    # Mesh-TF's own schedule is made for Adafactor's relative steps, and has no peak.
    if bound["source"] in ("default", "meshrun") and (is_adamw or asked.has_schedule):
        return with_inputs(job, {"learning_rate": FINE_TUNING_RATE}, {"learning_rate": CHOSEN})
    if bound["value"] == "None" and (is_adamw or asked.weight_decay):
        raise UsageError(f"{RATE} is None ({where}), and a rate is needed. Give one.")
    if asked.has_schedule:
        raise UsageError(
            f"--schedule and --warmup_steps need a peak rate, and {RATE} ({where}) is a "
            "schedule itself. Give --learning_rate, or drop them."
        )
    return job


def with_last_step(job: Job, data: TrainingData | None, resumed: ResumePoint | None) -> Job:
    """Returns the job with its steps counted for its present inputs, data and checkpoint."""
    training = job.training_spec
    last, rows = training.last_step, job.plan.batch_size * training.rows_per_sequence
    if not training.is_counted:
        last = (
            run_length.last_step(job.settings.run, data, rows, training.first_step, resumed) or last
        )
    if last != training.last_step and "steps" in training.built_in:
        last = _built_in_last_step(job, last)
    if (warmup := job.settings.optimizer.warmup_steps) >= last - training.first_step > 0:
        console.warn(
            f"The run has {console.counted(last - training.first_step, 'step')}, so it ends within "
            f"its warm-up of {warmup:,} and never reaches its peak rate."
        )
    return dataclasses.replace(
        job,
        training=dataclasses.replace(training, last_step=last),
        config_text=saved_config.with_values(job.config_text, {"run.train_steps": last}),
    )


def _built_in_last_step(job: Job, counted: int) -> int:
    last = job.training_spec.last_step
    # Several hosts pack their shares a little differently, and fill up with empty rows.
    if hosts.share().count > 1 and abs(counted - last) <= 1 + counted // 100:
        return last
    raise UsageError(
        f"The job's epochs end at step {last:,}, but with this data, from this checkpoint, they "
        f"would end at {counted:,}. Where TensorFlow is installed, add this --model_dir to: "
        f"{job.command_with()}"
    )
