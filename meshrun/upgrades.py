"""Brings what earlier releases stored up to date, as it is opened.

It works on plain JSON and arrays, and nothing is rewritten on disk. No other module knows of
earlier releases.
"""

import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from meshrun.settings import FIELDS, PREFIX, Settings, saved_config

OLDEST_JOB_FORMAT = 3
STRICTLY_READ = "strictly_read"  # Marks a position in files that were read without guessing.
_BUILT_INTO_FORMAT_3 = (
    *("learning_rate", "schedule", "warmup_steps", "weight_decay", "steps", "epochs", "seed"),
)
# Format 3 had these values for "not chosen".
_UNCHOSEN = {"top_p": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_decode_length": 0}


def job(body: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the content of a job.json in today's format."""
    if version > 3:
        return body
    training = body["training"]
    values = {n: v for n, v in body["settings"].items() if n in FIELDS and v != _UNCHOSEN.get(n)}
    values = saved_config.settings_in(body["config_text"]) | values
    values["epochs"] = training["files"] and training["files"]["epochs"]
    body["settings"] = msgspec.to_builtins(Settings.of(**values))
    training.setdefault("row_use", None)
    training |= {"built_in": _BUILT_INTO_FORMAT_3, "needs_full_vocabulary": False}
    specs = [spec for spec in (body["inference"], training["validation"]) if spec]
    for spec in specs:
        spec["decode_length"] = spec["search"]["max_length"]
        spec["unsupported_reason"] = spec.pop("obstacle")
        spec["search"]["cuts_at_limit"] = bool(values.get("max_decode_length"))
        # Mesh-TF's loop has this rule built in.
        spec["search"]["ends_at_expected_length"] = bool(spec["unsupported_reason"])
    body["programs"] = [one for old in body["programs"] for one in _with_searches(old, specs)]
    return body


def _with_searches(program: dict[str, Any], specs: list[Any]) -> list[dict[str, Any]]:
    """Gives a program of Mesh-TF's loop the job's search, which format 3 left unnamed."""
    request = program["request"]
    if request["kind"]["name"] != "decode":
        return [program]
    kinds = (request["kind"] | {"search": spec["search"]} for spec in specs)
    return [program | {"request": request | {"kind": kind}} for kind in kinds]


def entry_count(step_inputs: Mapping[str, Any]) -> int:
    """Returns the entries of a decoding step's caches, which format 3 had by beam and position."""
    if "origins" in step_inputs:
        return math.prod(step_inputs["origins"].shape[1:])
    return int(step_inputs["seen"].shape[-1])


def step_inputs(features: dict[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """Returns a decoding step's inputs. Format 3's takes the beam that wrote each position."""
    if "origins" not in taken:
        return features
    slots, beams, _ = features["seen"].shape
    origins = features["seen"].reshape(slots, beams, -1, beams).argmax(-1)
    return {name: value for name, value in features.items() if name in taken} | {"origins": origins}


def resumes_from_own_config(run_record: Mapping[str, Any]) -> bool:
    """Whether version 0.1.0 began the run, whose saved config then holds all that it needs.

    That version let --pretrained pass on more, and did not fit targets to span corruption.
    """
    return not run_record.get("begun_by")


def reading_settings(record: Mapping[str, Any], content_id: Callable[[], str]) -> dict[str, Any]:
    """Returns what lets a run that read its files leniently go on reading them as it did.

    `content_id` gives the digest of the files that it is to read now, or "" for the same ones.
    """
    position = (record.get("data") or [{}])[0]
    if "epoch" not in position or STRICTLY_READ in position:
        return {}
    content, *_, epoch_id, _hosts = position["order"].removesuffix(" tight").split(" ")
    is_same = (content_id() or content).startswith(content)
    return {"lenient_reading": True, "recorded_epoch": epoch_id} if is_same else {}


def task_position(position: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a saved position in a task. One that has no settings is taken to have these."""
    return {"last_row": None, **position, "settings": {**settings, **position.get("settings", {})}}


def file_digests(
    record: Mapping[str, Any], now: Mapping[str, str], configs: tuple[str | None, str]
) -> dict[str, str]:
    """Returns the digests of a run's files by their flags, for a record that has none.

    The saved position starts with the training files' digest. Validation files are compared by
    their names, in the saved config and the present one.
    """
    order = str((record.get("data") or [{}])[0].get("order", ""))
    digests = {**now, **({"train_file": order.partition(" ")[0]} if "train_file" in now else {})}
    if configs[0] and _eval_names(configs[0]) != _eval_names(configs[1]):
        digests["eval_file"] = "other files"
    return digests


def _eval_names(config: str) -> list[str]:
    value = saved_config.values_in(config).get(f"{PREFIX}eval_file", "")
    return [os.path.basename(path) for path in saved_config.texts_in(value)]
