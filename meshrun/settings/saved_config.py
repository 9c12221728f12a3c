"""Reads, compares and amends an operative config as text, which needs no gin.

Gin writes each binding as `name = value`, and indents the further lines of a long value.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from meshrun.settings.gin_names import Kind, kind_of_gin_name, matches

_BINDING = re.compile(r"^([\w./]+) *= *(.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)
_MODULE_PATH = re.compile(r"(@(?:\w+/)*)(?:\w+\.)+(\w+)")
_TEXT = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
# t5's public bucket is nobody's secret, and the original finds its vocabulary there.
_PRIVATE_PATH = re.compile(r"/|~|(?!gs://t5-data/)\w+://")
_SOURCES = r"meshrun/eval_file|\w+\.(teacher_checkpoint|sentencepiece_model_file)"


class SavedBinding(NamedTuple):
    name: str
    value: str
    line: int


def digest(text: str | None) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def short_name(name: str) -> str:
    """Without the module's path, of which gin writes as much as other imports make necessary."""
    scope, slash, selector = name.rpartition("/")
    return scope + slash + ".".join(selector.split(".")[-2:])


def bindings(text: str) -> list[SavedBinding]:
    text = text.replace("\r\n", "\n")
    return [
        SavedBinding(
            match[1],
            re.sub(r"\\?\n\s*", " ", match[2]).strip(),
            text.count("\n", 0, match.start()) + 1,
        )
        for match in _BINDING.finditer(text)
    ]


def differences(before: str, now: str, only_shared: bool) -> dict[str, str]:
    """Each changed name, with its change in words.

    The original saves every default too, so with its files `only_shared` names compare.
    """
    old, new = values_in(before), values_in(now)
    names = old.keys() & new.keys() if only_shared else old.keys() | new.keys()
    return {
        name: f"{name}: {old.get(name, 'unbound')} -> {new.get(name, 'unbound')}"
        # Macros first: one of them usually explains several of the rest.
        for name in sorted(names, key=lambda name: ("." in name, name))
        if old.get(name) != new.get(name)
    }


def with_values(text: str, values: Mapping[str, object]) -> str:
    """The config with these short names bound to plain Python values."""
    missing = dict(values)

    def replace(match: re.Match[str]) -> str:
        name = short_name(match[1])
        return f"{match[1]} = {missing.pop(name)!r}" if name in missing else match[0]

    text = _BINDING.sub(replace, text)
    return text + "".join(f"{name} = {value!r}\n" for name, value in missing.items())


def without_paths(text: str) -> str:
    """Returns the config with None in place of the paths of its run's data and first weights."""
    values = values_in(text)
    of_run = {n for n in values if kind_of_gin_name(n) is not Kind.MODEL or matches(_SOURCES, n)}
    macros = {macro for name in of_run for macro in re.findall(r"%([\w./]+)", values[name])}
    private = [
        name
        for name in sorted(of_run | (macros & values.keys()))
        if any(map(_PRIVATE_PATH.match, texts_in(values[name])))
    ]
    return with_values(text, dict.fromkeys(private))


def texts_in(value: str) -> list[str]:
    """Returns the strings in a value, with their escapes as they are written."""
    return ["".join(quoted) for quoted in _TEXT.findall(value.replace("' '", ""))]


def values_in(text: str) -> dict[str, str]:
    # Gin breaks a long string into adjacent ones.
    return {
        short_name(name): re.sub(r"^\(('.*')\)$", _joined, _MODULE_PATH.sub(r"\1\2", value))
        for name, value, _ in bindings(text)
    }


def _joined(match: re.Match[str]) -> str:
    return match[0] if "', '" in match[1] else match[1].replace("' '", "")
