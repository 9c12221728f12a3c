"""Which earlier settings give way to later ones that say the same thing another way."""

from collections.abc import Mapping
from typing import Any

from meshrun.io import console
from meshrun.settings.sections import FIELDS, Settings

_ALTERNATIVES = (
    ("input_column", "input_template"),
    ("target_column", "target_template"),
    ("steps", "epochs"),
)
_BELONG_TO = {"target_file": "train_file", "eval_target_file": "eval_file"}


def superseded(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """Returns the names in `earlier` that give way, each with the given name that replaces it."""
    found = {
        old: new for pair in _ALTERNATIVES for old, new in (pair, pair[::-1]) if given.get(new)
    }
    found |= {old: new for old, new in _BELONG_TO.items() if given.get(new)}
    beams = next((name for name in ("beam_size", "n_best") if (given.get(name) or 1) > 1), None)
    if given.get("temperature"):
        found["beam_size"] = "temperature"
    elif beams or given.get("temperature") == 0:
        found |= dict.fromkeys(("temperature", "keep_top_k", "top_p"), beams or "temperature")
    if given.get("n_best", 1) > (earlier.get("beam_size") or 1):
        found["beam_size"] = "n_best"
    return {
        old: new
        for old, new in found.items()
        if old not in given and earlier.get(old) not in (None, "", ())
    }


def overlay(settings: Settings, given: Mapping[str, Any], says_so: bool = False) -> Settings:
    """Returns `settings` with the given ones over them, as if it were a saved config's."""
    gone = superseded({name: settings[name] for name in FIELDS}, given)
    for old in gone if says_so else ():
        announce(old, f"--{gone[old]}")
    return settings.updated(**{old: FIELDS[old].default for old in gone}, **given)


def announce(old: str, origin: object) -> None:
    """Says so if a saved column or template gives way, since that changes what the model reads."""
    if old.endswith(("_column", "_template")):
        console.notice(f"{origin} takes the place of the saved {FIELDS[old].gin_name}.")
