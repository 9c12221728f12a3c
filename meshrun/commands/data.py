"""`meshrun data`. It needs neither TensorFlow nor gin."""

import json
from typing import TYPE_CHECKING, Any

from meshrun.checkpoints import saved_values
from meshrun.commands import requests
from meshrun.data.inspection import Inspection
from meshrun.data.objectives import objectives
from meshrun.data.readers import SAVED_WITH_MODEL, ReadOptions, first_look
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.settings import Settings, precedence

if TYPE_CHECKING:
    from meshrun.data.tokenizers.vocabulary import Vocabularies

_LENGTHS = "run.sequence_length"


def run(flags: requests.Flags) -> None:
    with console.stdout_reserved(bool(flags.json)):
        folder, vocabularies = _model(flags)
        saved = saved_values.read(folder) if folder else {}
        inherited = Settings.of(**{name: saved.get(name) for name in SAVED_WITH_MODEL})
        given = precedence.overlay(inherited, requests.given_settings(flags))
        given = given.updated(train_file=tuple(flags.files))
        trained = (
            saved_values.bindings(folder).get(_LENGTHS) if folder and flags.model_dir else None
        )
        lengths = _by_feature(trained) | given.run.given_lengths
        is_text = objectives.chosen(given).reads_text
        if not (is_text or flags.inputs_only):
            given = first_look.with_known_templates(flags.files, given)
        options = ReadOptions.of(given)
        kind = "text" if is_text else "inputs" if flags.inputs_only else "pairs"
        inspection = Inspection(options, kind, flags.examples, vocabularies, lengths)
        reports = inspection.report(flags.files, flags.eval_file or ())
        if not vocabularies and (lengths or flags.eval_file):
            console.notice("Lengths and overlap need a model. Give --pretrained or --model_dir.")
    if flags.json:
        print(json.dumps(reports, indent=2))


def _model(flags: requests.Flags) -> "tuple[str | None, Vocabularies | None]":
    """Returns the folder and the vocabulary of the model that the flags name."""
    name = flags.model_dir or flags.pretrained
    if not (name or flags.vocabulary):
        return None, None
    from meshrun.models import locate, vocabulary_files

    weights = locate.open_weights(name, with_weights=False) if name else None
    owner = locate.owner_of_config(weights)
    if flags.vocabulary:
        folder = weights.folder if weights else None
        return folder, vocabulary_files.named(flags.vocabulary, None, owner)
    assert weights is not None
    if found := vocabulary_files.of_weights(weights):
        return weights.folder, found
    raise UsageError(f"No vocabulary was found with {name}. Give --vocabulary.")


def _by_feature(lengths: Any) -> dict[str, int]:
    if isinstance(lengths, int):
        return {"inputs": lengths, "targets": lengths}
    return dict(lengths or {})
