"""A job runs any model of its shape. This gives it that model's own templates and limits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshrun.data.readers.read_options import SIDES
from meshrun.inference.decoding import search_rules
from meshrun.io import console
from meshrun.job.spec import InferenceSpec, Job, Search
from meshrun.models import generation_config, usage
from meshrun.settings import sections
from meshrun.settings.sections import Settings

Flags = Mapping[str, Any]  # Only those that were given.


def for_model(
    job: Job, pretrained: str | None, model_dir: str | None, flags: Flags
) -> tuple[Job, Search]:
    """Returns the job with the model's settings and the flags over them, and how to decode."""
    assert job.inference is not None and job.inference.search is not None
    if pretrained:
        saved = usage.of_model(pretrained, job.settings.lora_base)
    else:
        saved = usage.in_config(str(model_dir), job.checkpoints.steps)
    own = saved | {name: flags[name] for name in usage.NAMES if name in flags}
    used = _with_column_or_template(dataclasses.replace(job.settings, **own), flags)
    spec, search = _with_cuts(job.inference, used, flags), job.inference.search
    if job.mode != "score" and "choices" not in flags:
        search = _search(search, job.settings, used, flags)
    return dataclasses.replace(job, settings=used, inference=spec), search


def _with_column_or_template(used: Settings, flags: Flags) -> Settings:
    """Of a column and a template, the one that is given now counts."""
    dropped: dict[str, Any] = {}
    for side in SIDES:
        column, template = f"{side}_column", f"{side}_template"
        if flags.get(template) and column not in flags:
            dropped[column] = None
        elif getattr(used, column) and getattr(used, template) and template not in flags:
            console.notice(f"--{column} takes the place of the model's {side} template.")
            dropped[template] = None
    return dataclasses.replace(used, **dropped)


def _with_cuts(spec: InferenceSpec, used: Settings, flags: Flags) -> InferenceSpec:
    lengths, cuts = dict(spec.lengths), []
    for side in SIDES:
        if length := flags.get(f"{side}_sequence_length") or getattr(used, f"cut_{side}s_at"):
            lengths[f"{side}s"] = length
            cuts.append(f"{side}s")
    return dataclasses.replace(spec, lengths=lengths, cuts=tuple(cuts))


def _search(search: Search, prepared: Settings, used: Settings, flags: Flags) -> Search:
    """Returns the model's defaults, under the flags of `prepare`, under those given now."""

    def defaults(of: Settings, limit: int | None) -> Search:
        length = limit or search.max_length
        return generation_config.default_search(of.generation_config, length, bool(limit))

    before = defaults(prepared, prepared.cut_targets_at)
    fields = sections.SEARCH_FIELDS.values()
    chosen = {f: getattr(search, f) for f in fields if getattr(search, f) != getattr(before, f)}
    if search.cuts_at_limit and not before.cuts_at_limit:
        chosen["max_length"] = search.max_length
    now = defaults(used, flags.get("target_sequence_length") or used.cut_targets_at)
    generation_config.announce(used.generation_config)
    taken = (*fields, "early_stopping", "cuts_at_limit")
    search = dataclasses.replace(search, **{field: getattr(now, field) for field in taken})
    with console.muted():  # Preparing has remarked on them.
        search = search_rules.overridden(search, chosen)
    given = {field: flags[name] for name, field in sections.SEARCH_FIELDS.items() if name in flags}
    return search_rules.overridden(search, given)
