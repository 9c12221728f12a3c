"""Parses --input_template, --target_template and --labels. A template only substitutes."""

import csv
import dataclasses
import re
from collections.abc import Mapping, Sequence

from meshrun.errors import UsageError
from meshrun.io import console

_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_MARK = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]*\}|[{}])")


class Filled(str):
    """A text that a template made. It knows where its fields lie, so that they can be cut."""

    spans: Sequence[Sequence[int]]  # The start and the stop of each field, in characters.

    @classmethod
    def of(cls, text: str, spans: Sequence[Sequence[int]]) -> "Filled":
        filled = cls(text)
        filled.spans = spans
        return filled


@dataclasses.dataclass(frozen=True)
class Template:
    texts: tuple[str, ...]  # Before, between and after the slots.
    slots: tuple[str, ...]  # Each names a field.

    @classmethod
    def parse(cls, text: str, flag: str) -> "Template":
        texts, slots = [""], []
        for index, piece in enumerate(_MARK.split(text)):
            if index % 2 == 0 or piece in _ESCAPES:
                texts[-1] += _ESCAPES.get(piece, piece)
            elif name := piece[1:-1].strip():
                slots.append(name)
                texts.append("")
            else:
                raise UsageError(
                    f"--{flag} {console.quoted(text)} has a {piece} that names no column. "
                    "Write {name} for a column, and {{ or }} for a brace."
                )
        if not slots:
            raise UsageError(
                f"--{flag} {console.quoted(text)} names no column, so every row would be the "
                "same. Put a column's name in single braces, as in 'summarize: {text}'."
            )
        return cls(tuple(texts), tuple(slots))

    @classmethod
    def of_field(cls, name: str) -> "Template":
        return cls(("", ""), (name,))

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(self.slots))

    @property
    def required_fields(self) -> list[str]:
        """Returns the fields that a row must have. Beside those, `{name?}` may be missing."""
        return [name for name in self.fields if not name.endswith("?")] or self.fields

    @property
    def ends_in_its_only_slot(self) -> bool:
        """Whether cutting the text's end is the same as cutting its longest field."""
        return len(self.slots) == 1 and not self.texts[1]

    def fill(self, values: Mapping[str, str]) -> str:
        if self.ends_in_its_only_slot:
            return (self.texts[0] + values[self.slots[0]]).strip()
        whole, spans = self.texts[0], []
        for name, after in zip(self.slots, self.texts[1:], strict=True):
            value = values.get(name, "")
            spans.append((len(whole), len(whole) + len(value)))
            whole += value + after
        text, indent = whole.strip(), len(whole) - len(whole.lstrip())
        return Filled.of(text, [[min(max(at - indent, 0), len(text)) for at in s] for s in spans])


def parse_labels(text: str) -> dict[str, str]:
    """Returns the word for each label. The text is a row of CSV, so a word can have a comma."""
    example = 'Write it like 0=no,1=yes,"2=yes, but".'
    try:
        items = next(csv.reader([text], strict=True, skipinitialspace=True))
    except csv.Error as error:
        raise UsageError(f"--labels {console.quoted(text)} is no row of CSV. {example}") from error
    words: dict[str, str] = {}
    for item in items:
        key, _, word = (part.strip() for part in item.partition("="))
        if not (key and word):
            raise UsageError(f"--labels has {console.quoted(item)}, not LABEL=WORD. {example}")
        if key in words:
            raise UsageError(f"--labels has {key} twice. Give it once.")
        words[key] = word
    return words
