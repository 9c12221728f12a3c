"""The original's --use_model_api."""

import argparse

import meshrun
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Request

_DEFAULT_TRAIN_STEPS = 1000
_CHECKPOINT = ("checkpoint_mode", "checkpoint_steps")
_FLAGS_OF_MODE = {
    "train": ("mixture_or_task", "train_steps"),
    "finetune": ("mixture_or_task", "train_steps", "pretrained_model_dir", *_CHECKPOINT),
    "eval": ("mixture_or_task", "eval_split", "eval_summary_dir", *_CHECKPOINT),
    "predict": ("input_file", "output_file", *_CHECKPOINT),
    "score": ("input_file", "target_file", "output_file", *_CHECKPOINT),
    "export_predict": ("export_dir", *_CHECKPOINT),
    "export_score": ("export_dir", *_CHECKPOINT),
}
_NEAREST_BINDING = {
    "train_steps": "run.train_steps",
    "mixture_or_task": "MIXTURE_NAME",
    "pretrained_model_dir": "run.init_checkpoint",
    "eval_split": "run.dataset_split",
    "eval_summary_dir": "run.eval_summary_dir",
    "checkpoint_mode": "run.eval_checkpoint_step",
    "checkpoint_steps": "run.eval_checkpoint_step",
    "input_file": "input_filename",
    "target_file": "targets_filename",
    "output_file": "output_filename",
    "export_dir": "run.export_path",
    "model_parallelism": "tpu_mesh_shape.model_parallelism",
}


def report_unread(flags: argparse.Namespace) -> None:
    """Warns of the flags that this mode does not read, which the original drops silently."""
    if flags.mode and not flags.use_model_api:
        raise UsageError("--mode needs --use_model_api. Without it, bind utils.run.mode.")
    read = ["model_parallelism", *_FLAGS_OF_MODE[flags.mode]] if flags.mode else []
    read += ["target_file"] if flags.train_file else []
    for name, binding in _NEAREST_BINDING.items():
        if getattr(flags, name) and name not in read:
            reason = (
                f"--mode={flags.mode} does not read it."
                if flags.mode
                else (f"it needs --use_model_api. The gin name for it is {binding}.")
            )
            console.warn(f"--{name} has no effect: {reason}")
    for name in ("tpu_job_name", "tpu_topology"):
        if getattr(flags, name) and (flags.engine, name) != ("estimator", "tpu_job_name"):
            console.notice(f"--{name} is not needed: meshrun uses the hardware that it finds.")


def run(flags: argparse.Namespace, request: Request) -> None:
    if not (flags.mode and flags.model_dir):
        raise UsageError("--use_model_api needs --mode and --model_dir.")
    model = meshrun.MtfModel(flags.model_dir, model_parallelism=flags.model_parallelism or 8)
    if flags.batch_size:
        model.batch_size = flags.batch_size
    model.request = request
    steps = _checkpoint_steps(flags)
    train_steps = flags.train_steps or _DEFAULT_TRAIN_STEPS
    search = (flags.beam_size or 1, flags.temperature or 0.0, flags.keep_top_k or -1)
    if flags.mode == "train":
        model.train(_required(flags, "mixture_or_task"), train_steps)
    elif flags.mode == "finetune":
        task, start = _required(flags, "mixture_or_task"), _required(flags, "pretrained_model_dir")
        model.finetune(task, train_steps, start, _one(steps))
    elif flags.mode == "eval":
        split = flags.eval_split or "validation"
        model.eval(_required(flags, "mixture_or_task"), steps, flags.eval_summary_dir, split)
    elif flags.mode == "predict":
        model.predict(
            _required(flags, "input_file"), _required(flags, "output_file"), steps, *search
        )
    elif flags.mode == "score":
        targets, output = _required(flags, "target_file"), _required(flags, "output_file")
        model.score(flags.input_file, targets, scores_file=output, checkpoint_steps=steps)
    else:
        model.export(
            flags.export_dir, _one(steps), *search, eval_with_score=flags.mode == "export_score"
        )


def _required(flags: argparse.Namespace, name: str) -> str:
    if not getattr(flags, name):
        raise UsageError(f"--mode={flags.mode} needs --{name}.")
    value = getattr(flags, name)
    if isinstance(value, tuple) and len(value) > 1:  # Training takes several.
        raise UsageError(f"--{name} is repeated, and takes only one file. Give it once.")
    return str(value[0] if isinstance(value, tuple) else value)


def _checkpoint_steps(flags: argparse.Namespace) -> int | str | list[int]:
    if (flags.checkpoint_mode == "specific") != bool(flags.checkpoint_steps):
        raise UsageError(
            "--checkpoint_steps and --checkpoint_mode=specific go together. Give both."
        )
    return flags.checkpoint_steps or ("all" if flags.checkpoint_mode == "all" else -1)


def _one(steps: int | str | list[int]) -> int:
    if isinstance(steps, str) or (isinstance(steps, list) and len(steps) > 1):
        raise UsageError(
            "This mode uses one checkpoint. Use --checkpoint_mode=latest, or name one step."
        )
    return steps[0] if isinstance(steps, list) else steps
