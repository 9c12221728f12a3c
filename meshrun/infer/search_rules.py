"""Which settings for decoding go together, and with which loop."""

from meshrun import console, settings
from meshrun.errors import UsageError
from meshrun.job import InferenceSpec, ModelSpec


def check(spec: InferenceSpec, model: ModelSpec) -> None:
    search = spec.search
    assert search is not None
    if search.top_k < 1 and search.top_k != -1:
        raise UsageError(f"keep_top_k must be -1 or a count, not {search.top_k}.")
    limits = {
        "keep_top_k": (search.top_k, model.output_vocab_size, "the vocabulary's size"),
        "beam_size": (search.beam_size, settings.MOST_BEAMS, "the limit"),
        "max_decode_length": (search.max_length, settings.MOST_TOKENS, "the limit"),
    }
    for name, (value, most, what) in limits.items():
        if value > most:
            raise UsageError(f"--{name} is {value:,}, and {what} is {most:,}. Lower it.")
    filters = {"Top-k": search.top_k > 0, "Top-p": search.top_p < 1}
    if search.beam_size > 1 and (search.temperature or any(filters.values())):
        raise UsageError(
            "Beam search cannot sample. Use a temperature of 0 and no top-k or top-p, or one beam."
        )
    if search.min_length > search.max_length:
        raise UsageError(
            f"min_decode_length is {search.min_length}, above the limit of {search.max_length} "
            "tokens. Lower it, or raise max_decode_length."
        )
    if not spec.own_loop:
        _check_for_mesh_tf(spec, model)
    for name in (name for name, is_set in filters.items() if is_set and not search.temperature):
        console.notice(f"{name} has no effect at temperature 0. To sample, set a temperature.")
    if search.length_penalty is not None and search.beam_size == 1:
        console.notice("length_penalty has no effect on one beam. Set a beam_size.")


def _check_for_mesh_tf(spec: InferenceSpec, model: ModelSpec) -> None:
    search = spec.search
    assert search is not None
    lacking = [*search.controls, *(["length_penalty"] if search.length_penalty is not None else [])]
    if search.beam_size > 1 and not model.has_encoder:
        lacking.append(f"beam search for model_type '{model.model_type}'")
    if lacking:
        raise UsageError(
            f"meshrun's decoding loop does not cover {spec.obstacle}, and Mesh-TF has no "
            f"{lacking[0]}. Decode without it."
        )
