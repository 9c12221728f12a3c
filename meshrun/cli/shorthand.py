"""Flags as the gin bindings that they stand for."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from meshrun.checkpoints.selection import AUTO
from meshrun.config.origin import CHOSEN, Origin, Source
from meshrun.config.request import Request
from meshrun.config.statements import Assignment, Reference
from meshrun.io import storage
from meshrun.settings import sections

_BINDINGS = {
    "batch_size": "run.batch_size",
    "precision": "get_variable_dtype.activation_dtype",
    "learning_rate": "run.learning_rate_schedule",
    "train_file": "tsv_dataset_fn.filename",
    "beam_size": "Bitransformer.decode.beam_size",
    "temperature": "Bitransformer.decode.temperature",
    "keep_top_k": "Bitransformer.decode.sampling_keep_top_k",
    "max_decode_length": "Bitransformer.decode.max_decode_length",
    **{name: sections.PREFIX + name for name in sections.FIELDS},
}


def from_flag(flag: str, name: str, value: Any) -> Assignment:
    return Assignment(name, value, Origin(Source.COMMAND, f"--{flag}"))


def request_from(flags: argparse.Namespace, command: Sequence[str]) -> Request:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    bindings = [
        from_flag(flag, name, given[flag]) for flag, name in _BINDINGS.items() if flag in given
    ]
    if flags.t5_tfds_data_dir:
        folder = storage.absolute(flags.t5_tfds_data_dir)
        bindings.append(from_flag("t5_tfds_data_dir", "meshrun/tfds_data_dir", folder))
    if folders := list(map(storage.absolute, flags.additional_task_cache_dirs)):
        bindings.append(from_flag("additional_task_cache_dirs", "meshrun/task_cache_dirs", folders))
    return Request(
        model_dir=flags.model_dir,
        pretrained=given.get("pretrained"),
        gin_files=flags.gin_file,
        gin_params=flags.gin_param,
        flags=bindings,
        gin_location_prefix=flags.gin_location_prefix,
        module_import=flags.module_import,
        deprecated_gin_references=flags.additional_deprecated_gin_references,
        skip_unknown=bool(flags.skip_all_gin_unknowns),
        lengths=(flags.input_sequence_length, flags.target_sequence_length),
        tpu_job_name=given.get("tpu_job_name"),
        command=command,
    )


def training_request(flags: argparse.Namespace, command: Sequence[str]) -> Request:
    request = request_from(flags, command)
    defaults, bindings = [], list(request.flags)
    if flags.pretrained:
        defaults.append(Assignment("run.learning_rate_schedule", 0.001, CHOSEN))
        bindings.append(from_flag("pretrained", "run.init_checkpoint", flags.pretrained))
    if flags.train_file:
        reader = Reference("t5.models.mesh_transformer.tsv_dataset_fn")
        bindings.append(from_flag("train_file", "run.train_dataset_fn", reader))
    return dataclasses.replace(
        request, defaults=defaults, flags=bindings, use_saved_config=not flags.gin_file
    )


def original_request(flags: argparse.Namespace, command: Sequence[str]) -> Request:
    """The original reads every line of a file as an example, and cuts it to the bound lengths."""
    request = training_request(flags, command)
    defaults = [*request.defaults, Assignment("meshrun/lenient_reading", True, CHOSEN)]
    return dataclasses.replace(request, defaults=defaults, use_saved_config=False, is_original=True)


def inference_request(
    flags: argparse.Namespace, command: Sequence[str], mode: str, files: Sequence[str] = ()
) -> Request:
    selection = "run.export_checkpoint_step" if mode == "export" else "run.eval_checkpoint_step"
    request = request_from(flags, command)
    bindings = list(request.flags)
    if flags.checkpoint_step is not None:
        bindings.append(from_flag("checkpoint_step", selection, flags.checkpoint_step))
    if task := getattr(flags, "mixture_or_task", None):
        function = Reference("t5.models.mesh_transformer.mesh_eval_dataset_fn")
        bindings += [
            from_flag("mixture_or_task", "run.eval_dataset_fn", function),
            from_flag("mixture_or_task", "mesh_eval_dataset_fn.mixture_or_task_name", task),
        ]
    if split := getattr(flags, "eval_split", None):
        bindings.append(from_flag("eval_split", "run.dataset_split", split))
    defaults = [
        Assignment(selection, AUTO, CHOSEN),
        Assignment("run.dataset_split", "validation", CHOSEN),
    ]
    return dataclasses.replace(
        request,
        mode=mode,
        data_files=files,
        defaults=defaults,
        flags=bindings,
        use_saved_config=True,
    )
