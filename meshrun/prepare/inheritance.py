"""Which gin statements make up a run, in what order, and what it inherits from earlier runs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from meshrun import console, observations, saved_config, settings, storage
from meshrun.checkpoints import earlier_reading, huggingface, locate, peft, stores
from meshrun.checkpoints.adapters import Adapted
from meshrun.checkpoints.directory import OPERATIVE_CONFIG, ModelDirectory
from meshrun.checkpoints.huggingface import HuggingFaceModel
from meshrun.checkpoints.weights import Weights
from meshrun.config import gin_files
from meshrun.config.origin import CHOSEN, Origin, Source
from meshrun.config.request import Request
from meshrun.config.statements import Assignment, Import, Macro, leaves, map_leaves
from meshrun.data import text_lines
from meshrun.errors import UsageError, blame_input
from meshrun.job import TRAIN_FILE
from meshrun.setting_kinds import OPTIMIZER, TASK, Kind, kind_of_gin_name, matches

Statements = list[Assignment | Import]
_LENGTHS = r"run\.sequence_length"
# These only say which function reads which data, so that naming a new task is enough.
_DATA_WIRING = (
    r"MIXTURE_NAME|run\.train_dataset_fn|\w+\.mixture_or_task_name|tsv_dataset_fn\.filename"
)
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
    pretrained = _pretrained(request, last_value(given, f"{settings.PREFIX}lora_base"))
    # A job's cache key has the model directory's own config, wherever that directory is.
    with observations.recording(None):
        from_own = _keeps_rules_of_first_release(request) or not request.pretrained
        is_wanted = request.use_saved_config or request.pretrained
        saved = _saved(files, request.model_dir) if from_own and is_wanted else []
    if not from_own:
        saved = _of_pretrained(request, files, pretrained)
    folders = [*files.saved_folders, *given_folders]
    inherits = _rule(request, from_own, saved, given)
    inherited = [s for s in saved if isinstance(s, Import) or inherits(s)]
    statements = [*first, *inherited, *request.defaults, *given]
    if any(map(is_saved_data_setting, statements)) and not _reads_the_same_files(
        request, statements, [*saved, *given], folders
    ):
        statements = [s for s in statements if not is_saved_data_setting(s)]
    if request.trains:
        paths = _paths(last_value(statements, TRAIN_FILE))
        earlier = earlier_reading.settings_for(request.model_dir, paths).items()
        statements += [Assignment(settings.PREFIX + n, value, CHOSEN) for n, value in earlier]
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
    field = settings.FIELDS.get(name.removeprefix(settings.PREFIX))
    if field and name.startswith(settings.PREFIX):
        return Kind(field.metadata["kind"])
    return kind_of_gin_name(name)


def _given(request: Request, files: gin_files.GinFiles) -> Statements:
    statements = [s for name in request.gin_files for s in files.read(name)]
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
    rank = f"{settings.PREFIX}lora_rank"
    goes_on = request.trains and last_value(saved, rank) and last_value(given, rank) != 0
    own = _ADAPTERS if goes_on else ""
    if last_value(given, f"{settings.PREFIX}keep_optimizer_state") is True:
        also += f"|{OPTIMIZER}"
        own += r"|optimizer|adam_\w+"
    # Lengths that were fitted to the other run's file are no property of the model.
    were_fitted = last_value(saved, f"{settings.PREFIX}fitted_lengths")
    macros_given = {s.name for s in given if isinstance(s, Assignment) and s.origin.is_users}

    def inherits(statement: Assignment) -> bool:
        name = statement.name
        if name.startswith(settings.PREFIX):
            is_own = re.fullmatch(own, name.removeprefix(settings.PREFIX))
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
    return locate.open_weights(name, with_weights=False, base=lora_base and str(lora_base))


def _saved(files: gin_files.GinFiles, folder: str | None) -> Statements:
    path = os.path.join(folder or "", OPERATIVE_CONFIG)
    return files.read(path) if folder and storage.is_file(path) else []


def _of_pretrained(
    request: Request, files: gin_files.GinFiles, weights: Weights | None
) -> Statements:
    if isinstance(weights, Adapted) and isinstance(weights.adapters, peft.PeftAdapters):
        origin = Origin(Source.SAVED, f"{weights.name}'s {peft.CONFIG}")
        lora = weights.adapters.settings.items()
        of_base = _of_pretrained(request, files, weights.open_base(False))
        return [*of_base, *(Assignment(settings.PREFIX + n, value, origin) for n, value in lora)]
    if isinstance(weights, HuggingFaceModel):
        origin = Origin(Source.SAVED, f"{weights.name}'s {huggingface.CONFIG}")
        with blame_input(f"{weights.name} lacks a setting in its {huggingface.CONFIG}"):
            bindings = huggingface.bindings_for(weights.config, Macro)
        return [Assignment(name, value, origin) for name, value in bindings.items()]
    folder = weights.folder if weights else request.pretrained
    saved = _saved(files, folder)
    if not (saved or request.gin_files or request.gin_params):
        raise UsageError(
            f"{folder} has no {OPERATIVE_CONFIG} to say what model it is. "
            "Name the model with --gin_file, such as models/t5.1.1.base.gin."
        )
    return saved


def _with_column_or_template(statements: Statements) -> Statements:
    """A column and a template say the same thing, so the user's own replaces a saved other."""
    for side in ("input", "target"):
        names = [f"{settings.PREFIX}{side}_{kind}" for kind in ("column", "template")]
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
        *_paths(last_value(saved, "meshrun/eval_file")),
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
