"""Keeps the jobs of ordinary launches, so that the next one needs no TensorFlow.

The key holds the resolved config without the values of its inputs, and the versions. The entry
holds the rest, which is checked on each use: every file that preparing looked at, the devices, and
the state of the model directory.
"""

import dataclasses
import os

from meshrun.config.resolve import Resolved
from meshrun.io import cache, console, observations
from meshrun.job import job_files
from meshrun.job.spec import Job, PreparedJob, run_record_of
from meshrun.launch import inputs
from meshrun.launch.site import Site
from meshrun.libraries import versions
from meshrun.models import vocabulary_files
from meshrun.settings import FIELDS, Assignment, Section, Statements, saved_config
from meshrun.settings.gin_names import short_name


def find_or_prepare(resolved: Resolved, site: Site) -> Job:
    request, key = resolved.request, _key(resolved)
    may_reuse = request.command and not request.runs_later and request.mode != "export"
    if may_reuse and (job := _find(key, resolved, site)):
        return job
    entry = site.builder.prepare(resolved, site.start_devices)
    if may_reuse and entry.job.is_cacheable and not entry.job.needs_tensorflow:
        cache.write("jobs", key, job_files.pack(entry))
    return entry.job


def _find(key: str, resolved: Resolved, site: Site) -> Job | None:
    """Returns the cached job with this request's inputs, if its entry still holds."""
    if (content := cache.read("jobs", key)) is None:
        return None
    entry = job_files.unpack(content, PreparedJob)
    changed = inputs.changes(entry.job, resolved.settings)
    changed = {name: value for name, value in changed.items() if name not in resolved.left_to_gin}
    with console.muted():
        if inputs.built_in_names(entry.job, changed) or not observations.still_hold(entry.observed):
            return None
    job = inputs.with_inputs(entry.job, changed, {})
    situation = site.look(job.settings, job.mesh_devices)
    is_current = situation.target == job.target and (not job.training or _continues(job, site))
    if not site.all_hosts_have_job(is_current):
        return None
    for note in entry.notes:
        console.log(*note)
    if job.training and site.resumed and site.resumed.record["last_step"] != job.training.last_step:
        job = dataclasses.replace(job, training=dataclasses.replace(job.training, is_counted=False))
    return job


def _key(resolved: Resolved) -> str:
    request = resolved.request
    # Training needs no more of its directory than the entry checks, so another one may hit too.
    model_dir = None if request.trains else request.model_dir
    is_in_bucket = str(request.model_dir).startswith("gs://")  # That changes some defaults.
    asked = (request.mode, request.pretrained, request.is_original, request.use_saved_config)
    gin = (_without_inputs(resolved), request.skip_all_gin_unknowns)
    place = (os.getcwd(), model_dir, is_in_bucket, resolved.saved_folders)
    return ascii([versions.code_digest(), asked, gin, place])


def _without_inputs(resolved: Resolved) -> Statements:
    """Returns the statements, with None for each number or text that is an input's value.

    A switch stays, since it may ask for validation. So does a rate that is no valid number.
    """
    names = [name for name in inputs.NAMES if type(resolved.settings[name]) in (int, float, str)]
    if resolved.request.trains:  # Its saved config may hold a second name for these.
        names = [name for name in names if FIELDS[name].section is not Section.DECODING]
    gin_names = set(map(_short_gin_name, names))
    return [
        dataclasses.replace(one, value=None)
        if isinstance(one, Assignment) and short_name(one.name) in gin_names
        else one
        for one in resolved.statements
    ]


def _continues(job: Job, site: Site) -> bool:
    """Whether the directory is in the state that the job was made for, or that it brought about."""
    saved = vocabulary_files.load(site.directory.path)
    if saved and saved.specs != job.vocabularies:
        return False
    if site.resumed is None:
        return job.training_spec.resumes_config is None
    expected = {key: value for key, value in run_record_of(job).items() if key != "last_step"}
    is_same_run = all(site.resumed.record.get(key) == value for key, value in expected.items())
    if not (is_same_run and saved and (config := site.directory.config_text())):
        return False
    changed = saved_config.differences(config, job.config_text, only_shared=False).keys()
    has_other_inputs_only = changed <= {"run.train_steps", *map(_short_gin_name, inputs.NAMES)}
    return has_other_inputs_only or saved_config.digest(config) == job.training_spec.resumes_config


def _short_gin_name(setting: str) -> str:
    return short_name(FIELDS[setting].gin_name)
