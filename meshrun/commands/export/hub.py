"""Writes the formats of the Hugging Face hub. Neither needs TensorFlow."""

from typing import Any

from meshrun.checkpoints import Adapted
from meshrun.commands.export.command import Export
from meshrun.data.tokenizers import Vocabulary, added_tokens, from_spec
from meshrun.errors import UsageError
from meshrun.job import Job
from meshrun.models import (
    generation_config,
    huggingface_export,
    huggingface_tokenizer,
    model_card,
    peft,
)


def whole_model(export: Export) -> None:
    config, words = _as_transformers_has_it(export.job)
    assert export.job.export is not None
    huggingface_export.write(
        export.folder, config, export.values(export.job.export.variables), words
    )
    _write_usage(export)


def adapters(export: Export) -> None:
    weights = export.checkpoint.weights
    if not isinstance(weights, Adapted):
        raise UsageError(
            f"{weights.name} is a whole model, with no LoRA adapters. "
            "Export it with --format=huggingface."
        )
    config, words = _as_transformers_has_it(export.job)
    peft.write(export.folder, weights)
    if words.spec and added_tokens.has_added_tokens(words):
        huggingface_tokenizer.write(export.folder, words.spec, config["vocab_size"])
    _write_usage(export)


def _as_transformers_has_it(job: Job) -> tuple[dict[str, Any], Vocabulary]:
    """Returns the model's config and vocabulary, or raises if Transformers cannot run it."""
    assert job.inference and job.inference.search
    generation_config.check_expressible(job.inference.search)
    if not (job.export and job.export.huggingface_config and job.vocabularies):
        raise UsageError(huggingface_export.NOT_A_T5)
    return job.export.huggingface_config, from_spec(job.vocabularies[1])


def _write_usage(export: Export) -> None:
    """Saves how the model is used, with the lengths that its texts are cut to now."""
    spec = export.job.inference
    assert spec and spec.search
    cuts = {
        f"cut_{n}_at": spec.lengths[n] if n in spec.cuts else None for n in ("inputs", "targets")
    }
    used = export.job.settings.updated(**cuts)
    model_card.write_with_usage(export.folder, export.checkpoint.weights, used, spec.search)
