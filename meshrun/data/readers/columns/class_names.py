"""Words for class numbers: from --labels, and from the features that `datasets` records."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meshrun.data.readers.columns.columns import BadRowError, Field
from meshrun.io import console

# By a field's names from its column inwards, without the numbers of list items.
ClassNames = Mapping[tuple[str, ...], Sequence[str]]
_UNLABELLED = "-1"


def in_features(features: Any) -> ClassNames:
    """`features` is the JSON of a data set's features."""
    return dict(_class_labels(features, ()))


def of_field(names: ClassNames, field: Field) -> Sequence[str]:
    return names.get((field.column, *(step for step in field.steps if not step.isdecimal())), ())


class Words:
    """What one field's labels stand for. `given` comes before the data set's own `names`."""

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


def _class_labels(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, list[str]]]:
    if isinstance(feature, list):  # A list of one feature, as older releases wrote it.
        for item in feature:
            yield from _class_labels(item, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "ClassLabel":
        if isinstance(feature.get("names"), list):
            yield path, list(map(str, feature["names"]))
    elif isinstance(feature.get("_type"), str):
        yield from _class_labels(feature.get("feature"), path)
    else:
        for name, inner in feature.items():
            yield from _class_labels(inner, (*path, name))
