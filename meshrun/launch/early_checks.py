"""Finds mistakes in flags, files and columns from the config's text, before any slow import.

Preparing checks all of this again with gin's own values, so whatever the text leaves open, such
as a setting that a function computes, is passed over here.
"""

from typing import Any, NamedTuple

from meshrun.config import inheritance
from meshrun.config.bindings import LIBRARIES
from meshrun.config.inheritance import Statements, last_assignment, last_value
from meshrun.config.request import Request
from meshrun.config.statements import Import, Macro, Reference, leaves
from meshrun.data.readers import dataset_folders
from meshrun.data.readers.first_look import check_files, check_files_for_use, with_known_templates
from meshrun.data.readers.read_options import ReadOptions
from meshrun.inference.decoding import search_rules
from meshrun.io import console
from meshrun.job.spec import TRAIN_FILE
from meshrun.models import vocabulary_files
from meshrun.settings import sections
from meshrun.settings.sections import Settings


class Findings(NamedTuple):
    needs_own_process: bool  # To be prepared in, for a task or the user's Python.
    inherits_data_settings: bool


def check(request: Request, reads_pairs: bool = False) -> Findings:
    """`reads_pairs` says that `request.data_files` must have targets as well as inputs."""
    with console.muted():
        statements = inheritance.gather(request).statements
        known = _settings(statements)
        function = last_value(statements, "run.train_dataset_fn")
        trains_on_files = isinstance(function, Reference) and function.name.endswith(
            "tsv_dataset_fn"
        )
        if known and known.vocabulary:
            vocabulary_files.named(known.vocabulary, 0, None)
    if known and request.needs_weights:
        if request.trains:
            _check_training_files(statements, known, trains_on_files)
        else:
            with console.muted():
                check_files_for_use(request.mode, request.data_files, known, reads_pairs)
    if known and request.mode == "predict":
        names = ("decode.temperature", "sample_autoregressive.temperature")
        temperatures = [last_value(statements, name) for name in names]
        search_rules.check_samples_early(known, temperatures)
    modules = [statement.module for statement in statements if isinstance(statement, Import)]
    has_own_code = any(module.partition(".")[0] not in LIBRARIES for module in modules)
    return Findings(
        has_own_code or (request.trains and not trains_on_files),
        any(map(inheritance.is_saved_data_setting, statements)),
    )


def reading_options(request: Request) -> ReadOptions | None:
    """With what the run inherits. None if the config's text leaves a setting open."""
    with console.muted():
        known = _settings(inheritance.gather(request).statements)
    return ReadOptions.of(known) if known else None


def _settings(statements: Statements) -> Settings | None:
    values = {}
    for name in sections.FIELDS:
        if assignment := last_assignment(statements, sections.PREFIX + name):
            value = last_value(statements, sections.PREFIX + name)
            if not _is_plain(value):
                return None
            values[name] = sections.checked(name, value, assignment.origin)
    return Settings(**values)


def _check_training_files(statements: Statements, known: Settings, trains_on_files: bool) -> None:
    patterns = last_value(statements, TRAIN_FILE) if trains_on_files else None
    model_type = last_value(statements, "run.model_type", "bitransformer")
    t5s_reader = (
        "tsv_dataset_fn.shuffle_buffer_size",
        "packed_parallel_tsv_dataset.max_encoded_len",
    )
    if not _is_plain(model_type) or any(last_assignment(statements, name) for name in t5s_reader):
        return
    is_text = (known.objective or ("lm" if model_type == "lm" else "pairs")) != "pairs"
    named = [leaf for leaf in leaves(patterns) if isinstance(leaf, str)]
    named = [dataset_folders.narrowed(pattern, dataset_folders.TRAIN) for pattern in named]
    with console.muted():
        known = known if is_text else with_known_templates(named, known)
        check_files([*named, *known.eval_file], known, not is_text)


def _is_plain(value: Any) -> bool:
    return not any(isinstance(leaf, Macro | Reference) for leaf in leaves(value))
