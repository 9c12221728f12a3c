"""Which gin statements make up a run, in what order, and what it inherits from earlier runs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from meshrun.checkpoints import earlier_reading, moves, saved_values, selection, stores
from meshrun.checkpoints.adapters import Adapted
from meshrun.checkpoints.directory import OPERATIVE_CONFIG, ModelDirectory
from meshrun.checkpoints.weights import Weights
from meshrun.config import gin_files, stored
from meshrun.config.origin import CHOSEN, Origin, Source
from meshrun.config.request import Request
from meshrun.config.statements import Assignment, Import, Macro, leaves, map_leaves
from meshrun.data.readers import text_lines
from meshrun.errors import UsageError, blame_input
from meshrun.io import console, observations, storage
from meshrun.job.spec import TRAIN_FILE
from meshrun.models import huggingface, locate, peft, usage
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.settings import saved_config, sections
from meshrun.settings.gin_names import OPTIMIZER, TASK, Kind, kind_of_gin_name, matches

Statements = list[Assignment | Import]
_LENGTHS = r"run\.sequence_length"
# These only say which function reads which data, so that naming a new task is enough.
_DATA_WIRING = (
    r"MIXTURE_NAME|run\.train_dataset_fn|\w+\.mixture_or_task_name|tsv_dataset_fn\.filename"
)
_EVAL_FILE = f"{sections.PREFIX}eval_file"
_MOST_EPOCHS = 1000  # Each is packed before the first step, to count the run's steps.
_ADAPTERS = "lora_(rank|alpha|dropout|targets)|freeze"
# Using a model is no new run, so it still needs to know what its run trained on.
_FOR_USING_A_MODEL = (
    rf"{TASK}|{_LENGTHS}|run\.batch_size|tokens_per_batch|Unitransformer\.loss_denominator"
    r"|meshrun/(seed|fitted_lengths|objective|noise_density|mean_noise_span_length)"
)


@dataclasses.dataclass(frozen=True)
class Gathered:
    statements: Statements  # Later ones win.
    pretrained: Weights | None
    saved_folders: Sequence[str]  # Where each operative config that was read lies.
    starts_from_pretrained_config: bool


def gather(request: Request) -> Gathered:
    """Mesh-TF's defaults, what is inherited, meshrun's defaults, and then the user's own."""
    files = gin_files.GinFiles(request.gin_location_prefix)
    origin = Origin(Source.COMMAND, "--module_import")
    first: Statements = [Import(module, origin) for module in request.module_import]
    first += files.read(gin_files.DEFAULTS)
    given = _given(request, files)
    given_folders, files.saved_folders = files.saved_folders, []
    pretrained = _pretrained(request, last_value(given, f"{sections.PREFIX}lora_base"))
    # A training job's cache key has the directory's own config, wherever that directory is.
    with observations.recording(None) if request.trains else contextlib.nullcontext():
        from_own = _keeps_rules_of_first_release(request) or not request.pretrained
        is_wanted = request.use_saved_config or request.pretrained
        saved = _of_model_dir(request, files, given) if from_own and is_wanted else []
        _check_epochs(request, given)
    if not from_own:
        saved = _of_pretrained(request, files, pretrained)
    folders = [*files.saved_folders, *given_folders]
    inherits = _rule(request, from_own, saved, given)
    inherited = [s for s in saved if isinstance(s, Import) or inherits(s)]
    statements = stored.with_checked_imports([*first, *inherited, *request.defaults, *given])
    if any(map(is_saved_data_setting, statements)) and not _reads_the_same_files(
        request, statements, [*saved, *given], folders
    ):
        statements = [s for s in statements if not is_saved_data_setting(s)]
    if request.trains:
        paths = _paths(last_value(statements, TRAIN_FILE))
        earlier = earlier_reading.settings_for(request.model_dir, paths).items()
        statements += [Assignment(sections.PREFIX + n, value, CHOSEN) for n, value in earlier]
    return Gathered(_with_column_or_template(statements), pretrained, folders, not from_own)


def configured_mode(request: Request) -> Any:
    """`run.mode`, for the original's command line."""
    given = _given(request, gin_files.GinFiles(request.gin_location_prefix))
    return last_value(given, "run.mode", "train")


def last_value(statements: Sequence[Assignment | Import], name: str, default: Any = None) -> Any:
    """What gin will bind to a short name, as far as the text says. References are left as such."""
    found = last_assignment(statements, name)
    if found is None:
        return default
    others = [statement for statement in statements if statement is not found]

    def fill(leaf: Any) -> Any:
        return last_value(others, leaf.name, leaf) if isinstance(leaf, Macro) else leaf

    return map_leaves(found.value, fill)


def last_assignment(statements: Sequence[Assignment | Import], name: str) -> Assignment | None:
    assignments = (s for s in reversed(statements) if isinstance(s, Assignment))
    return next((s for s in assignments if saved_config.short_name(s.name) == name), None)


def kind_of(name: str) -> Kind:
    field = sections.FIELDS.get(name.removeprefix(sections.PREFIX))
    if field and name.startswith(sections.PREFIX):
        return Kind(field.metadata["kind"])
    return kind_of_gin_name(name)


def _given(request: Request, files: gin_files.GinFiles) -> Statements:
    statements = [s for name in request.gin_files for s in files.read(name)]
    statements += files.read_job(request.stored_config or "")
    statements += [s for text in request.gin_params for s in files.read_binding(text)]
    return [*statements, *request.flags]


def _rule(
    request: Request, from_own: bool, saved: Statements, given: Statements
) -> Callable[[Assignment], bool]:
    """Which statements of a saved config this run takes."""
    if request.trains and from_own:  # A resume. Launch settings give way by their origin.
        return lambda _: True
    if from_own:
        return lambda s: (
            kind_of(s.name) in (Kind.MODEL, Kind.DATA) or matches(_FOR_USING_A_MODEL, s.name)
        )
    also = f"{_DATA_WIRING}|{_LENGTHS}" if request.trains else _FOR_USING_A_MODEL
    # Adapters go on being trained, unless a rank of 0 asks to merge them.
    rank = f"{sections.PREFIX}lora_rank"
    goes_on = request.trains and last_value(saved, rank) and last_value(given, rank) != 0
    own = _ADAPTERS if goes_on else ""
    if last_value(given, f"{sections.PREFIX}keep_optimizer_state") is True:
        also += f"|{OPTIMIZER}"
        own += r"|optimizer|adam_\w+"
    # Lengths that were fitted to the other run's file are no property of the model.
    were_fitted = last_value(saved, f"{sections.PREFIX}fitted_lengths")
    macros_given = {s.name for s in given if isinstance(s, Assignment) and s.origin.is_users}

    def inherits(statement: Assignment) -> bool:
        name = statement.name
        if name.startswith(sections.PREFIX):
            is_own = re.fullmatch(own, name.removeprefix(sections.PREFIX))
            return kind_of(name) is Kind.MODEL or bool(is_own)
        if were_fitted and matches(_LENGTHS, name):
            return False
        # A user who sets such a macro is steering the binding that reads it.
        macros = {leaf.name for leaf in leaves(statement.value) if isinstance(leaf, Macro)}
        return kind_of(name) is Kind.MODEL or matches(also, name) or bool(macros & macros_given)

    return inherits


def _keeps_rules_of_first_release(request: Request) -> bool:
    """Version 0.1.0 let --pretrained pass on more, so a run that it began resumes from its own
    config, which holds all of that."""
    if not (request.trains and request.pretrained and request.model_dir):
        return False
    directory = ModelDirectory(request.model_dir)
    has_begun = directory.is_meshruns and directory.steps() and directory.config_text()
    return bool(has_begun) and not directory.run_record().get("begun_by")


def _pretrained(request: Request, lora_base: Any) -> Weights | None:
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
    return locate.open_weights(name, base=base) if request.needs_weights else described


def _check_epochs(request: Request, given: Statements) -> None:
    """A run that was begun with more may go on."""
    name = f"{sections.PREFIX}epochs"
    epochs = last_value(given, name)
    if not (request.trains and isinstance(epochs, int) and epochs > _MOST_EPOCHS):
        return
    saved = saved_values.read(request.model_dir, [name], None) if request.model_dir else {}
    if saved.get(name) != epochs:
        raise UsageError(
            f"--epochs may be at most {_MOST_EPOCHS:,}, not {epochs:,}, since their steps are "
            "counted before the first. For a longer run use --steps, which repeats the data."
        )


def _of_model_dir(request: Request, files: gin_files.GinFiles, given: Statements) -> Statements:
    """A resume takes the latest launch's config, and any other use takes its checkpoint's."""
    if not request.model_dir:
        return []
    directory = ModelDirectory(request.model_dir)
    if request.trains:
        return _saved(files, directory, None)
    name = f"run.{'export' if request.mode == 'export' else 'eval'}_checkpoint_step"
    steps = selection.present_steps(directory, last_value([*request.defaults, *given], name))
    if len(steps) > 1 and not request.is_original:
        _check_read_alike(directory, steps)
    return _saved(files, directory, max(steps, default=None))


def _check_read_alike(directory: ModelDirectory, steps: Sequence[int]) -> None:
    last = saved_values.read(directory.path, saved_values.OF_READING, steps[-1])
    for step in steps[:-1]:
        if saved_values.read(directory.path, saved_values.OF_READING, step) != last:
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
    if saved_config.short_name(statement.name) not in (TRAIN_FILE, _EVAL_FILE):
        return statement

    def present(leaf: Any) -> Any:
        return moves.data_file(directory, leaf) if isinstance(leaf, str) else leaf

    return dataclasses.replace(statement, value=map_leaves(statement.value, present))


def _of_pretrained(
    request: Request, files: gin_files.GinFiles, weights: Weights | None
) -> Statements:
    if isinstance(weights, Adapted) and isinstance(weights.adapters, peft.PeftAdapters):
        origin = Origin(Source.SAVED, f"{weights.name}'s {peft.CONFIG}")
        own = usage.in_folder(weights.adapters.folder, request.trains)
        lora = (weights.adapters.settings | own).items()
        of_base = _of_pretrained(request, files, weights.open_base(request.needs_weights))
        return [*of_base, *(Assignment(sections.PREFIX + n, value, origin) for n, value in lora)]
    if isinstance(weights, HuggingFaceModel):
        origin = Origin(Source.SAVED, f"{weights.name}'s {huggingface.CONFIG}")
        with blame_input(f"{weights.name} lacks a setting in its {huggingface.CONFIG}"):
            bindings = weights.bindings(Macro)
        own = usage.in_folder(weights.folder, request.trains)
        bindings |= {sections.PREFIX + name: value for name, value in own.items()}
        return [Assignment(name, value, origin) for name, value in bindings.items()]
    folder = weights.folder if weights else str(request.pretrained)
    saved = _saved(files, ModelDirectory(folder), stores.step_of(weights.name) if weights else None)
    if not (saved or request.gin_files or request.gin_params):
        raise UsageError(
            f"{folder} has no {OPERATIVE_CONFIG} to say what model it is. "
            "Name the model with --gin_file, such as models/t5.1.1.base.gin."
        )
    return saved


def _with_column_or_template(statements: Statements) -> Statements:
    """A column and a template say the same thing, so the user's own replaces a saved other."""
    for side in ("input", "target"):
        names = [f"{sections.PREFIX}{side}_{kind}" for kind in ("column", "template")]
        for given, saved in (names, names[::-1]):
            new, old = (last_assignment(statements, name) for name in (given, saved))
            if not (new and old and new.value and old.value):
                continue
            if new.origin.is_users and not old.origin.is_users:
                console.notice(f"{new.origin} takes the place of the saved {saved}.")
                statements = [s for s in statements if getattr(s, "name", None) != saved]
    return statements


def is_saved_data_setting(statement: Assignment | Import) -> bool:
    is_saved = isinstance(statement, Assignment) and statement.origin.source == Source.SAVED
    return is_saved and isinstance(statement, Assignment) and kind_of(statement.name) is Kind.DATA


def _reads_the_same_files(
    request: Request, statements: Statements, unfiltered: Statements, folders: Sequence[str]
) -> bool:
    """Whether this run reads the files that the saved encoding, header and columns were for."""
    saved = [s for s in unfiltered if s.origin.source == Source.SAVED]
    known = [
        *_paths(last_value(saved, TRAIN_FILE)),
        *_paths(last_value(saved, _EVAL_FILE)),
    ]
    now = _paths(last_value(statements, TRAIN_FILE)) if request.trains else request.data_files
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


def _paths(value: Any) -> list[str]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, str)]


def _content_trained_on(folder: str) -> str:
    """The start of the files' digest, with which a checkpoint's place in them begins."""
    directory = ModelDirectory(folder)
    steps = directory.steps()
    positions = (directory.record(steps[-1]) or {}).get("data") if steps else None
    return str(positions[0].get("order", "")).partition(" ")[0] if positions else ""
