"""`t5.models.MtfModel`, on meshrun."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from meshrun.checkpoints import stores
from meshrun.commands.original.modes import run_mode
from meshrun.config.bindings import callers_bindings
from meshrun.data.readers.formats import formats
from meshrun.errors import UsageError
from meshrun.graph.tasks import tasks
from meshrun.io import storage
from meshrun.libraries.compat import mesh_transformer
from meshrun.models import locate
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.settings import CHOSEN, Assignment, Origin, Reference, Request, Source
from meshrun.settings.sections import FINE_TUNING_RATE, RATE

_LAYOUT_RULES = "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch"
_ONE_SEQUENCE = ("sequences_per_batch", 1)
Steps = int | Sequence[int] | str | None


class MtfModel:
    """Takes the arguments of t5's class. Each call is a run of its own.

    Settings apply in this order, and later ones win: the saved config, whatever the caller
    has bound in gin, `extra_gin_bindings`, and arguments that differ from their defaults.
    """

    def __init__(
        self,
        model_dir: str,
        tpu: str | None = None,
        tpu_job_name: str | None = None,
        tpu_zone: str | None = None,
        gcp_project: str | None = None,
        tpu_topology: str = "v2-8",
        model_parallelism: int = 8,
        batch_size: int | tuple[str, int] = _ONE_SEQUENCE,
        sequence_length: int | dict[str, int] | None = None,
        model_type: str = "bitransformer",
        layout_rules: Any = _LAYOUT_RULES,
        mesh_shape: Any = None,
        mesh_devices: Sequence[str] | None = None,
        autostack: bool = True,
        learning_rate_schedule: Any = None,
        keep_checkpoint_max: int | None = None,
        save_checkpoints_steps: int = 5000,
        optimizer: Any = None,
        predict_fn: Callable[..., Any] | None = None,
        variable_filter: Any = None,
        ensemble_inputs: int | None = None,
        iterations_per_loop: int = 100,
        extra_gin_bindings: str | Sequence[str] | None = None,
    ) -> None:
        del autostack, tpu_job_name, tpu_topology  # XLA and the hardware settle these.
        self._arguments = {
            "run.sequence_length": (sequence_length, None),
            "run.model_type": (model_type, "bitransformer"),
            "run.layout_rules": (layout_rules, _LAYOUT_RULES),
            "run.mesh_shape": (mesh_shape or None, None),
            "run.mesh_devices": (mesh_devices, None),
            "run.learning_rate_schedule": (learning_rate_schedule, None),
            "run.keep_checkpoint_max": (keep_checkpoint_max, None),
            "run.save_checkpoints_steps": (save_checkpoints_steps, 5000),
            "run.optimizer": (optimizer, None),
            "run.predict_fn": (predict_fn, None),
            "run.variable_filter": (variable_filter, None),
            "run.ensemble_inputs": (ensemble_inputs, None),
            "run.iterations_per_loop": (iterations_per_loop, 100),
            "tpu_mesh_shape.model_parallelism": (model_parallelism, 8),
            "meshrun/tpu": (tpu or None, None),
            "meshrun/tpu_zone": (tpu_zone, None),
            "meshrun/gcp_project": (gcp_project, None),
        }
        extra = [extra_gin_bindings] if isinstance(extra_gin_bindings, str) else extra_gin_bindings
        # The command line puts its own request here, to add gin files and flags.
        self.request = Request(str(model_dir), gin_param=list(extra or []))
        self._batch_size = batch_size

    @property
    def batch_size(self) -> int | tuple[str, int]:
        """In sequences, unless it is per replica, which only a run can resolve."""
        if isinstance(self._batch_size, int) or not self._batch_size[0].endswith("per_batch"):
            return self._batch_size
        method, amount = self._batch_size
        lengths: Any = self._arguments["run.sequence_length"][0] or 512
        longest = lengths if isinstance(lengths, int) else max(lengths.values())
        return amount // longest if method.startswith("tokens") else amount

    @batch_size.setter
    def batch_size(self, value: int | tuple[str, int]) -> None:
        self._batch_size = value

    def train(
        self,
        mixture_or_task_name: str,
        steps: int,
        init_checkpoint: str | None = None,
        split: str = "train",
    ) -> None:
        """Trains until the step `steps`."""
        start = init_checkpoint and str(init_checkpoint)
        settings = {"run.train_steps": steps} | ({"run.init_checkpoint": start} if start else {})
        self._run("train", _training(mixture_or_task_name, split) | settings)

    def finetune(
        self,
        mixture_or_task_name: str,
        finetune_steps: int,
        pretrained_model_dir: str,
        pretrained_checkpoint_step: int = -1,
        split: str = "train",
    ) -> None:
        """Trains for `finetune_steps` more steps. The model may also be a Hugging Face one."""
        start = str(pretrained_model_dir)
        if pretrained_checkpoint_step != -1:
            start = stores.prefix_of(start, pretrained_checkpoint_step)
        settings: dict[str, Any] = {"meshrun/steps": finetune_steps, "run.init_checkpoint": start}
        settings["meshrun/keep_optimizer_state"] = True  # As the original does.
        self._run("train", _training(mixture_or_task_name, split) | settings, pretrained=start)

    def eval(
        self,
        mixture_or_task_name: str,
        checkpoint_steps: Steps = None,
        summary_dir: str | None = None,
        split: str = "validation",
        eval_with_score: bool = False,
        compute_sequence_length: bool = True,
    ) -> list[dict[str, Any]]:
        """Returns the metrics of each task at each step, besides writing them."""
        settings = _task("mesh_eval_dataset_fn", mixture_or_task_name, split) | {
            "run.eval_dataset_fn": mesh_transformer.mesh_eval_dataset_fn,
            "run.eval_checkpoint_step": checkpoint_steps,
            "run.eval_summary_dir": str(summary_dir) if summary_dir else None,
        }
        if compute_sequence_length:
            settings["run.sequence_length"] = None
        return list(self._run("score_eval" if eval_with_score else "eval", settings))

    def predict(
        self,
        input_file: str,
        output_file: str | None = None,
        checkpoint_steps: Steps = -1,
        beam_size: int = 1,
        temperature: float = 1.0,
        keep_top_k: int = -1,
        vocabulary: Any = None,
    ) -> None:
        """Writes `output_file-STEP`. As in t5, the default temperature samples."""
        if not all(isinstance(path, str | os.PathLike) for path in (input_file, output_file)):
            raise UsageError(
                "MtfModel.predict takes the paths of an input and an output file. "
                "For a list of texts, use meshrun.load(model_dir).predict(texts)."
            )
        settings = {
            "run.eval_checkpoint_step": checkpoint_steps,
            "decode_from_file.input_filename": str(input_file),
            "decode_from_file.output_filename": str(output_file),
        }
        self._run("infer", settings, vocabulary, _search(beam_size, temperature, keep_top_k))

    def score(
        self,
        inputs: str | Sequence[str] | None = None,
        targets: str | Sequence[str] | None = None,
        mixture_or_task_name: str | None = None,
        mixture_or_task_split: str | None = None,
        scores_file: str | None = None,
        checkpoint_steps: Steps = -1,
        vocabulary: Any = None,
    ) -> Any:
        """Returns the scores and the targets' texts. `inputs` and `targets` are lists or files."""
        if bool(inputs or targets) == bool(mixture_or_task_name or mixture_or_task_split):
            raise UsageError("Give either inputs and targets, or a task's name and split.")
        settings: dict[str, Any] = {
            "run.eval_checkpoint_step": checkpoint_steps,
            "save_scores.scores_filename": str(scores_file) if scores_file else None,
        }
        if inputs or targets:
            settings |= {"score_from_strings.inputs": inputs, "score_from_strings.targets": targets}
            return self._run("score_from_strings", settings, vocabulary)
        settings |= _task("mesh_eval_dataset_fn", mixture_or_task_name, mixture_or_task_split)
        settings["score_from_dataset.score_dataset_fn"] = mesh_transformer.mesh_eval_dataset_fn
        return self._run("score_from_dataset", settings, vocabulary)

    def export(
        self,
        export_dir: str | None = None,
        checkpoint_step: int = -1,
        beam_size: int = 1,
        temperature: float = 1.0,
        keep_top_k: int = -1,
        vocabulary: Any = None,
        eval_with_score: bool = False,
    ) -> bytes:
        """Returns the SavedModel's path, as bytes, as Estimator does."""
        settings = {
            "run.export_checkpoint_step": checkpoint_step,
            "run.export_path": str(export_dir or ""),
        }
        search = None if eval_with_score else _search(beam_size, temperature, keep_top_k)
        path = self._run(
            "export_score" if eval_with_score else "export_infer", settings, vocabulary, search
        )
        return str(path).encode()

    def _run(
        self,
        mode: str,
        settings: dict[str, Any],
        vocabulary: Any = None,
        search: dict[str, tuple[Any, Any]] | None = None,
        pretrained: str | None = None,
    ) -> Any:
        arguments = self._arguments | (search or {})
        arguments["run.batch_size"] = (self._batch_size, _ONE_SEQUENCE)
        arguments["run.vocabulary"] = (vocabulary, None)
        given = {name: value for name, (value, default) in arguments.items() if value != default}
        defaults = {name: default for name, (_, default) in (search or {}).items()}
        if search and given.get("Bitransformer.decode.beam_size"):
            defaults["Bitransformer.decode.temperature"] = 0.0  # Beams cannot sample.
        if mode == "train":  # The original trains with these, whatever a saved config says.
            defaults |= _TRAINING_DEFAULTS
        if pretrained and _is_from_hugging_face(pretrained):
            # Its step is 0, where the original's schedule is at ten times the rate for tuning.
            defaults[RATE] = FINE_TUNING_RATE
        origin = Origin(Source.COMMAND, "an argument of MtfModel", must_be_read=False)
        request = dataclasses.replace(
            self.request,
            pretrained=pretrained,
            use_saved_config=True,
            is_original=True,
            defaults=[
                *(Assignment(n, v, CHOSEN) for n, v in defaults.items()),
                *callers_bindings(),
            ],
            bindings=[
                *self.request.bindings,
                *(Assignment(n, v, origin) for n, v in (given | settings).items()),
            ],
        )
        return run_mode(mode, request)


_TRAINING_DEFAULTS = {
    "run.batch_size": _ONE_SEQUENCE,
    "run.learning_rate_schedule": Reference("learning_rate_schedule_noam"),
    "run.variable_filter": None,
    "run.save_checkpoints_steps": 5000,
}


def _is_from_hugging_face(name: str) -> bool:
    with contextlib.suppress(UsageError):  # The run will say what is wrong with it.
        weights = locate.owner_of_config(locate.open_weights(name, with_weights=False))
        return isinstance(weights, HuggingFaceModel)
    return False


def _task(function: str, name: str | None, split: str | None) -> dict[str, Any]:
    is_text = isinstance(name, str)
    is_file = is_text and (formats.has_table_name(str(name)) or storage.is_file(str(name)))
    if name is not None and (not is_text or (is_file and not tasks.is_registered(name))):
        raise UsageError(
            "MtfModel takes the name of a seqio task or mixture. To train or validate on a file, "
            "a list or a DataFrame, use meshrun.train(data, model_dir=..., pretrained=...)."
        )
    return {
        "MIXTURE_NAME": name,
        f"{function}.mixture_or_task_name": name,
        "run.dataset_split": split,
    }


def _training(name: str, split: str) -> dict[str, Any]:
    function = mesh_transformer.mesh_train_dataset_fn
    return _task("mesh_train_dataset_fn", name, split) | {"run.train_dataset_fn": function}


def _search(beam_size: int, temperature: float, keep_top_k: int) -> dict[str, tuple[Any, Any]]:
    """Returns each binding's value with its default."""
    return {
        "Bitransformer.decode.beam_size": (beam_size, 1),
        "Bitransformer.decode.temperature": (temperature, 1.0),
        "Bitransformer.decode.sampling_keep_top_k": (keep_top_k, -1),
    }
