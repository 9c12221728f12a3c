"""Runs a command's module, after the checks that all commands share.

Commands import the libraries as late as they can. Those take seconds to load, and where only jobs
are run, gin and TensorFlow are not installed.
"""

import importlib
from typing import Any

from meshrun.commands import requests
from meshrun.data.writers import line_output, overwriting
from meshrun.errors import UsageError
from meshrun.io import storage
from meshrun.libraries import jax_support, quiet, versions
from meshrun.settings import sections

_WITHOUT_A_MODEL = ("data", "vocabulary", "report", "doctor")
_WITHOUT_TENSORFLOW = (*_WITHOUT_A_MODEL, "predict", "score", "rank", "evaluate", "export")
_OUTPUT_FLAGS = ("output_file", "save_predictions", "save_program")
_FLAGS_OF_MODELS = ("model_dir", "pretrained", "lora_base", "vocabulary", "job")


def run(module: str, flags: requests.Flags) -> None:
    """Calls `run(flags)` in this module of `meshrun.commands`."""
    name, given = module.partition(".")[0], requests.given(flags)
    if not ("job" in given or name in _WITHOUT_TENSORFLOW or versions.can_prepare()):
        raise UsageError(
            "This needs TensorFlow, Mesh-TF, t5 and gin. Install all of meshrun (in its folder: "
            f"{jax_support.full_install_command()}), or run `meshrun prepare` elsewhere and "
            "`meshrun train --job` here."
        )
    if name not in ("original", "report"):  # These two choose their files' endings.
        _check_outputs(given)
    wants_estimator = versions.has_estimator() or given.get("engine") == "estimator"
    if wants_estimator and name not in _WITHOUT_A_MODEL:  # Its environment's jax is too old.
        _run_with_estimator(name, flags)
    else:
        importlib.import_module(f"meshrun.commands.{module}").run(flags)


def _check_outputs(given: dict[str, Any]) -> None:
    """Refuses an output that would replace a model's file, its config or its training data."""

    def paths(*names: str) -> list[str]:
        values = (given.get(name, []) for name in names)
        return [path for one in values for path in ([one] if isinstance(one, str) else one)]

    described = filter(storage.is_file, paths("gin_file", "vocabulary"))
    read = [*described, *paths("train_file", *sections.FURTHER_FILES)]
    for output in set(paths(*_OUTPUT_FLAGS)) - {line_output.STANDARD_OUTPUT, ""}:
        overwriting.protect_models(output, filter(storage.is_local, paths(*_FLAGS_OF_MODELS)))
        line_output.check_destination(output, read)


def _run_with_estimator(name: str, flags: requests.Flags) -> None:
    from meshrun.commands.original import model_api, modes

    is_plain = not (getattr(flags, "use_model_api", False) or getattr(flags, "job", None))
    if name not in ("train", "original") or not is_plain:
        raise UsageError("The estimator engine runs `meshrun train` and run.mode only. Use those.")
    request, mode = requests.training(flags), "train"
    if name == "original":
        model_api.report_unread(flags)
        request = requests.original(flags)
        mode = modes.configured_mode(request)
    quiet.import_quietly("meshrun.commands.estimator.engine").run(request, mode)
