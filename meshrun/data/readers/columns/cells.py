"""The values in a row, whatever format they came from: those of JSON, with numbers as text."""

import datetime
import decimal
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.data.readers.columns.templates import Filled


class JsonNumber(str):
    """A number as its file spells it: 1.50 is not the text 1.5."""


class References(str):
    """A target with several right answers. As text it is the first, which training takes."""

    every: tuple[str, ...]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "References":
        first = cls(texts[0])
        first.every = tuple(texts)
        return first


def references(target: str) -> tuple[str, ...]:
    return target.every if isinstance(target, References) else (target,)


def to_json(text: str) -> Any:
    """Returns the text in a form that JSON can store, with its references or its fields' spans."""
    if isinstance(text, Filled):
        return {"text": text, "spans": text.spans}
    return list(text.every) if isinstance(text, References) else text


def from_json(value: Any) -> str:
    """Returns the text that `to_json` was given."""
    if isinstance(value, dict):
        return Filled.of(**value)
    return References.of(value) if isinstance(value, list) else value


def is_text(value: object) -> bool:
    # JSON can spell half of a surrogate pair, which no tokenizer accepts.
    return isinstance(value, str) and value.encode("utf-8", "replace").decode() == value


def from_python(value: Any) -> Any:
    """Returns a Python value as a cell: None if it is missing or NaN, or has no one spelling."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        is_finite = isinstance(value, int) or math.isfinite(value)
        return JsonNumber(value) if is_finite else None
    if isinstance(value, Mapping):
        return {str(key): from_python(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [from_python(item) for item in value]
    if isinstance(value, bytes):  # Some writers store text so. Other bytes then fail `is_text`.
        return value.decode(errors="surrogateescape")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value) if value == value else None  # pandas' missing date is one of these.
    return None
