"""Which gin statements make up a run, in what order, and what it inherits from earlier runs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from meshrun import upgrades
from meshrun.checkpoints import (
    OPERATIVE_CONFIG,
    Adapted,
    ModelDirectory,
    Weights,
    moves,
    saved_values,
    selection,
    stores,
)
from meshrun.config import gin_files, stored
from meshrun.data.readers import SAVED_WITH_MODEL, text_lines
from meshrun.errors import UsageError, blame_input
from meshrun.io import storage
from meshrun.models import huggingface, locate, peft, sentence_modules, usage
from meshrun.settings import CHOSEN, FIELDS, PREFIX, TRAIN_FILE, Origin, Request, Section, Source
from meshrun.settings.gin_names import (
    OPTIMIZER,
    TASK,
    is_always_inherited,
    matches,
    section_of,
    short_name,
)
from meshrun.settings.sections import FURTHER_FILES
from meshrun.settings.statements import (
    Assignment,
    Import,
    Macro,
    Statements,
    last_value,
    leaves,
    map_leaves,
)

_LENGTHS = r"run\.sequence_length"
# These only say which function reads which data, so that naming a new task is enough.
_DATA_WIRING = (
    r"MIXTURE_NAME|run\.train_dataset_fn|\w+\.mixture_or_task_name|tsv_dataset_fn\.filename"
)
_EVAL_FILE = f"{PREFIX}eval_file"
_NAMES_OF_PATHS = (TRAIN_FILE, *(PREFIX + name for name in (*FURTHER_FILES, "teacher")))
_ADAPTERS = "lora_(rank|alpha|dropout|targets)|freeze"
_OF_OBJECTIVE = "|".join(name for name, field in FIELDS.items() if field.group == "objective")
# Using a model is no new run, so it still needs to know what its run trained on.
_FOR_USING_A_MODEL = (
    rf"{TASK}|{_LENGTHS}|run\.batch_size|tokens_per_batch|Unitransformer\.loss_denominator"
    rf"|{PREFIX}(seed|fitted_lengths|{_OF_OBJECTIVE})"
)


class Gathered(NamedTuple):
    statements: Statements
    saved_folders: Sequence[str]  # Where each operative config that was read lies.
    starts_from_pretrained_config: bool


def gather(request: Request) -> Gathered:
    """Returns Mesh-TF's defaults, what is inherited, meshrun's defaults, and the user's own."""
    files = gin_files.GinFiles(request.gin_location_prefix)
    origin = Origin(Source.COMMAND, "--module_import")
    first: Statements = [Import(module, origin) for module in request.module_import]
    first += files.read(gin_files.DEFAULTS)
    given = _given(request, files)
    given_folders, files.saved_folders = files.saved_folders, []
    pretrained = open_pretrained(request, last_value(given, f"{PREFIX}lora_base"))

    needs_own = _needs_own_config(request)
    from_own = needs_own or not request.pretrained
    if not from_own:
        saved = _of_pretrained(request, files, pretrained)
    else:
        saved = (
            _of_model_dir(request, files, given) if request.use_saved_config or needs_own else []
        )
    folders = [*files.saved_folders, *given_folders]
    inherits = _inheritance_rule(request, from_own, saved, given)
    inherited = [s for s in saved if isinstance(s, Import) or inherits(s)]

    statements = stored.with_checked_imports([*first, *inherited, *request.defaults, *given])
    if any(map(_is_saved_data_setting, statements)) and not _reads_the_same_files(
        request, statements, [*saved, *given], folders
    ):
        statements = [s for s in statements if not _is_saved_data_setting(s)]
    if request.trains:
        paths = paths_in(last_value(statements, TRAIN_FILE))
        reading = saved_values.reading_settings(request.model_dir, paths).items()
        statements += [Assignment(PREFIX + name, value, CHOSEN) for name, value in reading]
    return Gathered(statements, folders, not from_own)


def _given(request: Request, files: gin_files.GinFiles) -> Statements:
    statements = [s for name in request.gin_file for s in files.read(name)]
    statements += files.read_job(request.stored_config or "")
    statements += [s for text in request.gin_param for s in files.read_binding(text)]
    for name, value in request.settings.items():
        value = list(value) if isinstance(value, tuple) else value
        statements.append(Assignment(FIELDS[name].gin_name, value, Origin.of_flag(name)))
    if (step := request.checkpoint_step) is not None:
        statements.append(Assignment(request.step_binding, step, Origin.of_flag("checkpoint_step")))
    return [*statements, *request.bindings]


def _needs_own_config(request: Request) -> bool:
    if not (request.trains and request.model_dir):
        return False
    directory = ModelDirectory(request.model_dir)
    has_begun = directory.is_meshruns and directory.steps() and directory.config_text()
    return bool(has_begun) and upgrades.resumes_from_own_config(directory.run_record())


def _is_saved_data_setting(statement: Assignment | Import) -> bool:
    is_data = isinstance(statement, Assignment) and section_of(statement.name) is Section.DATA
    return is_data and statement.origin.source == Source.SAVED


def configured_mode(request: Request) -> Any:
    """Returns `run.mode`, for the original's command line."""
    given = _given(request, gin_files.GinFiles(request.gin_location_prefix))
    return last_value(given, "run.mode", "train")


def _inheritance_rule(
    request: Request, from_own: bool, saved: Statements, given: Statements
) -> Callable[[Assignment], bool]:
    """Returns a test of which statements of a saved config this run takes."""
    if request.trains and from_own:  # A resume. Launch settings give way by their origin.
        return lambda _: True
    if from_own:
        return lambda s: (
            is_always_inherited(s.name)
            or section_of(s.name) is Section.DATA
            or matches(_FOR_USING_A_MODEL, s.name)
        )
    also = f"{_DATA_WIRING}|{_LENGTHS}" if request.trains else _FOR_USING_A_MODEL
    # Adapters go on being trained, unless a rank of 0 asks to merge them.
    rank = f"{PREFIX}lora_rank"
    goes_on = request.trains and last_value(saved, rank) and last_value(given, rank) != 0
    own = _ADAPTERS if goes_on else ""
    if last_value(given, f"{PREFIX}keep_optimizer_state") is True:
        also += f"|{OPTIMIZER}"
        own += r"|optimizer|adam_\w+"
    # Lengths that were fitted to the other run's file are no property of the model.
    were_fitted = last_value(saved, f"{PREFIX}fitted_lengths")
    macros_given = {s.name for s in given if isinstance(s, Assignment) and s.origin.is_users}

    def inherits(statement: Assignment) -> bool:
        name = statement.name
        if name.startswith(PREFIX):
            is_own = re.fullmatch(own, name.removeprefix(PREFIX))
            return is_always_inherited(name) or bool(is_own)
        if were_fitted and matches(_LENGTHS, name):
            return False
        # A user who sets such a macro is steering the binding that reads it.
        macros = {leaf.name for leaf in leaves(statement.value) if isinstance(leaf, Macro)}
        return is_always_inherited(name) or matches(also, name) or bool(macros & macros_given)

    return inherits


def open_pretrained(request: Request, lora_base: Any) -> Weights | None:
    """Returns the weights that --pretrained names, if it does."""
    name = request.pretrained
    if not name:
        return None
    has_config = not request.needs_weights and storage.is_file(os.path.join(name, OPERATIVE_CONFIG))
    if has_config and not stores.steps_in(name):
        return None
    name = selection.last_checkpoint(name) if request.is_original else name
    base = lora_base and str(lora_base)
    # First without weights, so that an unsupported model is refused before they are fetched.
    described = locate.open_weights(name, with_weights=False, base=base)
    if request.mode == "embed":
        sentence_modules.check(described.folder, name)
    elif locate.is_encoder_alone(described):
        raise huggingface.no_decoder(name)
    return locate.open_weights(name, base=base) if request.needs_weights else described


def _of_model_dir(request: Request, files: gin_files.GinFiles, given: Statements) -> Statements:
    """Returns the latest launch's config for a resume, and the checkpoint's for any other use."""
    if not request.model_dir:
        return []
    directory = ModelDirectory(request.model_dir)
    if request.trains:
        return _saved(files, directory, None)
    steps = selection.present_steps(
        directory, last_value([*request.defaults, *given], request.step_binding)
    )
    if len(steps) > 1 and not request.is_original:
        _check_read_alike(directory, steps)
    return _saved(files, directory, max(steps, default=None))


def _check_read_alike(directory: ModelDirectory, steps: Sequence[int]) -> None:
    def reading(step: int) -> list[Any]:
        return list(map(saved_values.read(directory.path, step).get, SAVED_WITH_MODEL))

    for step in steps[:-1]:
        if reading(step) != reading(steps[-1]):
            raise UsageError(
                f"Steps {step:,} and {steps[-1]:,} of {directory.path} were trained with other "
                "templates or labels. Use them one at a time, with --checkpoint_step."
            )


def _saved(files: gin_files.GinFiles, directory: ModelDirectory, step: int | None) -> Statements:
    path = directory.config_file(step)
    statements = files.read(path) if storage.is_file(path) else []
    return [_with_present_files(statement, directory) for statement in statements]


def _with_present_files(
    statement: Assignment | Import, directory: ModelDirectory
) -> Assignment | Import:
    """Follows data that has moved together with its run."""
    if isinstance(statement, Import):
        return statement
    if short_name(statement.name) not in _NAMES_OF_PATHS:
        return statement

    def present(leaf: Any) -> Any:
        return moves.data_file(directory, leaf) if isinstance(leaf, str) else leaf

    return dataclasses.replace(statement, value=map_leaves(statement.value, present))


def _of_pretrained(
    request: Request, files: gin_files.GinFiles, weights: Weights | None
) -> Statements:
    if isinstance(weights, Adapted) and isinstance(weights.adapters, peft.PeftAdapters):
        origin = Origin(Source.SAVED, f"{weights.name}'s {peft.CONFIG}")
        base = weights.open_base(request.needs_weights)
        own = usage.in_folder(weights.adapters.folder, base, request.trains)
        lora = (weights.adapters.settings | own).items()
        of_base = _of_pretrained(request, files, base)
        return [*of_base, *(Assignment(PREFIX + n, value, origin) for n, value in lora)]
    if isinstance(weights, huggingface.HuggingFaceModel):
        origin = Origin(Source.SAVED, f"{weights.name}'s {huggingface.CONFIG}")
        with blame_input(f"{weights.name} lacks a setting in its {huggingface.CONFIG}"):
            bindings = weights.bindings(Macro)
        own = usage.in_folder(weights.folder, weights, request.trains)
        bindings |= {PREFIX + name: value for name, value in own.items()}
        return [Assignment(name, value, origin) for name, value in bindings.items()]
    folder = weights.folder if weights else str(request.pretrained)
    saved = _saved(files, ModelDirectory(folder), stores.step_of(weights.name) if weights else None)
    if not (saved or request.gin_file or request.gin_param):
        raise UsageError(
            f"{folder} has no {OPERATIVE_CONFIG} to say what model it is. "
            "Name the model with --gin_file, such as models/t5.1.1.base.gin."
        )
    return saved


def _reads_the_same_files(
    request: Request, statements: Statements, unfiltered: Statements, folders: Sequence[str]
) -> bool:
    """Whether this run reads the files that the saved encoding, header and columns were for."""
    saved = [s for s in unfiltered if s.origin.source == Source.SAVED]
    known = paths_in([last_value(saved, TRAIN_FILE), last_value(saved, _EVAL_FILE)])
    now = paths_in(last_value(statements, TRAIN_FILE)) if request.trains else request.data_files
    if not now:
        return False
    if set(map(storage.absolute, now)) <= set(map(storage.absolute, known)):
        return True
    with contextlib.suppress(UsageError):  # They may have been moved, or named by a pattern.
        content = text_lines.content_id(text_lines.expand(now))
        return any(
            content.startswith(start) for start in map(_content_trained_on, folders) if start
        )
    return False


def paths_in(value: Any) -> list[str]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, str)]


def _content_trained_on(folder: str) -> str:
    """Returns the start of the training files' digest, from the last checkpoint's position."""
    directory = ModelDirectory(folder)
    steps = directory.steps()
    positions = (directory.record(steps[-1]) or {}).get("data") if steps else None
    return str(positions[0].get("order", "")).partition(" ")[0] if positions else ""
