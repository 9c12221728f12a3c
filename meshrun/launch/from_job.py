"""Runs a job that `meshrun prepare` wrote. Nothing here needs TensorFlow or gin."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from meshrun.checkpoints import earlier_reading, selection, stores
from meshrun.data.readers import dataset_folders, first_look, text_lines
from meshrun.data.readers.read_options import SAVED_WITH_MODEL
from meshrun.data.tokenizers.vocabulary import Vocabularies, from_spec
from meshrun.errors import UsageError
from meshrun.inference.decoding import search_rules
from meshrun.io import console, storage
from meshrun.job import job_files
from meshrun.job.spec import TRAIN_FILE, CheckpointChoice, Job
from meshrun.launch import job_fit, job_usage, running
from meshrun.launch.builder import LazyBuilder
from meshrun.launch.site import Site
from meshrun.libraries import jax_support, versions
from meshrun.models import locate, vocabulary_files
from meshrun.settings import saved_config, sections
from meshrun.settings.gin_names import Kind

if TYPE_CHECKING:
    from meshrun.inference.trained_model import TrainedModel
    from meshrun.training.train_run import TrainRun

# The flags that change no program. The rest are settled when the job is prepared.
_AT_ANY_LAUNCH = {
    *("job", "model_dir", "pretrained", "vocabulary", "verbose", "device", "cpu_devices"),
    *("placement", "log_device_placement", "memory_limit", "tpu", "tpu_zone", "gcp_project"),
    *("coordinator_address", "num_processes", "process_id", "lora_base", "module_import"),
}
_FOR_TRAINING = {
    *("train_file", "eval_file", "checkpoint_format", "log_every", "stall_seconds"),
    *("profile_steps", "attention", "save_every_minutes"),
}
_FOR_USING = {
    *("input_file", "target_file", "output_file", "eval_file", "checkpoint_step", "seed"),
    *("log_probs", "num_samples", *sections.names_of(Kind.DATA), *SAVED_WITH_MODEL),
    *("choices", "metrics", "bleu_tokenizer", "save_predictions", "n_best"),
    *("input_sequence_length", "target_sequence_length", "generation_config"),
    *sections.SEARCH_FIELDS,
}
Flags = Mapping[str, Any]  # Only those that were given.


@jax_support.running_a_job()
def train(folder: str, flags: Flags, command: Sequence[str]) -> None:
    job = _relocated(_open(folder, flags, _FOR_TRAINING), flags)
    if job.needs_tensorflow and not versions.can_prepare():
        raise UsageError(
            f"The job {folder} needs TensorFlow, since {job.needs_tensorflow}. Install all of "
            f"meshrun here (in its folder: {jax_support.full_install_command()}), or prepare a job "
            "from files, with --train_file and --eval_file."
        )
    with Site(flags.get("model_dir"), command, trains=True) as site:
        job = job_fit.on_devices(_with_attention(job, flags.get("attention")), site)
        _check_vocabulary(job, site)
        run, placed = running.train_run(site, job, LazyBuilder(site))
        job_fit.check_directory(run)
        _check_weights_are_there(run)
        from meshrun.training import trainer

        trainer.train(run, placed, site.began)


@contextlib.contextmanager
def trained_model(
    folder: str,
    mode: str,
    flags: Flags,
    command: Sequence[str],
    files: Sequence[str],
    reads_pairs: bool,
    later_builder: LazyBuilder | None = None,
) -> Iterator["TrainedModel"]:
    job = _open(folder, flags, _FOR_USING)
    model_dir, pretrained = flags.get("model_dir"), flags.get("pretrained")
    if not (model_dir or pretrained):
        raise UsageError("There is no model to use. Give --model_dir or --pretrained.")
    if not job.vocabularies and not versions.can_prepare():
        raise UsageError(f"The job {folder} needs TensorFlow, since {job.needs_tensorflow}.")
    if model_dir and pretrained and stores.steps_in(model_dir):
        console.notice(running.own_weights_notice(model_dir, pretrained))
        pretrained = None
    job = _for_using(job, mode, flags, files)
    job, search = job_usage.for_model(job, pretrained, model_dir, flags)
    search_rules.check_samples(job.settings.num_samples, search.temperature)
    first_look.check_files_for_use(mode, files, job.settings, reads_pairs)
    with jax_support.running_a_job(), Site(model_dir, command) as site:
        job = job_fit.on_devices(job, site)
        _check_vocabulary(job, site)
        if not pretrained:
            job_fit.check_same_model(job, site.directory)
        trained = running.trained_model(site, job, later_builder or LazyBuilder(site), pretrained)
        yield dataclasses.replace(trained, model=trained.model.searching(search))


def _open(folder: str, flags: Flags, also_allowed: set[str]) -> Job:
    modules = tuple(flags.get("module_import", ()))
    job = dataclasses.replace(job_files.load(folder), trusted_modules=modules)
    if settled := sorted(flags.keys() - _AT_ANY_LAUNCH - also_allowed):
        raise UsageError(
            f"--{settled[0]} is settled when a job is prepared. Leave it out, or where TensorFlow "
            f"is installed, add it to: {job.command_with()}"
        )
    changed = {
        n: sections.checked(n, v, f"--{n}") for n, v in flags.items() if n in sections.FIELDS
    }
    if "device" in changed and "cpu_devices" not in changed and changed["device"] != "cpu":
        changed["cpu_devices"] = None
    name = flags.get("vocabulary")
    if name and not vocabulary_files.named(name, 0, None).tokenize_like(_vocabularies(job)):
        raise UsageError(
            f"{name} is not the vocabulary that the job was prepared with, which it holds. "
            f"Leave out --vocabulary, or run: {job.command_with(vocabulary=name)}"
        )
    return dataclasses.replace(job, settings=dataclasses.replace(job.settings, **changed))


def _with_attention(job: Job, asked: str | None) -> Job:
    """A job with fused attention holds the plain step too."""
    from meshrun.training import kernel_check

    is_fused = job.plan.forms.fused_attention
    if asked == "fused" and not is_fused:
        raise UsageError(
            "The job holds only plain attention. Leave out --attention, or where TensorFlow is "
            f"installed, run: {job.command_with(attention='fused')}"
        )
    return kernel_check.with_plain_attention(job) if asked == "plain" and is_fused else job


def _vocabularies(job: Job) -> Vocabularies:
    if not job.vocabularies:
        raise UsageError("The job's own module makes its vocabulary. Leave out --vocabulary.")
    return Vocabularies(*map(from_spec, job.vocabularies))


def _check_vocabulary(job: Job, site: Site) -> None:
    saved = (
        vocabulary_files.load(site.model_dir) if site.model_dir and site.directory.steps() else None
    )
    if saved and job.vocabularies and not saved.tokenize_like(_vocabularies(job)):
        raise UsageError(
            f"{site.model_dir} was trained with another vocabulary than the job's. Use a new "
            f"--model_dir, or run: {job.command_with(vocabulary=site.model_dir)}"
        )


def _relocated(job: Job, flags: Flags) -> Job:
    """With the files and the weights where the flags say that they now are."""
    training, bindings = job.training, dict[str, object]()
    assert training is not None
    for flag, is_in_job in (
        ("train_file", training.files),
        ("eval_file", training.validation),
        ("pretrained", training.warm_start or training.resumes_config),
    ):
        if flag in flags and not is_in_job:
            raise UsageError(
                f"The job has no --{flag}, so there is none to find. Where TensorFlow is "
                f"installed, add it to: {job.command_with()}"
            )
    if files := training.files:
        named = flags.get("train_file") or files.paths
        paths = _found("train_file", named, dataset_folders.TRAIN)
        for pattern in flags.get("train_file", ()):
            dataset_folders.narrowed(pattern, dataset_folders.TRAIN)
        content_id = text_lines.content_id(paths)
        if content_id != files.content_id:
            console.notice(
                f"{console.listed(paths)} is not what the job was prepared from. Its lengths, "
                "its steps and its way of reading the columns stay the job's."
            )
        files = dataclasses.replace(files, paths=paths, content_id=content_id)
        if files.source_sizes and "train_file" in flags:
            sizes = tuple(len(text_lines.expand(pattern)) for pattern in flags["train_file"])
            if len(sizes) != len(files.source_sizes):
                raise UsageError(
                    f"The job mixes {len(files.source_sizes)} sources. Give --train_file for "
                    "each, in their order; a pattern counts as one."
                )
            files = dataclasses.replace(files, source_sizes=sizes)
        training = dataclasses.replace(training, files=files)
        if "train_file" in flags:
            bindings[TRAIN_FILE] = files.binding
    patterns = tuple(map(storage.absolute, job.settings.eval_file))
    _found("eval_file", patterns, dataset_folders.VALIDATION)
    if "eval_file" in flags:
        bindings["meshrun/eval_file"] = list(patterns) if len(patterns) > 1 else patterns[0]
    earlier = earlier_reading.settings_for(flags.get("model_dir"), files.paths if files else ())
    job = dataclasses.replace(job, settings=dataclasses.replace(job.settings, **earlier))
    are_pairs = files is None or files.objective == "pairs"
    first_look.check_files([*(files.paths if files else ()), *patterns], job.settings, are_pairs)
    if training.warm_start and (name := flags.get("pretrained")):
        source = locate.absolute_name(locate.open_weights(name, False, job.settings.lora_base).name)
        warm_start = dataclasses.replace(training.warm_start, source=source)
        training = dataclasses.replace(training, warm_start=warm_start, warm_start_is_users=True)
        bindings["run.init_checkpoint"] = source
    return dataclasses.replace(
        job,
        settings=dataclasses.replace(job.settings, eval_file=patterns),
        training=training,
        config_text=saved_config.with_values(job.config_text, bindings),
    )


def _check_weights_are_there(run: "TrainRun") -> None:
    load = run.training.warm_start
    if load and not run.resumed:
        try:
            locate.open_weights(load.source, base=run.job.settings.lora_base)
        except UsageError as error:
            raise UsageError(f"{error} If it has moved, say where to with --pretrained.") from error


def _found(flag: str, patterns: Sequence[str], split: str) -> tuple[str, ...]:
    try:
        return tuple(map(storage.absolute, text_lines.expand(patterns, split)))
    except UsageError as error:
        raise UsageError(f"{error} If it has moved, say where to with --{flag}.") from error


def _for_using(job: Job, mode: str, flags: Flags, files: Sequence[str]) -> Job:
    training, inference = job.training, job.inference
    assert training is not None and inference is not None
    known = {*(training.files.paths if training.files else ()), *job.settings.eval_file}
    chosen = job.settings
    if not set(map(storage.absolute, files)) <= known:  # The job's way of reading is for its files.
        unset = (name for name in sections.names_of(Kind.DATA) if name not in flags)
        chosen = dataclasses.replace(chosen, **{n: sections.FIELDS[n].default for n in unset})  # type: ignore[arg-type]
    if mode == "eval" and chosen.asks_for_plain_text:
        inference = dataclasses.replace(inference, lengths=inference.lengths | training.lengths)
    step = flags.get("checkpoint_step")
    return dataclasses.replace(
        job,
        mode=mode,
        settings=chosen,
        plan=dataclasses.replace(job.plan, recompute=False),
        inference=inference,
        checkpoints=CheckpointChoice(selection.AUTO if step is None else step),
    )
