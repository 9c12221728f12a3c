"""Which settings for decoding go together, and with which loop."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.data.tokenizers.token_ids import EOS
from meshrun.errors import UsageError
from meshrun.inference.results import Wanted
from meshrun.io import console
from meshrun.job.spec import InferenceSpec, ModelSpec, Search
from meshrun.models import generation_config
from meshrun.settings import Settings, precedence, sections

# The settings of the decoding section that `Search` has other names for.
_RENAMED = {
    "keep_top_k": "top_k",
    "max_decode_length": "max_length",
    "min_decode_length": "min_length",
}


def resolve(spec: InferenceSpec, settings: Settings, as_original: bool) -> InferenceSpec:
    """Returns `spec` with its search: the model's own defaults, under the decoding settings."""
    if spec.search is None:
        return spec
    own = None if as_original else settings.model.generation_config
    defaults = generation_config.default_search(own, spec.decode_length, "outputs" in spec.cuts)
    generation_config.announce(own)
    given = {name: value for name, value in vars(settings.decoding).items() if value is not None}
    from_gin = ("alpha", "length_multiplier", "length_constant", "ends_at_expected_length")
    defaults = dataclasses.replace(defaults, **{n: getattr(spec.search, n) for n in from_gin})
    return dataclasses.replace(spec, search=overridden(defaults, given, settings.launch.n_best))


def overridden(defaults: Search, given: Mapping[str, Any], n_best: int = 1) -> Search:
    """Returns `defaults` under these decoding settings. Defaults that conflict give way."""
    if n_best > 1:
        given = {"beam_size": max(n_best, defaults.beam_size), **given}
    neutral: dict[str, Any] = {"beam_size": 1, "temperature": 0.0, "keep_top_k": -1, "top_p": 1.0}
    earlier = neutral | {"beam_size": defaults.beam_size}
    changes = {name: neutral[name] for name in precedence.superseded(earlier, given)}
    if "max_decode_length" in given:
        changes["cuts_at_limit"] = True
        changes["min_length"] = min(defaults.min_length, given["max_decode_length"])
    changes = {_RENAMED.get(name, name): value for name, value in {**changes, **given}.items()}
    search = dataclasses.replace(defaults, **changes)
    filters = {"Top-k": given.get("keep_top_k", -1) > 0, "Top-p": given.get("top_p", 1) < 1}
    for name in (name for name, is_set in filters.items() if is_set and search.is_greedy):
        console.notice(f"{name} has no effect at temperature 0. To sample, set a temperature.")
    if "length_penalty" in given and search.beam_size == 1:
        console.notice("length_penalty has no effect on one beam. Set a beam_size.")
    return search


def wanted_by(settings: Settings) -> Wanted:
    launch = settings.launch
    has_candidates = launch.n_best * launch.num_samples > 1 and not launch.mbr
    return Wanted(launch.n_best, launch.num_samples, launch.mbr, launch.log_probs or has_candidates)


def check_wanted(wanted: Wanted, search: Search) -> None:
    if wanted.n_best > search.beam_size:
        raise UsageError(f"--n_best={wanted.n_best} needs as many beams. Raise --beam_size.")
    _check_candidates(wanted, search.temperature)


def check_wanted_early(settings: Settings) -> None:
    """Makes those checks that the settings alone allow, before a job is prepared."""
    wanted, temperature = wanted_by(settings), settings.decoding.temperature
    if wanted.num_samples > 1 and temperature is None:
        own = settings.model.generation_config
        temperature = generation_config.default_search(own, 1, False).temperature
    _check_candidates(wanted, temperature)


def _check_candidates(wanted: Wanted, temperature: float | None) -> None:
    if wanted.num_samples > 1 and not temperature:
        raise UsageError("--num_samples would repeat one prediction. Set --temperature above 0.")
    if wanted.mbr and wanted.count < 2:
        raise UsageError(
            "--mbr chooses among candidates, and there is one. Give --num_samples with a "
            "--temperature, or --n_best."
        )


def check_prefix(text: str, ids: Sequence[int], unknown: int, spec: InferenceSpec) -> None:
    """Checks that a prediction can start with this text, which has these ids."""
    assert spec.search is not None
    prefix = f"The forced prefix {console.quoted(text, 40)}"
    if not spec.own_loop:
        raise UsageError(
            f"{prefix} needs meshrun's decoding loop, which does not cover "
            f"{spec.unsupported_reason}. Decode without it."
        )
    if unknown in ids:
        raise UsageError(f"{prefix} has a character that the vocabulary lacks. Leave that out.")
    if EOS in ids:
        raise UsageError(f"{prefix} has an EOS, after which nothing can follow. Leave that out.")
    if len(ids) >= spec.search.max_length:
        raise UsageError(
            f"{prefix} has {len(ids):,} tokens, and a prediction has at most "
            f"{spec.search.max_length:,}. Shorten it, or raise --max_decode_length."
        )


def check(spec: InferenceSpec, model: ModelSpec) -> None:
    search = spec.search
    assert search is not None
    limits = {
        "keep_top_k": (search.top_k, model.output_vocab_size, "the vocabulary's size"),
        "beam_size": (search.beam_size, sections.MOST_BEAMS, "the limit"),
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
    lacking = [*search.controls, *(["forced_prefix"] if search.forced_prefix else [])]
    if search.beam_size > 1 and search.length_penalty is not None:
        lacking.append("length_penalty")
    if search.beam_size > 1 and not model.has_encoder:
        lacking.append(f"beam search for model_type '{model.model_type}'")
    if lacking:
        raise UsageError(
            f"meshrun's decoding loop does not cover {spec.unsupported_reason}, and Mesh-TF has no "
            f"{lacking[0]}. Decode without it. If it is the model's own default, give "
            "--generation_config='{}'."
        )
