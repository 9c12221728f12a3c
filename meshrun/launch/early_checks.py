"""Finds mistakes in flags, files and columns before any slow import.

Preparing finds them too, so whatever only gin can evaluate is passed over here.
"""

from meshrun.config.inheritance import paths_in
from meshrun.config.resolve import Resolved
from meshrun.data.objectives import objectives
from meshrun.data.readers import dataset_folders, first_look
from meshrun.errors import UsageError
from meshrun.inference.decoding import search_rules
from meshrun.io import console
from meshrun.models import vocabulary_files
from meshrun.settings import FIELDS, TRAIN_FILE
from meshrun.settings.statements import is_plain, last_assignment, last_value
from meshrun.training import run_length

_OF_T5S_READER = (
    "tsv_dataset_fn.shuffle_buffer_size",
    "packed_parallel_tsv_dataset.max_encoded_len",
)


def check(resolved: Resolved) -> None:
    request, settings = resolved.request, resolved.settings
    objectives.chosen(settings)
    if request.trains:
        run_length.check_epochs(settings.run.epochs, request.model_dir)
    if any(not FIELDS[name].gin for name in resolved.left_to_gin):
        return
    with console.muted():  # Preparing or running will say the same.
        if settings.launch.vocabulary:
            vocabulary_files.named(settings.launch.vocabulary, 0, None)
        if request.needs_weights and not request.trains:
            first_look.check_files_for_use(request, settings)
    if request.needs_weights and request.trains:
        _check_training_files(resolved)
    if request.mode == "predict" and "temperature" not in resolved.left_to_gin:
        search_rules.check_wanted_early(settings)


def _check_training_files(resolved: Resolved) -> None:
    statements, settings = resolved.statements, resolved.settings
    model_type = last_value(statements, "run.model_type")
    if not is_plain(model_type) or any(last_assignment(statements, n) for n in _OF_T5S_READER):
        return
    is_text = objectives.chosen(settings, model_type).reads_text
    for name in ("target_file", "eval_target_file"):
        if is_text and settings[name]:
            raise UsageError(f"This objective reads plain text, which has no --{name}. Drop it.")
    patterns = paths_in(last_value(statements, TRAIN_FILE)) if resolved.trains_on_files else []
    patterns = [
        dataset_folders.announce_split(pattern, dataset_folders.TRAIN) for pattern in patterns
    ]
    with console.muted():
        settings = settings if is_text else first_look.with_known_templates(patterns, settings)
        first_look.check_files([*patterns, *settings.run.eval_file], settings, not is_text)
