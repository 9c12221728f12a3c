"""Writes and runs the formats for Transformers, PEFT and CTranslate2. None needs TensorFlow."""

import math
from typing import Any

from meshrun.checkpoints import Adapted
from meshrun.checkpoints.weights import is_slot
from meshrun.commands.export.command import Export
from meshrun.commands.export.comparison import NotComparedError, Source, in_new_process
from meshrun.data.tokenizers import added_tokens, from_spec
from meshrun.errors import UsageError
from meshrun.io import storage
from meshrun.job import Job
from meshrun.job.spec import VocabularySpec
from meshrun.job.special_ids import PAD
from meshrun.models import (
    ctranslate2_export,
    generation_config,
    huggingface_export,
    huggingface_tokenizer,
    model_card,
    peft,
    token_config,
    usage,
)
from meshrun.models.huggingface import HuggingFaceModel


def whole_model(export: Export) -> None:
    config, words = _as_transformers_has_it(export.job)
    assert export.job.export is not None
    huggingface_export.write(
        export.folder, config, export.values(export.job.export.variables), words
    )
    _write_usage(export, config)


def adapters(export: Export) -> None:
    weights = export.checkpoint.weights
    if not isinstance(weights, Adapted):
        raise UsageError(
            f"{weights.name} is a whole model, with no LoRA adapters. "
            "Export it with --format=huggingface."
        )
    config, words = _as_transformers_has_it(export.job)
    peft.write(export.folder, weights, words.special_ids)
    if added_tokens.has_added_tokens(from_spec(words)):
        huggingface_tokenizer.write(export.folder, words, config["vocab_size"])
    _write_usage(export, config)


def for_ctranslate2(export: Export) -> None:
    job, quantization = export.job, export.site.request.quantization
    config, words = _as_transformers_has_it(job)
    assert job.export and job.inference and job.inference.search
    tensors = huggingface_export.as_tensors(export.values(job.export.variables), words.special_ids)
    tokens = huggingface_tokenizer.token_names(words, config["vocab_size"])
    (unknown,) = words.special_ids.to_own([max(PAD, from_spec(words).unk_id)])
    with storage.staged_folder(export.folder) as local:
        ctranslate2_export.write(local, config, tensors, tokens, tokens[unknown], quantization)
    huggingface_tokenizer.write(export.folder, words, config["vocab_size"])
    ctranslate2_export.write_card(export.folder, job.settings, job.inference.search, quantization)


def compare_whole_model(export: Export, source: Source) -> str:
    ids = in_new_process(
        "Transformers", folder=export.folder, texts=source.texts, limit=source.limit
    )
    return source.against_greedy("Transformers", ids)


def compare_adapters(export: Export, source: Source) -> str:
    weights = export.checkpoint.weights
    if not (isinstance(weights, Adapted) and isinstance(weights.base, HuggingFaceModel)):
        raise NotComparedError("its base is not in Hugging Face's format")
    request = {"texts": source.texts, "limit": source.limit, "base": weights.base.folder}
    return source.against_greedy("PEFT", in_new_process("PEFT", folder=export.folder, **request))


def compare_ctranslate2(export: Export, source: Source) -> str:
    config, words = _as_transformers_has_it(export.job)
    inputs = list(map(words.special_ids.to_own, source.model.encode("inputs", source.texts)))
    tokens = huggingface_tokenizer.token_names(words, config["vocab_size"])
    request = {"folder": export.folder, "inputs": inputs, "limit": source.limit, "tokens": tokens}
    return source.against_greedy("CTranslate2", in_new_process("CTranslate2", **request))


def _as_transformers_has_it(job: Job) -> tuple[dict[str, Any], VocabularySpec]:
    """Returns the model's config and vocabulary, or raises if Transformers cannot run it."""
    assert job.inference and job.inference.search
    generation_config.check_expressible(job.inference.search)
    if not (job.export and job.export.huggingface_config and job.vocabularies):
        raise UsageError(huggingface_export.NOT_A_T5)
    return job.export.huggingface_config, job.vocabularies[1]


def _write_usage(export: Export, config: dict[str, Any]) -> None:
    """Saves how the model is used, with the lengths that its texts are cut to now."""
    spec = export.job.inference
    assert spec and spec.search
    cuts = {
        f"cut_{n}_at": spec.lengths[n] if n in spec.cuts else None for n in ("inputs", "targets")
    }
    used = export.job.settings.updated(**cuts)
    usage.write(export.folder, used, spec.search, token_config.read(config, export.folder))
    shapes = export.weights.shapes.items()
    size = sum(math.prod(shape) for name, shape in shapes if shape and not is_slot(name))
    model_card.write(export.folder, export.checkpoint.weights, size, used, spec.search)
