"""Turns parsed flags into a request."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from meshrun.checkpoints.selection import AUTO
from meshrun.io import storage
from meshrun.settings import CHOSEN, Assignment, Origin, Reference
from meshrun.settings.request import GIN_FLAGS, Request
from meshrun.settings.sections import FIELDS, FINE_TUNING_RATE, RATE, Settings

Flags = argparse.Namespace  # With `words`, the command line as it was typed.
_OF_T5 = "t5.models.mesh_transformer"
_ALSO_IN_REQUEST = ("module_import", "pretrained", "checkpoint_step", "tpu_job_name", "target")


def given(flags: Flags) -> dict[str, Any]:
    """Returns the flags that were given, by name."""
    pairs = vars(flags).items()
    return {name: value for name, value in pairs if value not in (None, []) and name != "words"}


def given_settings(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in given(flags).items() if name in FIELDS}


def settings_of(flags: Flags) -> Settings:
    """Returns the settings of the flags alone, for a command that reads no config."""
    return Settings.of(**given_settings(flags))


def plain(flags: Flags) -> Request:
    """Returns a request that has the flags and nothing implied by them."""
    named, settings = given(flags), given_settings(flags)
    if flags.t5_tfds_data_dir:
        settings["tfds_data_dir"] = storage.absolute(flags.t5_tfds_data_dir)
    if folders := flags.additional_task_cache_dirs:
        settings["task_cache_dirs"] = tuple(map(storage.absolute, folders))
    return Request(
        flags.model_dir,
        job_folder=named.get("job"),
        settings=settings,
        command=flags.words,
        **{name: named[name] for name in (*GIN_FLAGS, *_ALSO_IN_REQUEST) if name in named},
    )


def training(flags: Flags) -> Request:
    defaults, bindings = [], []
    start = flags.pretrained or (flags.teacher if flags.keep_decoder_layers else None)
    if start:
        defaults.append(Assignment(RATE, FINE_TUNING_RATE, CHOSEN))
        bindings.append(_of_flag("pretrained", "run.init_checkpoint", start))
    if flags.train_file:
        reader = Reference(f"{_OF_T5}.tsv_dataset_fn")
        bindings.append(_of_flag("train_file", "run.train_dataset_fn", reader))
    return dataclasses.replace(
        plain(flags),
        pretrained=start,
        defaults=defaults,
        bindings=bindings,
        use_saved_config=not flags.gin_file,
        metrics=getattr(flags, "metrics", None) or (),
        callbacks=getattr(flags, "callbacks", ()),
    )


def original(flags: Flags) -> Request:
    """Returns the original's request, which reads every line of a file as an example."""
    request = training(flags)
    if not flags.train_file:  # It is then the model API's, for scoring.
        settings = {
            name: value for name, value in request.settings.items() if name != "target_file"
        }
        request = dataclasses.replace(request, settings=settings)
    defaults = [*request.defaults, Assignment("meshrun/lenient_reading", True, CHOSEN)]
    return dataclasses.replace(request, defaults=defaults, use_saved_config=False, is_original=True)


def inference(
    flags: Flags, mode: str, files: Sequence[str] = (), reads_pairs: bool = False
) -> Request:
    """Returns the request of a command that uses a trained model."""
    request, bindings = dataclasses.replace(plain(flags), mode=mode), []
    if task := getattr(flags, "mixture_or_task", None):
        function = Reference(f"{_OF_T5}.mesh_eval_dataset_fn")
        bindings += [
            _of_flag("mixture_or_task", "run.eval_dataset_fn", function),
            _of_flag("mixture_or_task", "mesh_eval_dataset_fn.mixture_or_task_name", task),
        ]
    if split := getattr(flags, "eval_split", None):
        bindings.append(_of_flag("eval_split", "run.dataset_split", split))
    defaults = {request.step_binding: AUTO, "run.dataset_split": "validation"}
    return dataclasses.replace(
        request,
        data_files=files,
        reads_pairs=reads_pairs,
        defaults=[Assignment(name, value, CHOSEN) for name, value in defaults.items()],
        bindings=bindings,
        use_saved_config=True,
    )


def _of_flag(flag: str, name: str, value: Any) -> Assignment:
    return Assignment(name, value, Origin.of_flag(flag))
