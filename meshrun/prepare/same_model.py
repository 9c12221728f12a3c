"""Checks that a resumed run's config still describes the model that it was trained with."""

import contextlib
import dataclasses
from collections.abc import Mapping

from meshrun import console, saved_config
from meshrun.checkpoints.directory import OPERATIVE_CONFIG, ModelDirectory
from meshrun.config import gin_files, obsolete
from meshrun.config.run_config import RunConfig
from meshrun.errors import UsageError
from meshrun.graph import inference
from meshrun.graph.model import Model
from meshrun.graph.summary import summarize_graph
from meshrun.layout.precision import Precision


def check_same_model(
    directory: ModelDirectory, model: Model, lengths: Mapping[str, int], now: str
) -> None:
    """`now` is the config to be saved."""
    before = directory.config_text()
    if before is None or before == now:
        return
    current = _arithmetic(model, lengths)
    saved = None
    with contextlib.suppress(UsageError):  # Its own layers may be gone.
        statements = gin_files.GinFiles().read(directory.file(OPERATIVE_CONFIG))
        with gin_files.scratch_config(obsolete.translate(statements, ()).statements) as bindings:
            was = dataclasses.replace(model, model_type=RunConfig(bindings).model_type)
            saved = _arithmetic(was, lengths)
    if current and saved and current != saved:
        changes = saved_config.differences(before, now, only_shared=not directory.is_meshruns)
        raise UsageError(
            f"The model is not the one that {directory.path} was trained with. Changed: "
            f"{console.listed(changes.values(), 12) or 'a binding that its config lacks'}. "
            "Undo that, or train in a new --model_dir."
        )


def _arithmetic(model: Model, lengths: Mapping[str, int]) -> str | None:
    """Equal for models that compute the same logits, whatever their dropout or their loss."""
    # Language models of both kinds share their checkpoints by design.
    kind = "lm" if model.is_language_model else model.model_type
    plain = dataclasses.replace(model, model_type=kind, precision=Precision())
    used = {"targets": lengths["targets"]} if kind == "lm" else lengths
    return summarize_graph(inference.logits(plain, 1, used)).fingerprint()
