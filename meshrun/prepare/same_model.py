"""Checks that a resumed run's config still describes the model that it was trained with."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from meshrun.checkpoints import OPERATIVE_CONFIG, ModelDirectory
from meshrun.config import gin_files, obsolete
from meshrun.config.run_config import RunConfig
from meshrun.errors import UsageError
from meshrun.graph import inference
from meshrun.graph.model import Model
from meshrun.graph.summary import summarize_graph
from meshrun.io import console
from meshrun.layout import Precision
from meshrun.settings import saved_config
from meshrun.settings.gin_names import changes_to_model


class _Graph(NamedTuple):
    fingerprint: str | None  # None if a layer has its own TensorFlow function or op.
    shapes: dict[str, list[int]]  # Of its variables.


def check_same_model(
    directory: ModelDirectory, model: Model, lengths: Mapping[str, int], now: str
) -> None:
    """Raises if the config `now` builds another model than the directory's saved config does."""
    before = directory.config_text()
    if before is None or before == now:
        return
    current = _logits_graph(model, lengths)
    saved = None
    with contextlib.suppress(UsageError):  # Its own layers may be gone.
        statements = gin_files.GinFiles().read(directory.file(OPERATIVE_CONFIG))
        with (
            console.muted(),
            gin_files.scratch_config(obsolete.translate(statements, ())) as bindings,
        ):
            was = dataclasses.replace(model, model_type=RunConfig(bindings).model_type)
            saved = _logits_graph(was, lengths)
    changes = saved_config.differences(before, now, only_shared=not directory.is_meshruns)
    if saved and saved.fingerprint and current.fingerprint:
        if saved.fingerprint != current.fingerprint:
            raise _another_model(directory, changes.values())
        return
    if saved and (variables := _differences(saved.shapes, current.shapes)):
        raise _another_model(directory, changes.values(), variables)
    if saved:
        cause = "A layer has its own TensorFlow code, so the model's graph cannot be compared"
        checked = "Only its variables' names and shapes were, and they are the same."
    else:
        cause = "The saved config no longer builds, so the model's graph cannot be compared"
        checked = "Only its variables' names and shapes are checked, against the checkpoint."
    message = f"{cause} with the one that was trained. {checked}"
    if of_model := changes_to_model(changes):
        console.warn(f"{message} Make sure that these are meant: {console.listed(of_model, 12)}.")
    else:
        console.notice(message)


def _logits_graph(model: Model, lengths: Mapping[str, int]) -> _Graph:
    """Returns a graph that is equal for models with the same logits, whatever their dropout."""
    # Language models of both kinds share their checkpoints by design.
    kind = "lm" if model.is_language_model else model.model_type
    plain = dataclasses.replace(model, model_type=kind, precision=Precision())
    used = {"targets": lengths["targets"]} if kind == "lm" else lengths
    summary = summarize_graph(inference.logits(plain, 1, used))
    shapes = {name: list(variable.shape) for name, variable in summary.variables.items()}
    return _Graph(summary.fingerprint(), shapes)


def _differences(before: Mapping[str, list[int]], now: Mapping[str, list[int]]) -> list[str]:
    return [
        f"{name}: {before.get(name, 'absent')} -> {now.get(name, 'absent')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def _another_model(
    directory: ModelDirectory, changes: Iterable[str], variables: Sequence[str] = ()
) -> UsageError:
    differing = f"Its variables differ: {console.listed(variables, 3)}. " if variables else ""
    return UsageError(
        f"The model is not the one that {directory.path} was trained with. Changed: "
        f"{console.listed(changes, 12) or 'a binding that its config lacks'}. "
        f"{differing}Undo that, or train in a new --model_dir."
    )
