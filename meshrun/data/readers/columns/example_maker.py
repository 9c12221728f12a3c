"""Makes an input and its target from each row of one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.data.readers.columns import class_names, columns
from meshrun.data.readers.columns.cells import References, is_text
from meshrun.data.readers.columns.class_names import ClassNames, Words
from meshrun.data.readers.columns.columns import BadRowError, ColumnError, Field, Side
from meshrun.data.readers.columns.templates import parse_labels
from meshrun.data.readers.remarks import Remarks

_LABEL_NAMES = ("label", "class", "target")


class ExampleMaker:
    """Turns rows into examples. `sides` has the input's, then the target's if one is wanted."""

    def __init__(
        self, sides: Sequence[Side], labels: str | None, classes: ClassNames, remarks: Remarks
    ) -> None:
        self.sides = sides
        self._say = remarks.say
        self._labels = parse_labels(labels) if labels else {}
        self._words: list[dict[str, Words]] = [{} for _ in sides]
        self.labelled = _labelled_field(sides[1], classes) if labels and len(sides) > 1 else None
        for index, side in enumerate(sides):
            for name, field in side.fields.items():
                own = class_names.of_field(classes, field)
                if index and name == self.labelled:
                    self._words[index][name] = Words(field, own, self._labels)
                elif own:
                    words = self._words[index][name] = Words(field, own, {})
                    self._say(f"{str(field)!r} is read as the data set's class names: {words}.")

    @property
    def columns(self) -> list[str]:
        fields = (field for side in self.sides for field in side.fields.values())
        return list(dict.fromkeys(field.column for field in fields))

    def __call__(self, row: Mapping[str, Any]) -> tuple[str, str]:
        return self.input(row), self.target(row) if len(self.sides) > 1 else ""

    def input(self, row: Mapping[str, Any]) -> str:
        return self._fill(0, self.values(0, row))

    def lacks_target(self, row: Mapping[str, Any]) -> bool:
        """Whether the target's fields are all missing or blank. An empty list is an answer."""
        values = self.values(1, row).values()
        return all(one is None or (isinstance(one, str) and not one.strip()) for one in values)

    def values(self, side: int, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: field.value_in(row) for name, field in self.sides[side].fields.items()}

    def text(self, side: int, name: str, value: Any) -> str:
        """Returns one field's value as it goes into the template."""
        text = _text(self.sides[side].fields[name], value)
        words = self._words[side].get(name)
        return words(text) if words else text

    def as_label_keys(self, value: Any) -> Any:
        """Returns the labelled field's value as a key of --labels, which needs no class names."""
        if isinstance(value, list):
            return [self.as_label_keys(item) for item in value]
        word = self.text(1, str(self.labelled), value)
        return next(key for key, given in self._labels.items() if given == word)

    def _fill(self, side: int, values: Mapping[str, Any]) -> str:
        texts = {name: self.text(side, name, value) for name, value in values.items()}
        return self.sides[side].template.fill(texts)

    def target(self, row: Mapping[str, Any]) -> str:
        values = self.values(1, row)
        lists = [name for name, value in values.items() if isinstance(value, list)]
        if not lists:
            return self._fill(1, values)
        name = lists[0]
        if len(lists) > 1:
            raise BadRowError(
                f"the target has two lists, {name!r} and {lists[1]!r}",
                f"Name one item, as in {{{lists[1]}.0}}",
            )
        if not values[name]:  # As for a question that has no answer.
            self._say(f"{name!r} is an empty list in some rows, which are kept with empty text.")
            return self.sides[1].template.fill(
                {n: "" if n == name else self.text(1, n, value) for n, value in values.items()}
            )
        texts = [self._fill(1, values | {name: item}) for item in values[name]]
        if len(texts) == 1:
            return texts[0]
        self._say(
            f"{name!r} has several references for an input. Training, the loss and scores take "
            "the first; the other metrics take all."
        )
        return References.of(texts)


def _text(field: Field, value: Any) -> str:
    if is_text(value):
        return str(value.strip())
    if isinstance(value, str):
        half = next(ord(one) for one in value if 0xD800 <= ord(one) <= 0xDFFF)
        what = "a byte that is not UTF-8" if 0xDC80 <= half <= 0xDCFF else "half of a character"
        raise BadRowError(f"{str(field)!r} has {what}, \\u{half:x}, as text that was cut does")
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list):
        raise BadRowError(f"{str(field)!r} is a list", f"Name one item, as in {field}.0")
    if isinstance(value, dict) and value:
        raise BadRowError(
            f"{str(field)!r} has the fields {columns.listed(list(value))}",
            f"Name one in a column flag or a template, as in {field}.{next(iter(value))}",
        )
    raise BadRowError(f"{str(field)!r} is missing or is not text")


def _labelled_field(target: Side, classes: ClassNames) -> str:
    """Returns the field of the target that --labels is for."""
    every = list(target.fields)
    with_classes = [name for name in every if class_names.of_field(classes, target.fields[name])]
    named_so = [name for name in every if name.lower().removesuffix("s") in _LABEL_NAMES]
    for found in (every, with_classes, named_so):
        if len(found) == 1:
            return found[0]
    raise ColumnError(
        f"--labels is for one field of the target, which has {columns.listed(every)}. "
        "Name that column 'label', or use --labels=''."
    )
