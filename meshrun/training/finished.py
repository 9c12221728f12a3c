"""Finds what a launch asks for that a finished run was not trained with."""

from collections.abc import Mapping
from typing import Any

from meshrun import upgrades
from meshrun.data.readers import ReadOptions, dataset_folders, parallel, text_lines
from meshrun.io import console
from meshrun.job import Job
from meshrun.settings import PREFIX, Section, gin_names, saved_config, sections
from meshrun.settings.gin_names import matches, section_of

CONTENTS = "contents"  # A key of a checkpoint's record.
# Files count by their content.
_LEAVE_THE_RESULT_ALONE = (
    r"tsv_dataset_fn\.filename|(\w+\.)?init_checkpoint|\w+\.model_info_file"
    r"|run\.(mode|layout_rules|iterations_per_loop|save_checkpoints_steps|keep_checkpoint_max)"
    r"|meshrun/(eval_file|(eval_)?target_file|log_every|save_every_minutes)"
)
_ASKED_FOR = ("packaged", "file", "command")


def contents(job: Job) -> dict[str, str]:
    """Returns digests of the job's files, by their flag."""
    found = {"train_file": job.training_spec.files.content_id} if job.training_spec.files else {}
    if job.settings.run.eval_file:
        with console.muted():
            paths = text_lines.expand(job.settings.run.eval_file, dataset_folders.VALIDATION)
        found["eval_file"] = parallel.content_id(paths, ReadOptions.of(job.settings))
    return found


def changed_files(job: Job, record: Mapping[str, Any], trained_with: str | None) -> list[str]:
    """Returns, in words, the files that differ from those of the last checkpoint's `record`."""
    now, before = contents(job), record.get(CONTENTS)
    if before is None:
        before = upgrades.file_digests(record, now, (trained_with, job.config_text))
    return [
        f"the content of --{flag}"
        for flag in sorted(now.keys() | before.keys(), reverse=True)
        if not (flag in now and flag in before and now[flag].startswith(before[flag]))
    ]


def changed_settings(job: Job, trained_with: str, by_meshrun: bool) -> list[str]:
    """Returns, in words, each change to a setting that shapes the weights or the metrics."""
    sources = {
        gin_names.short_name(row["name"]): row["source"] for row in job.training_spec.origins
    }
    batch = repr(job.training_spec.batch)
    before, now = map(saved_config.values_in, (trained_with, job.config_text))
    defaults = {PREFIX + name: repr(field.default) for name, field in sections.FIELDS.items()}

    def counts(name: str) -> bool:
        if before.get(name, defaults.get(name)) == now.get(name, defaults.get(name)):
            return False
        if name == "meshrun/epochs":  # It may take turns with --steps, for the same last step.
            return name in before and name in now
        if name == "run.batch_size" and not by_meshrun:  # The original saves it unresolved.
            return sources.get(name) in _ASKED_FOR and before[name] != batch
        # meshrun binds things by itself that a saved config may lack.
        is_comparable = (by_meshrun and name in before) or sources.get(name) in _ASKED_FOR
        return is_comparable and _shapes_result(name, job.settings.run.validates)

    changes = saved_config.differences(trained_with, job.config_text, only_shared=not by_meshrun)
    return [change for name, change in changes.items() if counts(name)]


def _shapes_result(name: str, validates: bool) -> bool:
    field = sections.FIELDS.get(name.removeprefix(PREFIX))
    if field and name.startswith(PREFIX) and field.group == "internal":
        return False
    if section_of(name) is Section.DECODING:
        return validates
    return not (section_of(name) is Section.LAUNCH or matches(_LEAVE_THE_RESULT_ALONE, name))
