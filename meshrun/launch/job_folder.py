"""Opens a job that `meshrun prepare` wrote, for a request. It needs neither TensorFlow nor gin."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from meshrun.checkpoints import moves, saved_values, selection
from meshrun.checkpoints.directory import JOB_FOLDER, JOB_INPUTS, ModelDirectory
from meshrun.data.objectives import objectives
from meshrun.data.readers import ReadOptions, dataset_folders, first_look, parallel, text_lines
from meshrun.errors import UsageError
from meshrun.inference.decoding import search_rules
from meshrun.io import console, storage
from meshrun.job import job_files
from meshrun.job.spec import CheckpointChoice, Job, TrainFiles
from meshrun.launch import inputs
from meshrun.layout.precision import INT8
from meshrun.libraries import jax_support, versions
from meshrun.models import export_formats, locate, usage
from meshrun.settings import (
    FIELDS,
    PREFIX,
    TRAIN_FILE,
    Origin,
    Section,
    Settings,
    precedence,
    saved_config,
    sections,
)
from meshrun.settings.request import GIN_FLAGS, Request
from meshrun.training import run_length


def is_needed(request: Request) -> bool:
    return bool(request.job_folder) or not versions.can_prepare()


def open_job(request: Request) -> Job:
    """Returns the job with the request's settings over its own."""
    folder = request.job_folder or _copy_in_model_dir(request)
    job = dataclasses.replace(job_files.load(folder), trusted_modules=tuple(request.module_import))
    given = dict(request.settings)
    if given.get("device", "cpu") != "cpu":
        given.setdefault("cpu_devices", None)
    _refuse_settled(job, request)
    _check_installation(job, folder, request)
    return _for_training(job, request, given) if request.trains else _for_using(job, request, given)


def _copy_in_model_dir(request: Request) -> str:
    folder = os.path.join(request.model_dir or "", JOB_FOLDER)
    if not (request.model_dir and storage.is_file(os.path.join(folder, job_files.MANIFEST))):
        raise UsageError(
            "Without TensorFlow, this needs a job: give the --model_dir of a run that used one, or "
            "--job. `meshrun prepare` makes one where all of meshrun is installed."
        )
    return folder


def _refuse_settled(job: Job, request: Request) -> None:
    given = request.settings
    if given.get("precision") == INT8:
        raise UsageError(
            "A job has no programs in int8. Run this without --job, where TensorFlow is installed."
        )
    taken = ("any", "input") if request.trains else ("any", "input", "use")
    settled = [name for name in GIN_FLAGS if getattr(request, name)]
    settled += [name for name in given if FIELDS[name].job not in taken]
    if request.trains:
        changed = inputs.changes(job, precedence.overlay(job.settings, given))
        settled += _unusable_inputs(job, given, changed)
    if settled:
        name = min(settled, key=lambda name: (name not in given, name))
        raise UsageError(
            f"--{name} is settled when {'this' if name in inputs.NAMES else 'a'} job is prepared. "
            f"Leave it out, or where TensorFlow is installed, add it to: {job.command_with()}"
        )


def _unusable_inputs(job: Job, given: Iterable[str], changed: Mapping[str, Any]) -> list[str]:
    """Returns the changed inputs that are built in, and the given ones that need validation."""
    of_validation = [n for n in given if FIELDS[n].group == "validation" and n in inputs.NAMES]
    lacking = [] if job.training_spec.validation else of_validation
    return [*inputs.built_in_names(job, changed), *lacking]


def _inherited_inputs(job: Job, request: Request) -> dict[str, Any]:
    """Returns the inputs that a resumed run's launches gave over their job, and this one omits."""
    directory = ModelDirectory(str(request.model_dir))
    is_prepared_for_it = job.training_spec.resumes_config == saved_config.digest(
        directory.config_text()
    )
    record = directory.run_record() if directory.steps() and not is_prepared_for_it else {}
    earlier = {n: v for n, v in record.get(JOB_INPUTS, {}).items() if n in inputs.NAMES}
    gone = {*request.settings, *precedence.superseded(earlier, request.settings)}
    gone.update(_unusable_inputs(job, earlier, earlier))
    kept = sections.validate({n: v for n, v in earlier.items() if n not in gone}, directory.path)
    if kept:
        flags = " ".join(f"--{name}={value}" for name, value in kept.items())
        console.status(f"Keeping this run's own {flags}.")
    return kept


def _check_installation(job: Job, folder: str, request: Request) -> None:
    reason = job.needs_tensorflow if request.trains or not job.vocabularies else None
    if reason and not versions.can_prepare():
        raise UsageError(
            f"The job {folder} needs TensorFlow, since {reason}. Install all of "
            f"meshrun here (in its folder: {jax_support.full_install_command()}), or prepare a job "
            "from files, with --train_file and --eval_file."
        )
    if request.export_format and (
        export_formats.named(request.export_format).needs_tensorflow or not job.export
    ):
        raise UsageError(
            f"This job cannot export as {request.export_format}. Export the model directory "
            "where TensorFlow is installed, without --job."
        )


def _for_training(job: Job, request: Request, given: dict[str, Any]) -> Job:
    given = _inherited_inputs(job, request) | given
    settings = precedence.overlay(job.settings, given)
    run_length.check_epochs(settings.run.epochs, request.model_dir)
    job = inputs.with_inputs(
        job, inputs.changes(job, settings), {n: Origin.of_flag(n) for n in given}
    )
    training, bindings = job.training_spec, dict[str, object]()
    for flag, is_given, is_in_job in (
        ("train_file", "train_file" in given, training.files),
        ("eval_file", "eval_file" in given, training.validation),
        ("teacher", "teacher" in given, training.teacher),
        ("pretrained", request.pretrained, training.warm_start or training.resumes_config),
    ):
        if is_given and not is_in_job:
            raise UsageError(
                f"The job has no --{flag}, so there is none to find. Where TensorFlow is "
                f"installed, add it to: {job.command_with()}"
            )

    for name in sections.FURTHER_FILES:
        settings = settings.updated(**{name: tuple(map(storage.absolute, settings[name]))})
        _find(name, settings[name], dataset_folders.VALIDATION)
        if name in given:
            bindings[PREFIX + name] = sections.as_binding(settings[name])
    files = training.files and _relocated(training.files, given.get("train_file", ()), settings)
    if files and "train_file" in given:
        bindings[TRAIN_FILE] = files.binding
    if "teacher" in given:
        teacher = locate.absolute_name(
            moves.same_checkpoint(given["teacher"], job.settings.run.teacher)
        )
        settings, bindings[f"{PREFIX}teacher"] = settings.updated(teacher=teacher), teacher
    paths, patterns = files.paths if files else (), settings.run.eval_file
    settings = settings.updated(**saved_values.reading_settings(request.model_dir, paths))
    are_pairs = not objectives.named(training.objective).reads_text
    first_look.check_files([*paths, *patterns], settings, are_pairs)

    own = {name: value for name, value in given.items() if name in inputs.NAMES}
    training = dataclasses.replace(training, files=files, is_counted=False, given_inputs=own)
    if training.warm_start and request.pretrained:
        weights = locate.open_weights(request.pretrained, False, settings.launch.lora_base)
        source = bindings["run.init_checkpoint"] = locate.absolute_name(weights.name)
        warm_start = dataclasses.replace(training.warm_start, source=source)
        training = dataclasses.replace(training, warm_start=warm_start, warm_start_is_users=True)
    unset = [PREFIX + name for name in sections.FURTHER_FILES if not settings[name]]
    text = saved_config.with_values(job.config_text, bindings, without=unset)
    return dataclasses.replace(job, settings=settings, training=training, config_text=text)


def _relocated(files: TrainFiles, patterns: Sequence[str], settings: Settings) -> TrainFiles:
    """Returns the job's files, where --train_file says that they now are."""
    paths = _find("train_file", patterns or files.paths, dataset_folders.TRAIN)
    for pattern in patterns:
        dataset_folders.announce_split(pattern, dataset_folders.TRAIN)
    content_id = parallel.content_id(paths, ReadOptions.of(settings))
    if content_id != files.content_id:
        console.notice(
            f"{console.listed(paths)} is not what the job was prepared from. Its lengths "
            "and its way of reading the columns stay the job's."
        )
    sizes = files.source_sizes
    if sizes and patterns:
        if len(patterns) != len(sizes):
            raise UsageError(
                f"The job mixes {len(sizes)} sources. Give --train_file for each, in their order; "
                "a pattern counts as one."
            )
        sizes = tuple(len(text_lines.expand(pattern)) for pattern in patterns)
    return dataclasses.replace(files, paths=paths, content_id=content_id, source_sizes=sizes)


def _find(flag: str, patterns: Sequence[str], split: str) -> tuple[str, ...]:
    try:
        return tuple(map(storage.absolute, text_lines.expand(patterns, split)))
    except UsageError as error:
        raise UsageError(f"{error} If it has moved, say where to with --{flag}.") from error


def _for_using(job: Job, request: Request, given: dict[str, Any]) -> Job:
    """Returns the job with the model's own templates and limits, since any of its shape will do."""
    training, spec = job.training, job.inference
    assert training is not None and spec is not None
    if not (request.model_dir or request.pretrained):
        raise UsageError("There is no model to use. Give --model_dir or --pretrained.")
    step = selection.AUTO if request.checkpoint_step is None else request.checkpoint_step
    if request.pretrained:
        saved = usage.of_model(
            request.pretrained, given.get("lora_base") or job.settings.launch.lora_base
        )
    else:
        saved = usage.in_config(str(request.model_dir), step)
    unset = ["input_sequence_length", "target_sequence_length"]  # They were for training's rows.
    unset += ["target_file", "eval_target_file"]
    known = {*(training.files.paths if training.files else ()), *job.settings.run.eval_file}
    if not set(map(storage.absolute, request.data_files)) <= known:
        unset += sections.names_in(Section.DATA)
    own = job.settings.updated(**{name: FIELDS[name].default for name in unset}, **saved)
    chosen = vars(job.settings.decoding) | {n: own[n] for n in ("input_column", "target_column")}
    own = precedence.overlay(own, {n: value for n, value in chosen.items() if value is not None})
    settings = precedence.overlay(own, given, says_so=True)

    spec = dataclasses.replace(spec, cuts=()).cut_to(
        settings.model.cut_lengths | settings.run.given_lengths
    )
    if request.mode == "eval" and objectives.chosen(settings).reads_text:
        spec = dataclasses.replace(spec, lengths=spec.lengths | training.lengths)
    if request.mode == "score":
        spec = dataclasses.replace(spec, search=None)
    search_rules.check_wanted_early(settings)
    first_look.check_files_for_use(request, settings)
    return dataclasses.replace(
        job,
        mode=request.mode,
        settings=settings,
        plan=dataclasses.replace(job.plan, recompute=False),
        inference=spec,
        checkpoints=CheckpointChoice(step),
    )
