"""The stage of preparing for --teacher: its own config, and whether it suits the student."""

import contextlib
import dataclasses

from meshrun.checkpoints import Weights
from meshrun.config.resolve import resolve
from meshrun.data.tokenizers import Vocabularies
from meshrun.errors import UsageError
from meshrun.graph.summary import GraphSummary
from meshrun.io import console
from meshrun.job.spec import ModelSpec, TeacherSpec, Variable
from meshrun.layout import Precision
from meshrun.layout.tensors import TEACHER
from meshrun.models import teachers, vocabulary_files
from meshrun.prepare.configure import Config, configure
from meshrun.prepare.vocabulary_choice import table_bindings


@dataclasses.dataclass(frozen=True)
class Teacher:
    weights: Weights
    vocabularies: Vocabularies | None  # The original saves none.
    model_type: str
    config_text: str
    identity: str | None

    def for_student(self, student: ModelSpec, vocabularies: Vocabularies) -> TeacherSpec:
        """Checks that the two models' logits are comparable, and settles the precision."""
        name, kind = self.weights.name, self.model_type
        if kind != student.model_type or kind == "bi_student_teacher":
            raise UsageError(
                f"The teacher {name} has model_type '{kind}', and the student "
                f"'{student.model_type}'. Give both the same, and not 'bi_student_teacher'."
            )
        teachers.require_same_vocabulary(name, self.vocabularies or vocabularies, vocabularies)
        # T5 overflows float16.
        dtype = "bfloat16" if student.precision.activations == "bfloat16" else "float32"
        sizes = student.input_vocab_size, student.output_vocab_size
        model = ModelSpec(kind, *sizes, Precision(dtype, dtype))
        return TeacherSpec(model, self.config_text, self.identity)


def open_teacher(config: Config) -> Teacher | None:
    """Reads the teacher's config as `meshrun score` would, with the student's set aside."""
    if not (name := config.settings.run.teacher):
        return None
    with teachers.blame(name), console.muted(), contextlib.ExitStack() as scope:
        weights = teachers.open_weights(name, config.request.needs_weights)
        own = configure(
            resolve(teachers.request_to_use(config.request, weights.name, "score")), scope
        )
        vocabularies = vocabulary_files.of_weights(weights)
        text = own.as_text(table_bindings(own, vocabularies) if vocabularies else {})
        identity = weights.identity if config.request.needs_weights else None
        opened = Teacher(weights, vocabularies, own.values.model_type, text, identity)
    if not vocabularies:
        console.notice(
            f"No vocabulary lies with the teacher {name}. Taking it to be the student's."
        )
    return opened


def set_apart(
    teacher: TeacherSpec | None, gradients: GraphSummary
) -> tuple[TeacherSpec | None, GraphSummary]:
    """Returns the teacher with its variables, and the summary with only the student's."""
    if not teacher:
        return None, gradients

    def of(is_teachers: bool) -> dict[str, Variable]:
        every = gradients.variables.items()
        return {name: v for name, v in every if name.startswith(TEACHER) == is_teachers}

    return (
        dataclasses.replace(teacher, variables=of(True)),
        dataclasses.replace(gradients, variables=of(False)),
    )
