"""Which settings for decoding go together, and with which loop."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job.spec import InferenceSpec, ModelSpec, Search
from meshrun.models import generation_config
from meshrun.settings import sections


def overridden(defaults: Search, changes: Mapping[str, Any]) -> Search:
    """Returns `defaults` with these fields changed. Defaults that conflict with them give way."""
    implied: dict[str, Any] = {}
    if changes.get("temperature"):
        implied["beam_size"] = 1
    elif "temperature" in changes or changes.get("beam_size", 1) > 1:
        implied |= {"temperature": 0.0, "top_k": -1, "top_p": 1.0}
    if "max_length" in changes:
        implied["cuts_at_limit"] = True
        implied["min_length"] = min(defaults.min_length, changes["max_length"])
    search = dataclasses.replace(defaults, **implied | dict(changes))
    filters = {"Top-k": changes.get("top_k", -1) > 0, "Top-p": changes.get("top_p", 1) < 1}
    for name in (name for name, is_set in filters.items() if is_set and search.is_greedy):
        console.notice(f"{name} has no effect at temperature 0. To sample, set a temperature.")
    if "length_penalty" in changes and search.beam_size == 1:
        console.notice("length_penalty has no effect on one beam. Set a beam_size.")
    return search


def check_samples(count: int, temperature: Any) -> None:
    if count > 1 and not temperature:
        raise UsageError("--num_samples would repeat one prediction. Set --temperature above 0.")


def check_samples_early(asked: sections.Settings, temperatures: Iterable[Any]) -> None:
    """The same check from the config's text, whose `temperatures` are None where unbound."""
    bound = [temperature for temperature in temperatures if temperature is not None]
    if asked.num_samples > 1:
        defaults = generation_config.default_search(asked.generation_config, 1, False)
        check_samples(asked.num_samples, any(bound) if bound else defaults.temperature)


def check(spec: InferenceSpec, model: ModelSpec) -> None:
    search = spec.search
    assert search is not None
    if search.top_k < 1 and search.top_k != -1:
        raise UsageError(f"keep_top_k must be -1 or a count, not {search.top_k}.")
    limits = {
        "keep_top_k": (search.top_k, model.output_vocab_size, "the vocabulary's size"),
        "beam_size": (search.beam_size, sections.MOST_BEAMS, "the limit"),
        "max_decode_length": (search.max_length, sections.MOST_TOKENS, "the limit"),
    }
    for name, (value, most, what) in limits.items():
        if value > most:
            raise UsageError(f"--{name} is {value:,}, and {what} is {most:,}. Lower it.")
    if search.beam_size > 1 and (search.temperature or search.top_k > 0 or search.top_p < 1):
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


def _check_for_mesh_tf(spec: InferenceSpec, model: ModelSpec) -> None:
    search = spec.search
    assert search is not None
    lacking = list(search.controls)
    if search.beam_size > 1 and search.length_penalty is not None:
        lacking.append("length_penalty")
    if search.beam_size > 1 and not model.has_encoder:
        lacking.append(f"beam search for model_type '{model.model_type}'")
    if lacking:
        raise UsageError(
            f"meshrun's decoding loop does not cover {spec.obstacle}, and Mesh-TF has no "
            f"{lacking[0]}. Decode without it. If it is the model's own default, give "
            "--generation_config='{}'."
        )
