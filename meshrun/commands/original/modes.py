"""The original's `run.mode` values."""

from typing import Any

from meshrun.commands import requests
from meshrun.commands.original import model_api
from meshrun.config import inheritance
from meshrun.errors import UsageError, suggest
from meshrun.libraries import quiet
from meshrun.settings import Request

# Each mode's function under meshrun, and its further arguments.
_MODES: dict[str, tuple[Any, ...]] = {
    "train": ("launch.route:train",),
    "infer": ("commands.original.infer:infer",),
    "score_from_strings": ("commands.original.score:score_from_strings",),
    "score_from_dataset": ("commands.original.score:score_from_dataset",),
    "eval": ("commands.original.evaluate:evaluate_tasks",),
    "score_eval": ("commands.original.evaluate:evaluate_tasks", True),
    "perplexity_eval": ("commands.original.evaluate:evaluate_perplexity",),
    "export_infer": ("commands.export.command:export_with_timestamp", "saved_model"),
    "export": ("commands.export.command:export_with_timestamp", "saved_model"),
    "export_score": ("commands.export.command:export_with_timestamp", "scoring"),
}


def run(flags: requests.Flags) -> None:
    """Runs `meshrun` without a command."""
    model_api.report_unread(flags)
    if flags.use_model_api:
        quiet.import_quietly("meshrun.mtf_model")
        model_api.run(flags, requests.training(flags))
    else:
        request = requests.original(flags)
        run_mode(configured_mode(request), request)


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
    function, *arguments = _MODES[mode]
    return quiet.import_quietly(f"meshrun.{function}")(request, *arguments)
