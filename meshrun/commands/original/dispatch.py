"""The original's `run.mode` values."""

import importlib
from typing import Any

from meshrun.config import inheritance
from meshrun.config.request import Request
from meshrun.errors import UsageError, suggest
from meshrun.libraries import quiet

# Each mode's module under meshrun.launch, its function, and its further arguments.
_MODES: dict[str, tuple[Any, ...]] = {
    "train": ("ordinary", "train"),
    "infer": ("original.infer", "infer"),
    "score_from_strings": ("original.score", "score_from_strings"),
    "score_from_dataset": ("original.score", "score_from_dataset"),
    "eval": ("original.evaluate", "evaluate_tasks"),
    "score_eval": ("original.evaluate", "evaluate_tasks", True),
    "perplexity_eval": ("original.evaluate", "evaluate_perplexity"),
    "export_infer": ("export", "export_with_timestamp", False),
    "export": ("export", "export_with_timestamp", False),
    "export_score": ("export", "export_with_timestamp", True),
}


def configured_mode(request: Request) -> str:
    mode = inheritance.configured_mode(request)
    if not isinstance(mode, str) or mode not in _MODES:
        raise UsageError(
            f"run.mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}."
            f"{suggest(str(mode), _MODES)}"
        )
    return mode


def run_mode(mode: str, request: Request) -> Any:
    """Imports the mode only now, since training on files needs no TensorFlow in this process."""
    module, function, *arguments = _MODES[mode]
    with quiet.importing():
        imported = importlib.import_module(f"meshrun.launch.{module}")
    return getattr(imported, function)(request, *arguments)
