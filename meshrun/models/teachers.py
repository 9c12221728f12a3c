"""Opens the model that --teacher names, and checks that it has the student's vocabulary."""

import contextlib
from collections.abc import Iterator

from meshrun.checkpoints import ModelDirectory, Weights, adapters, stores
from meshrun.data.tokenizers import Vocabularies
from meshrun.errors import UsageError
from meshrun.models import locate
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.settings import Request


def open_weights(name: str, with_weights: bool = True) -> Weights:
    weights = locate.open_weights(name, with_weights)
    is_described = isinstance(weights, HuggingFaceModel | adapters.Adapted)
    if not (
        is_described or ModelDirectory(weights.folder).config_text(stores.step_of(weights.name))
    ):
        raise UsageError(
            f"{weights.folder} has no operative_config.gin to say what model it is. Make a folder "
            "that has one, with `meshrun export --format=bundle` and the model's --gin_file."
        )
    return weights


def request_to_use(training: Request, name: str, mode: str) -> Request:
    """Returns a request for the teacher alone. The training's gin files are the student's."""
    return Request(
        None,
        mode,
        pretrained=name,
        use_saved_config=True,
        needs_weights=training.needs_weights,
        module_import=training.module_import,
        command=training.command,
    )


@contextlib.contextmanager
def blame(name: str) -> Iterator[None]:
    """Says of a message about a model that it is about the teacher."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Cannot use --teacher {name}. {error}") from error


def require_same_vocabulary(name: str, teachers: Vocabularies, students: Vocabularies) -> None:
    sizes = [[one.size for one in both] for both in (teachers, students)]
    if teachers.tokenize_like(students) and sizes[0] == sizes[1]:
        return
    theirs, ours = (f"{size[-1]:,}" for size in sizes)
    counts = f" ({theirs} ids, against {ours})" if theirs != ours else ""
    raise UsageError(
        f"The teacher {name} has another vocabulary than the student{counts}, so their logits "
        "cannot be compared. Use a student with the teacher's, with no tokens added or trimmed. "
        "Or write the teacher's predictions with `meshrun predict`, and train on those."
    )
