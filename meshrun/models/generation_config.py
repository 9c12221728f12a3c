"""Transformers' settings for `generate()`, as a model's defaults for decoding.

A model's settings travel as JSON text in `generation_config`, with only the keys that can
change a result. They are checked when something is decoded, since scoring needs none of them.
"""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.job import Search
from meshrun.layout.batching import DEFAULT_OUTPUT_LIMIT
from meshrun.models import huggingface
from meshrun.models.token_config import TokenIds
from meshrun.settings import sections

FILE = "generation_config.json"
_Count = Annotated[int, msgspec.Meta(ge=0, le=sections.MOST_TOKENS)]
_Length = Annotated[int, msgspec.Meta(ge=1, le=sections.MOST_TOKENS)]
_FIX = "To decode without the model's settings, give --generation_config='{}'."


class _Supported(msgspec.Struct):
    """The keys that meshrun follows, with Transformers' defaults."""

    num_beams: _Length = 1
    length_penalty: Annotated[float, msgspec.Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_k: _Count = 50
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    no_repeat_ngram_size: _Count = 0
    max_length: Annotated[int, msgspec.Meta(ge=2)] = 20  # Both count the start token.
    min_length: _Count = 0
    max_new_tokens: _Length | None = None
    min_new_tokens: _Count | None = None


_LENGTHS = ("max_length", "min_length", "max_new_tokens", "min_new_tokens")
_IDS = ("eos_token_id", "decoder_start_token_id")
# The keys that meshrun cannot follow, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "stop_strings", "max_time")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("renormalize_logits", "token_healing"), False),
    **{key: TokenIds().as_config[key] for key in _IDS},
}
_UNSUPPORTED_IN_SAMPLING = {
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    "typical_p": 1,
    "top_h": None,
}
_DEFAULTS = msgspec.structs.asdict(_Supported()) | _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING


def read(folder: str, ids: TokenIds, for_training: bool) -> str | None:
    """Returns a folder's settings as text. Like Transformers, it falls back on config.json.

    A model that is trained further will write other texts, so it takes no limits on their length.
    """
    paths = (os.path.join(folder, name) for name in (FILE, huggingface.CONFIG))
    stored, own = storage.read_json(next(filter(storage.is_file, paths))), ids.as_config
    stored = {k: v for k, v in stored.items() if k not in _IDS or v not in (None, own[k], [own[k]])}
    keys = _without_defaults(stored)
    for key in stored.keys() & _IDS - keys.keys():  # T5's id, which the model does not have.
        raise UsageError(
            f"{folder} has {key} {stored[key]} in {FILE}, and {own[key]} in its model's config. "
            "Correct the wrong one."
        )
    kept = {key: value for key, value in keys.items() if not (for_training and key in _LENGTHS)}
    return json.dumps(kept, separators=(",", ":"), sort_keys=True) if kept else None


def _without_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that change a result. Old configs list every default, even max_length."""
    return {
        key: value
        for key, value in keys.items()
        if key in _DEFAULTS and value not in (None, [], _DEFAULTS[key], [_DEFAULTS[key]])
    }


def default_search(text: str | None, max_length: int, cuts_at_limit: bool) -> Search:
    """Returns the search that the settings describe. `max_length` applies if they set none."""
    keys = _parse(text)
    try:
        given = msgspec.convert(keys, _Supported, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"The model's {FILE} has a bad value ({error}). {_FIX}") from error
    _refuse_unsupported(keys, given)
    stated = given.max_new_tokens or (given.max_length - 1 if "max_length" in keys else None)
    if stated:  # An export also writes meshrun's default limit, which the user did not choose.
        max_length, cuts_at_limit = stated, stated != DEFAULT_OUTPUT_LIMIT
    fewest = given.min_length - 1 if given.min_new_tokens is None else given.min_new_tokens
    ranks_beams = keys.keys() & {"num_beams", "length_penalty", "early_stopping"}
    return Search(
        beam_size=given.num_beams,
        temperature=given.temperature if given.do_sample else 0.0,
        top_k=given.top_k if given.do_sample and given.top_k else -1,
        max_length=max_length,
        top_p=max(given.top_p, 1e-6) if given.do_sample else 1.0,
        repetition_penalty=given.repetition_penalty,
        no_repeat_ngram_size=given.no_repeat_ngram_size,
        min_length=min(max(0, fewest), max_length),
        length_penalty=given.length_penalty if ranks_beams else None,
        early_stopping=given.early_stopping,
        cuts_at_limit=cuts_at_limit,
    )


def announce(text: str | None) -> None:
    """Tells the user which defaults for decoding come from the model."""
    keys = _parse(text)
    if keys.get("max_length") == DEFAULT_OUTPUT_LIMIT + 1:
        del keys["max_length"]
    if keys:
        listed = ", ".join(f"{key} {json.dumps(value)}" for key, value in keys.items())
        console.notice(f"The model's {FILE} gives the defaults for decoding: {listed}.")


def _parse(text: str | None) -> dict[str, Any]:
    try:
        return _without_defaults(msgspec.json.decode(text or "{}", type=dict))
    except msgspec.MsgspecError as error:
        raise UsageError(
            "--generation_config must be a JSON object, such as '{\"num_beams\": 4}', "
            f"not {console.quoted(str(text))}."
        ) from error


def _refuse_unsupported(keys: Mapping[str, Any], given: _Supported) -> None:
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if given.do_sample else {})
    names = [key for key in keys if key in unsupported]
    if given.do_sample and given.num_beams > 1:
        names.append("do_sample with num_beams")
    if names:
        raise UsageError(
            f"The model's {FILE} sets {console.listed(names)}, which meshrun cannot follow. {_FIX}"
        )


def check_expressible(search: Search) -> None:
    """Checks that Transformers can decode as `search` does."""
    if search.beam_size > 1 and search.length_penalty is None:
        raise UsageError(
            "Transformers does not have the original's beam search. Add --length_penalty=1 for "
            "its own, or --beam_size=1."
        )
    if search.forced_prefix or search.banned_words:
        flag = "forced_prefix" if search.forced_prefix else "banned_words"
        raise UsageError(f"An export cannot hold --{flag}. Leave it out.")


def write(folder: str, search: Search, ids: TokenIds) -> None:
    """Writes the file from which Transformers decodes as `search` does."""
    keys: dict[str, Any] = {
        "num_beams": search.beam_size,
        "repetition_penalty": search.repetition_penalty,
        "no_repeat_ngram_size": search.no_repeat_ngram_size,
        "min_new_tokens": search.min_length or None,
    }
    if search.beam_size > 1:
        keys |= {"length_penalty": search.length_penalty, "early_stopping": search.early_stopping}
    if search.temperature:
        keys |= {"do_sample": True, "temperature": search.temperature, "top_p": search.top_p}
        keys["top_k"] = max(0, search.top_k)
    # A max_length of 20 would be taken for Transformers' default.
    limit = {"max_length": search.max_length + 1}
    limit = _without_defaults(limit) or {"max_new_tokens": search.max_length}
    storage.write_json(os.path.join(folder, FILE), ids.as_config | _without_defaults(keys) | limit)
