"""Checks that a prepared job suits the devices and the model directory that it is given."""

import contextlib
import dataclasses
import glob
import os
import shlex
from typing import TYPE_CHECKING

from meshrun.checkpoints import ModelDirectory
from meshrun.cluster import hosts
from meshrun.data.batches import FileData, row_shapes
from meshrun.data.readers import text_lines
from meshrun.data.tokenizers import Vocabularies, coverage, from_spec
from meshrun.errors import PlacementError, UsageError
from meshrun.io import console, storage
from meshrun.job.spec import Job, TrainFiles
from meshrun.launch.site import Site
from meshrun.layout import Target, specs
from meshrun.models import locate, vocabulary_files
from meshrun.settings import saved_config
from meshrun.settings.gin_names import changes_to_model
from meshrun.training import resume

if TYPE_CHECKING:
    from meshrun.training.train_run import TrainRun

_ELSEWHERE = "Where TensorFlow is installed, run"


def on_this_machine(job: Job, site: Site) -> Job:
    """Returns a folder's job for these devices, or raises with the command that prepares one."""
    _check_named_vocabulary(job, site.request.settings.get("vocabulary"))
    if job.mode != "export":
        job = _with_attention(job, site.request.settings.get("attention"))
        job = _on_devices(job, site)
    folder = site.request.model_dir
    saved = vocabulary_files.load(folder) if folder and site.directory.steps() else None
    if saved and job.vocabularies and not saved.tokenize_like(_vocabularies(job)):
        raise UsageError(
            f"{folder} was trained with another vocabulary than the job's. Use a new "
            f"--model_dir, or run: {job.command_with(vocabulary=folder)}"
        )
    if job.mode != "train" and not site.request.pretrained:
        _check_same_model(job, site.directory)
    return job


def _check_named_vocabulary(job: Job, name: str | None) -> None:
    if name and not vocabulary_files.named(name, 0, None).tokenize_like(_vocabularies(job)):
        raise UsageError(
            f"{name} is not the vocabulary that the job was prepared with, which it holds. "
            f"Leave out --vocabulary, or run: {job.command_with(vocabulary=name)}"
        )


def _with_attention(job: Job, asked: str | None) -> Job:
    """Follows --attention. A job with fused attention holds the plain step too."""
    from meshrun.training import plain_fallback

    is_fused = (job.plan.forms if job.mode == "train" else job.inference_forms).fused_attention
    if asked == "fused" and not is_fused:
        raise UsageError(
            "The job holds only plain attention. Leave out --attention, or where TensorFlow is "
            f"installed, run: {job.command_with(attention='fused')}"
        )
    if asked != "plain" or not is_fused:
        return job
    if job.mode != "train":
        return job.with_unfused_inference()
    return plain_fallback.with_plain_attention(job)


def _vocabularies(job: Job) -> Vocabularies:
    if not job.vocabularies:
        raise UsageError("The job's own module makes its vocabulary. Leave out --vocabulary.")
    return Vocabularies(*map(from_spec, job.vocabularies))


def _on_devices(job: Job, site: Site) -> Job:
    """Returns the job, with the devices that were found in place of those it was prepared for."""
    found, wanted = site.look(job.settings, job.mesh_devices).target, job.target
    memory = job.settings.launch.memory_bytes or found.memory
    flags: dict[str, object] = {}
    if (found.platform, found.count) != (wanted.platform, wanted.count):
        problem = f"but this launch has {found}"
    elif (
        wanted.has_bfloat16
        and not found.has_bfloat16
        and "bfloat16" in vars(job.model.precision).values()
    ):
        problem = f"in bfloat16, which {found} is not built for"
    elif job.mode == "train" and memory and job.plan.fits and job.plan.estimated_bytes > memory:
        needed = console.size(job.plan.estimated_bytes)
        problem = f"and needs an estimated {needed} on each, where there are {console.size(memory)}"
        flags["memory_limit"] = memory
    elif job.plan.microbatch_size % hosts.share().count:
        problem = (
            f"in microbatches of {job.plan.microbatch_size}, which do not divide over the hosts"
        )
        flags["batch_size"] = job.plan.batch_size * hosts.share().count
    else:
        return dataclasses.replace(job, target=found)
    mend = job.command_with(cpu_devices=None, device=None, **_target_flags(found) | flags)
    raise PlacementError(f"The job was prepared for {wanted}, {problem}. {_ELSEWHERE}: {mend}")


def _target_flags(found: Target) -> dict[str, object]:
    if name := specs.target_name(found):
        return {"target": name}
    # A plan needs only a GPU's memory, and whether it has bfloat16.
    stand_in = "L4" if found.has_bfloat16 else "T4"
    return {"target": f"{found.count}x{stand_in}", "memory_limit": found.memory}


def _check_same_model(job: Job, directory: ModelDirectory) -> None:
    """Compares the configs' text. Preparing with --model_dir compares graphs, and allows more."""
    before = directory.config_text()
    if before is None or (
        job.training and job.training.resumes_config == saved_config.digest(before)
    ):
        return
    changes = changes_to_model(
        saved_config.differences(before, job.config_text, only_shared=not directory.is_meshruns)
    )
    if changes:
        raise UsageError(
            f"The job's model is not the one that {directory.path} was trained with. Changed: "
            f"{console.listed(changes, 12)}. Use another --model_dir, or the job that trained it."
        )


def _naming(files: TrainFiles) -> str:
    """Returns the flags for these files. In a mixture, each --train_file is one source."""
    patterns = map(_one_pattern, files.sources) if files.source_sizes else files.paths
    return shlex.join(f"--train_file={pattern}" for pattern in patterns)


def _one_pattern(paths: list[str]) -> str:
    """Returns a pattern that matches just these files, or else a placeholder that lists them."""
    start = os.path.commonprefix(paths)  # noqa: RUF071  Part of a name is wanted.
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1]  # noqa: RUF071
    for pattern in (paths[0], f"{glob.escape(start)}*{glob.escape(end)}", os.path.dirname(start)):
        with contextlib.suppress(UsageError), console.muted():
            if list(map(storage.absolute, text_lines.expand(pattern))) == paths:
                return pattern
    return f"<a pattern for {console.listed(paths, 3)}>"


def check_directory(run: "TrainRun") -> None:
    """Checks what preparing would have checked, had it seen this directory and this data."""
    job, training, resumed = run.job, run.training, run.resumed
    mend = f"{_ELSEWHERE}: {job.command_with(model_dir=run.directory.path)}"
    if resumed is None and training.resumes_config:
        raise UsageError(
            f"The job was prepared to resume a run, and {run.directory.path} has no checkpoint. "
            f"Name that run's directory. To start afresh: {job.command_with(model_dir=None)}"
        )
    if resumed:
        _check_same_model(job, run.directory)
        if training.warm_start and training.warm_start_is_users:
            resume.check_same_start(run.directory, resumed, training.warm_start.source)
        first = resumed.record.get("first_step", resumed.step)
        if first != training.first_step and not (training.warm_start and not resumed.record):
            raise UsageError(
                f"The run in {run.directory.path} began at step {first:,}, and the job counts "
                f"from {training.first_step:,}. Use a new --model_dir. To go on there: {mend}"
            )
    if training.needs_full_vocabulary and not resumed and isinstance(run.data, FileData):
        coverage.Gaps.on_all_hosts(store.summary for store in run.data.stores).require_none(
            "The job was prepared for other data. Prepare it again with this --train_file."
        )
    if shaped := job.settings.run.shaped_lengths:
        assert training.files and isinstance(run.data, FileData)
        longest = row_shapes.longest_of(run.data.histograms, training.lengths)
        if flags := row_shapes.flags_to_hold(longest, training.lengths, shaped):
            raise UsageError(
                f"{row_shapes.cannot_hold(training.lengths, longest)} {_ELSEWHERE}: "
                f"{job.command_with(train_file=None, **flags)} {_naming(training.files)}"
            )
    if training.warm_start and not resumed:
        try:
            locate.open_weights(training.warm_start.source, base=job.settings.launch.lora_base)
        except UsageError as error:
            raise UsageError(f"{error} If it has moved, say where to with --pretrained.") from error
