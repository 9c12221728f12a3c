"""Which program serves each use of a trained model."""

import dataclasses
from collections.abc import Iterable

from meshrun.errors import UsageError
from meshrun.job.spec import PACKED_INPUTS, InferenceSpec, ModelSpec, ProgramKind, Search

# Each decoded token costs in proportion to the limit, and most outputs are short.
_FIRST_TRY_TOKENS = 64
CHOICES = ProgramKind(
    "choices", ("inputs", "targets", "targets_position", "targets_subsegmentation"), True
)


def decoding(model: ModelSpec, spec: InferenceSpec, all_beams: bool = False) -> ProgramKind:
    """Returns the kind that decodes with Mesh-TF's own loop."""
    assert spec.search is not None
    # Mesh-TF ends a beam search by the longest input of the batch.
    is_plain = model.has_encoder and spec.search.beam_size == 1 and not spec.has_predict_fn
    length, search = spec.search.max_length, spec.search
    return ProgramKind(
        "decode", ("inputs",), is_plain, spec.has_predict_fn, length, all_beams, search=search
    )


def first_try(kind: ProgramKind, search: Search) -> ProgramKind | None:
    """Returns a shorter decode, if rows that outlast it can be retried with the same result."""
    can_retry = kind.rows_are_independent and search.is_greedy
    if can_retry and kind.decode_length > 2 * _FIRST_TRY_TOKENS:
        return dataclasses.replace(kind, decode_length=_FIRST_TRY_TOKENS)
    return None


def scoring(model: ModelSpec, uses_predict_fn: bool = False) -> ProgramKind:
    features = ("targets",) if model.model_type == "lm" else ("inputs", "targets")
    is_plain = model.model_type != "aligned" and not uses_predict_fn
    return ProgramKind("score", features, is_plain, uses_predict_fn)


def states(takes_packed_rows: bool) -> ProgramKind:
    return ProgramKind("states", PACKED_INPUTS, takes_packed_rows)


def check_states(model: ModelSpec) -> None:
    if not model.has_encoder:
        raise UsageError(f"A model of type '{model.model_type}' has no encoder to embed with.")
    if model.precision.is_int8:
        raise UsageError("Embeddings are not computed in int8. Leave that precision out.")


def perplexity(features: Iterable[str]) -> ProgramKind:
    return ProgramKind("perplexity", tuple(sorted(features)))
