"""The two Mesh-TF graphs of a training step: one microbatch's gradients, and the update."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from meshrun.checkpoints import adapters
from meshrun.errors import UsageError
from meshrun.graph.computation import Computation, Tensors, shape_of
from meshrun.graph.model import Model, decoder_of, feature_specs
from meshrun.graph.rewrites import adafactor, rewrites
from meshrun.graph.summary import GraphSummary
from meshrun.graph.training import distillation, lora
from meshrun.job.spec import TeacherSpec
from meshrun.layout import Dims, TensorSpec
from meshrun.layout.forms import MESH_TFS_OWN, Forms
from meshrun.libraries.compat import mtf, tf, tf1
from meshrun.settings import Settings

LOSS = "loss"
GRADIENT = "gradient of "
RATE, LAST_STEP = "learning_rate", "last_step"
_SCALAR = TensorSpec((), "float32")
_PARTS = {"encoder": r"(^|/)encoder/", "embeddings": r"embedding$"}  # What --freeze has words for.


@dataclasses.dataclass(frozen=True)
class TrainingGraphs:
    """Everything about a step but the batch size and the layout."""

    model: Model
    features: frozenset[str]
    lengths: Mapping[str, int]
    optimizer: Callable[..., Any]
    schedule: Callable[[Any, Any], Any] | None = None  # Gin's. It takes the step and the last one.
    takes_rate: bool = True  # False where the optimizer has its own, which is then no input.
    variable_filter: str | Callable[[Any], Any] | None = None
    outer_batch: int = 1
    ensemble_inputs: int | None = None
    forms: Forms = MESH_TFS_OWN
    settings: Settings = dataclasses.field(default_factory=Settings)
    teacher: TeacherSpec | None = None

    def rows(self, batch_size: int) -> int:
        """Returns the rows of a batch. Each member of an ensemble may read a batch of its own."""
        return batch_size * (self.ensemble_inputs or 1)

    def batch_dims(self, sequences: int) -> Dims:
        ensemble = (("ensemble", self.ensemble_inputs),) if self.ensemble_inputs else ()
        inner = sequences // self.outer_batch
        return (*ensemble, ("outer_batch", self.outer_batch), ("batch", inner))

    def gradients(self, microbatch_size: int, microbatches: int) -> Computation:
        """Returns the loss and gradients of a microbatch, scaled so that their sums are the
        batch's.
        """

        def build(mesh: Any, features: Tensors) -> Tensors:
            features = self.model.as_one_sequence(features)
            loss_alone_reads_logits = self.model.model_type != "bi_student_teacher"
            with rewrites.faster_forms(mesh.graph, self.forms, loss_alone_reads_logits):
                loss_fn = self._taught_loss(features)
                of_teacher = len(mesh.graph.trainable_variables)
                with lora.with_adapters(self.settings, self._is_frozen, self.model.new_token_ids):
                    _, loss = self.model.logits_and_loss(features, "train", microbatches, loss_fn)
            trained = self._trained(self._not_frozen(mesh.graph.trainable_variables[of_teacher:]))
            gradients = mtf.gradients([loss], [variable.value for variable in trained])
            return {LOSS: loss} | {
                GRADIENT + variable.name: mtf.to_float(gradient)
                for variable, gradient in zip(trained, gradients, strict=True)
                if gradient is not None
            }

        inputs = feature_specs(self.features, self.batch_dims(microbatch_size), self.lengths)
        return Computation("gradients", inputs, build)

    def scheduled_rate(self) -> Computation:
        """Returns the rate that gin's schedule gives at this step."""

        def build(mesh: Any, inputs: Tensors) -> Tensors:
            assert self.schedule is not None
            rate = self.schedule(tf1.train.get_global_step(), _tf_tensor(inputs[LAST_STEP]))
            return {RATE: mtf.import_tf_tensor(mesh, tf.cast(rate, tf.float32), [])}

        return Computation("schedule", {LAST_STEP: _SCALAR}, build)

    def update(self, gradients: GraphSummary, names: Iterable[str]) -> Computation:
        inputs = {GRADIENT + name: gradients.outputs[GRADIENT + name] for name in names}

        def build(mesh: Any, given: Tensors) -> Tensors:
            variables, summed = [], {key: given[key] for key in inputs}
            for key in summed:
                name = key.removeprefix(GRADIENT)
                spec = gradients.variables[name]
                # The optimizer sees float32 weights even when the layers see bfloat16.
                dtype = mtf.VariableDType(
                    *map(tf.as_dtype, (spec.stored_dtype, spec.dtype, "float32"))
                )
                variables.append(mtf.get_variable(mesh, name, shape_of(spec.dims), dtype).operation)
            rate = _tf_tensor(given[RATE]) if self.takes_rate else None
            optimizer = self.optimizer(learning_rate=rate)
            if self.forms.rewrites and all(adafactor.covers(optimizer, v) for v in variables):
                for gradient, variable in zip(summed.values(), variables, strict=True):
                    adafactor.apply(optimizer, gradient, variable)
            else:
                optimizer.apply_grads(list(summed.values()), variables)
            return {}

        return Computation("update", inputs | {RATE: _SCALAR}, build)

    def loss_denominator(self, rows: int) -> float:
        """Returns what Mesh-TF divides the summed loss of a batch by."""
        network = decoder_of(self.model.build())
        is_joined = self.model.is_language_model and "inputs" in self.features
        length = self.lengths["targets"] + (self.lengths["inputs"] if is_joined else 0)
        return float(network._loss_denominator or rows * length)

    def _taught_loss(self, features: Tensors) -> Callable[[Any], Any] | None:
        """Builds the teacher, if there is one, and returns the student's `loss_fn`."""
        if not self.teacher:
            return None
        logits = distillation.teacher_logits(self.teacher, self.model.mesh, features)
        shares = self.settings.run.teacher_temperature, self.settings.run.true_target_share
        return functools.partial(distillation.DistillationLoss, logits, *shares)

    def _is_frozen(self, name: str) -> bool:
        return any(_freezes(part, name) for part in self.settings.run.freeze)

    def _not_frozen(self, variables: list[Any]) -> list[Any]:
        example = f"Names look like {variables[-1].name}."
        for part in self.settings.run.freeze:
            if not any(_freezes(part, variable.name) for variable in variables):
                raise UsageError(f"--freeze {part!r} matches no variable. {example}")
        if self.settings.run.lora_rank:
            left = [variable for variable in variables if adapters.is_of_adapter(variable.name)]
        else:
            left = [variable for variable in variables if not self._is_frozen(variable.name)]
        if not left:
            raise UsageError(f"--freeze leaves nothing to train. Narrow it. {example}")
        return left

    def _trained(self, variables: list[Any]) -> list[Any]:
        choose = self.variable_filter
        if isinstance(choose, str):
            chosen = [variable for variable in variables if re.search(choose, variable.name)]
        else:
            chosen = [variable for variable in variables if choose is None or choose(variable)]
        if not chosen:
            raise UsageError(
                f"variable_filter {choose!r} matches no variable, so nothing would be trained. "
                f"Names look like {variables[-1].name}."
            )
        return chosen


def _tf_tensor(imported: Any) -> Any:
    """Returns the TensorFlow tensor behind an input, which schedules and optimizers expect."""
    return imported.operation._tf_tensor


def _freezes(part: str, variable: str) -> bool:
    return bool(re.search(_PARTS.get(part, part), variable))


def gradient_specs(gradients: GraphSummary) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in gradients.outputs.items() if name != LOSS}
