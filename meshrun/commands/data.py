"""The flags of `meshrun data`, as an inspection. Nothing here needs TensorFlow or gin."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from meshrun.checkpoints import saved_values
from meshrun.cli.flags import settings_of
from meshrun.data.inspection import Inspection
from meshrun.data.readers import first_look
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import sections

if TYPE_CHECKING:
    from meshrun.data.tokenizers.vocabulary import Vocabularies

_LENGTHS = "run.sequence_length"


def show(flags: argparse.Namespace) -> None:
    given = settings_of(flags)
    with console.stdout_reserved(bool(flags.json)):
        folder, vocabularies = _model(flags)
        saved = saved_values.read(folder, [_LENGTHS, *saved_values.OF_READING]) if folder else {}
        inherited = {name.removeprefix(sections.PREFIX): saved[name] for name in saved}
        lengths = _by_feature(inherited.pop(_LENGTHS, None) if flags.model_dir else None)
        inherited.pop(_LENGTHS, None)
        for side in SIDES:
            if getattr(given, f"{side}_column"):
                inherited.pop(f"{side}_template", None)
            if length := getattr(flags, f"{side}_sequence_length"):
                lengths[f"{side}s"] = length
        unset = {name: value for name, value in inherited.items() if getattr(given, name) is None}
        given = dataclasses.replace(given, **unset)
        if not (given.asks_for_plain_text or flags.inputs_only):
            given = first_look.with_known_templates(flags.files, given)
        options = ReadOptions.of(given)
        kind = "text" if given.asks_for_plain_text else "inputs" if flags.inputs_only else "pairs"
        inspection = Inspection(options, kind, flags.examples, vocabularies, lengths)
        reports = inspection.report(flags.files, flags.eval_file or ())
        if not vocabularies and (lengths or flags.eval_file):
            console.notice("Lengths and overlap need a model. Give --pretrained or --model_dir.")
    if flags.json:
        print(json.dumps(reports, indent=2))


def _model(flags: argparse.Namespace) -> "tuple[str | None, Vocabularies | None]":
    """Its folder, and its vocabulary."""
    name = flags.model_dir or flags.pretrained
    if not (name or flags.vocabulary):
        return None, None
    from meshrun.models import locate, vocabulary_files

    weights = locate.open_weights(name, with_weights=False) if name else None
    owner = locate.owner_of_config(weights)
    if flags.vocabulary:
        folder = weights.folder if weights else None
        return folder, vocabulary_files.named(flags.vocabulary, None, owner)
    assert weights is not None and owner is not None
    if found := vocabulary_files.in_folder(owner.folder, None, owner):
        return weights.folder, found
    raise UsageError(f"No vocabulary was found with {name}. Give --vocabulary.")


def _by_feature(lengths: Any) -> dict[str, int]:
    if isinstance(lengths, int):
        return {"inputs": lengths, "targets": lengths}
    return dict(lengths or {})
