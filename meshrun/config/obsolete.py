"""Translates the names that old operative configs use and t5 0.9.4 no longer has."""

import dataclasses
from collections.abc import Sequence

from meshrun.io import console
from meshrun.settings import Assignment, Import, Reference, Statements

_GONE_MODULES = {"t5.data.sentencepiece_vocabulary"}
_GONE_CONFIGURABLES = {
    "configurable_vocabulary",
    "get_sentencepiece_model_path",
    "maybe_print_dataset",
    "num_parallel_calls",
    "SentencePieceVocabulary",
    "train_model",
    "Vocabulary",
}
_RENAMED = {
    "SentencePieceVocabulary.sentencepiece_model_file": "meshrun/vocabulary",
    "SentencePieceVocabulary.extra_ids": "meshrun/extra_ids",
    "Vocabulary.extra_ids": "meshrun/extra_ids",
    "get_sentencepiece_model_path.mixture_or_task_name": "get_vocabulary.mixture_or_task_name",
}


def translate(statements: Sequence[Assignment | Import], also_gone: Sequence[str]) -> Statements:
    """Returns the statements in today's names, and says which were changed or dropped."""
    gone = _GONE_CONFIGURABLES | {_last(name) for name in also_gone}
    kept: Statements = []
    translated, dropped = [], []
    for statement in statements:
        if isinstance(statement, Import):
            if statement.module not in _GONE_MODULES:
                kept.append(statement)
            continue
        name = f"{_last(statement.configurable)}.{statement.parameter}"
        value = statement.value
        refers_to_gone = isinstance(value, Reference) and _last(value.name) in gone
        if refers_to_gone and name == "run.vocabulary":
            statement = dataclasses.replace(statement, value=None)
            translated.append(f"run.vocabulary = @{_last(value.name)}() to the run's own")
        elif name.startswith("MtfModel.") and statement.origin.is_users:
            statement = dataclasses.replace(statement, name=f"run.{statement.parameter}")
            translated.append(f"{name} to {statement.name}")
        elif name in _RENAMED and not refers_to_gone:
            statement = dataclasses.replace(statement, name=_RENAMED[name])
            translated.append(f"{name} to {statement.name}")
        elif refers_to_gone or _last(statement.configurable) in gone:
            dropped.append(name if statement.configurable else statement.name)
            continue
        kept.append(statement)
    if translated:
        console.detail(
            f"Translated obsolete names: {console.listed(dict.fromkeys(translated), 8)}."
        )
    if dropped:
        console.notice(f"Dropped obsolete names: {console.listed(dict.fromkeys(dropped), 8)}.")
    return kept


def _last(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[2]
