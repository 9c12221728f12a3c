"""Words for class numbers: from --labels, and from the features that `datasets` records."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.data.readers.columns.columns import BadRowError, Field
from meshrun.io import console

# By a field's names from its column inwards, without the numbers of list items.
ClassNames = Mapping[tuple[str, ...], Sequence[str]]
_UNLABELLED = "-1"


def in_features(feature: Any, path: tuple[str, ...] = ()) -> ClassNames:
    """Returns the class names in the JSON of a data set's features, or of the one at `path`."""
    if isinstance(feature, list):  # `datasets` used to write a list of one feature.
        parts = [in_features(item, path) for item in feature]
    elif not isinstance(feature, dict):
        return {}
    elif feature.get("_type") == "ClassLabel":
        names = feature.get("names")
        return {path: list(map(str, names))} if isinstance(names, list) else {}
    elif isinstance(feature.get("_type"), str):
        return in_features(feature.get("feature"), path)
    else:
        parts = [in_features(inner, (*path, name)) for name, inner in feature.items()]
    return {field: names for part in parts for field, names in part.items()}


def of_field(names: ClassNames, field: Field) -> Sequence[str]:
    return names.get((field.column, *(step for step in field.steps if not step.isdecimal())), ())


class Words:
    """Turns one field's labels into words. `given` wins over the data set's own `names`."""

    def __init__(self, field: Field, names: Sequence[str], given: Mapping[str, str]) -> None:
        self._field, self._is_given = field, bool(given)
        own = {str(number): name for number, name in enumerate(names)}
        renamed = {number: given[name] for number, name in own.items() if name in given}
        self._words = {**renamed, **given} if given else own
        # A file may have the words already.
        self._known = {word: word for word in self._words.values()} | self._words

    def __call__(self, label: str) -> str:
        # pandas writes 1.0 in a column that has a gap, and spreadsheets write TRUE or 1E+00.
        for spelling in (label, _as_whole_number(label), label.lower()):
            if spelling in self._known:
                return self._known[spelling]
        start = f"{str(self._field)!r} is {console.quoted(label, 40)}"
        if label == _UNLABELLED:
            raise BadRowError(
                f"{start}, which marks an example with no label, as in most test splits",
                "Read a split that has labels",
            )
        known = console.listed(self._words, 8)
        if self._is_given:
            raise BadRowError(
                f"{start}, and the labels are {known}", "Add it to --labels (--labels='' uses none)"
            )
        raise BadRowError(f"{start}, and the data set's classes are {known}")

    def __str__(self) -> str:
        return console.listed((f"{label}={word}" for label, word in self._words.items()), 8)


def _as_whole_number(label: str) -> str:
    with contextlib.suppress(ValueError):
        if (number := float(label)).is_integer() and len(label) < 16:
            return str(int(number))
    return label
