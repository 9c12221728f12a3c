"""Keeps the jobs of ordinary launches, under a key made from their inputs.

The key holds what is known before anything is read: the request, the versions, and the model
directory's saved config. The entry holds the rest, which is checked on each use: every file that
preparing looked at, the devices, and the record of the run that it resumes.
"""

import dataclasses
import os

from meshrun.checkpoints import earlier_reading
from meshrun.config.request import Request
from meshrun.io import cache, console, observations
from meshrun.job import job_files
from meshrun.job.spec import Job, PreparedJob, run_record_of
from meshrun.launch.site import Site
from meshrun.libraries import versions
from meshrun.models import vocabulary_files


def find(request: Request, site: Site) -> Job | None:
    content = cache.read("jobs", _key(request, _saved_config(site))) if request.command else None
    if content is None:
        return None
    entry = job_files.unpack(content, PreparedJob)
    job = entry.job
    with console.muted():
        if not observations.still_hold(entry.observed):
            return None
    situation = site.look(job.settings, job.mesh_devices)
    is_current = situation.target == job.target and (not request.trains or _continues(job, site))
    if not site.all_hosts_have_job(is_current):
        return None
    for note in entry.notes:
        console.say(note)
    return job


def keep(request: Request, site: Site, entry: PreparedJob) -> None:
    job = entry.job
    if not job.is_cacheable or job.needs_tensorflow:
        return
    before = _saved_config(site)
    # A training job also serves the directory that it is about to write, so that a resume hits.
    states: set[str | None] = {before} if not request.trains else {job.config_text}
    if request.trains and before is None and not site.resumed:
        states.add(None)
    for state in states:
        cache.write("jobs", _key(request, state), job_files.pack(entry))


def _saved_config(site: Site) -> str | None:
    return site.directory.config_text() if site.model_dir else None


def _key(request: Request, saved_config: str | None) -> str:
    # Training needs no more of its directory than the entry checks, so another one may hit too.
    model_dir = None if request.trains else request.model_dir
    asked = dataclasses.replace(request, model_dir=model_dir, command=())
    is_in_bucket = str(request.model_dir).startswith("gs://")  # That changes some defaults.
    return ascii([versions.code_digest(), os.getcwd(), asked, is_in_bucket, saved_config])


def _continues(job: Job, site: Site) -> bool:
    """Whether the directory is in the state that the job was made for, or that it brought about."""
    assert job.training is not None
    saved = vocabulary_files.load(site.directory.path)
    if saved and saved.specs != job.vocabularies:
        return False
    if site.resumed is None:
        return job.training.resumes_config is None
    paths = job.training.files.paths if job.training.files else ()
    earlier = earlier_reading.settings_for(site.model_dir, paths)
    if earlier.get("recorded_epoch") != job.settings.recorded_epoch:
        return False
    expected = run_record_of(job) | {"begun_by": job.training.begun_by}
    is_same_run = all(site.resumed.record.get(key) == value for key, value in expected.items())
    return is_same_run and saved is not None and _saved_config(site) == job.config_text
