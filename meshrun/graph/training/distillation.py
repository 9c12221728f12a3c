"""The loss of a student that learns from a frozen teacher's logits (Hinton et al., 2015)."""

import copy
import dataclasses
from typing import Any

from meshrun.config import gin_files
from meshrun.graph.computation import Tensors
from meshrun.graph.model import Model, loss_weights
from meshrun.job.spec import TeacherSpec
from meshrun.layout.mesh import MeshLayout
from meshrun.layout.tensors import TEACHER
from meshrun.libraries.compat import mtf, tf1, transformer

_MESH_TFS_LOSS = transformer.Unitransformer._compute_loss  # Its faster form would drop the logits.


def teacher_logits(teacher: TeacherSpec, mesh: MeshLayout, features: Tensors) -> Any:
    """Builds the teacher from its own config, without dropout."""
    with (
        gin_files.scratch_config(gin_files.GinFiles().read_job(teacher.config_text)),
        tf1.variable_scope(TEACHER.rstrip("/")),
    ):
        return Model.of(teacher.model, mesh).logits(features)


@dataclasses.dataclass(frozen=True)
class DistillationLoss:
    """A `loss_fn` for Mesh-TF: share * its own loss + (1 - share) * T² * KL(teacher || student).

    Both distributions are at the temperature T. Tables may be padded to different sizes, and the
    teacher's is then cut to the ids that both have.
    """

    taught: Any  # The teacher's logits.
    temperature: float
    true_target_share: float
    students_own: Any = None  # The `loss_fn` that gin gives it, if any.

    def __call__(self, model: Any, context: Any, logits: Any, targets: Any, vocabulary: Any) -> Any:
        untaught = copy.copy(model)
        untaught._loss_fn = self.students_own
        hard = mtf.to_float(_MESH_TFS_LOSS(untaught, context, logits, targets, vocabulary))
        shared = min(vocabulary, self.taught.shape.get_dim_by_name(vocabulary.name))

        def cut(values: Any) -> Any:
            has_more = shared not in values.shape.dims
            return mtf.slice(values, 0, shared.size, shared.name) if has_more else values

        ours = cut(mtf.log_softmax(mtf.to_float(logits) / self.temperature, vocabulary))
        theirs = mtf.log_softmax(mtf.to_float(cut(self.taught)) / self.temperature, shared)
        divergence = mtf.reduce_sum(mtf.exp(theirs) * (theirs - ours), reduced_dim=shared)
        soft = mtf.reduce_sum(divergence * loss_weights(model, context, targets))
        share = self.true_target_share
        mixed = hard * share + soft * ((1 - share) * self.temperature**2)
        return mtf.cast(mixed, context.activation_dtype)
