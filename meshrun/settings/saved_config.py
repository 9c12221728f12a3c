"""Reads, compares and amends an operative config as text, which needs no gin.

Gin writes each binding as `name = value`, and indents the further lines of a long value.
"""

import ast
import contextlib
import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from meshrun.errors import UsageError
from meshrun.settings.fields import Section
from meshrun.settings.gin_names import is_always_inherited, matches, short_name
from meshrun.settings.sections import FIELDS

_BINDING = re.compile(r"^([\w./]+) *= *(.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)
_MODULE_PATH = re.compile(r"(@(?:\w+/)*)(?:\w+\.)+(\w+)")
_TEXT = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
# t5's public bucket is nobody's secret, and the original finds its vocabulary there.
_PRIVATE_PATH = re.compile(r"/|~|(?!gs://t5-data/)\w+://")
_SOURCES = r"meshrun/eval_file|\w+\.(teacher_checkpoint|sentencepiece_model_file)"


def digest(text: str | None) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def differences(before: str, now: str, only_shared: bool) -> dict[str, str]:
    """Returns each changed name, with its change in words.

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


def values_in(text: str) -> dict[str, str]:
    """Returns the text of each value, on one line, by its short name."""
    values = {}
    for name, value in _BINDING.findall(text.replace("\r\n", "\n")):
        value = _MODULE_PATH.sub(r"\1\2", re.sub(r"\\?\n\s*", " ", value).strip())
        # Gin breaks a long string into adjacent ones.
        values[short_name(name)] = re.sub(r"^\(('.*')\)$", _joined, value)
    return values


def literals_in(text: str) -> dict[str, Any]:
    """Returns the plain Python values, by their short names. References are left out."""
    literals = {}
    for name, value in values_in(text).items():
        with contextlib.suppress(ValueError, SyntaxError):
            literals[name] = ast.literal_eval(value)
    return literals


def settings_in(text: str) -> dict[str, Any]:
    """Returns the settings that a config states, but for those that only gin can evaluate."""
    bound, literals, settings = values_in(text), literals_in(text), {}
    for field in FIELDS.values():
        name = short_name(field.gin_name)
        if field.section is not Section.LAUNCH and (name in literals or name not in bound):
            with contextlib.suppress(UsageError):  # Gin has more forms, as for the batch size.
                settings[field.name] = field.validate(literals.get(name, field.default), name)
    return settings


def with_values(text: str, values: Mapping[str, object], without: Collection[str] = ()) -> str:
    """Returns the config with these names bound to plain values, and those `without` unbound."""
    missing, unbound = {short_name(name): name for name in values}, set(map(short_name, without))

    def replace(match: re.Match[str]) -> str:
        name = short_name(match[1])
        if name in missing:
            return f"{match[1]} = {values[missing.pop(name)]!r}"
        return "" if name in unbound else match[0]

    text = _BINDING.sub(replace, text)
    return text + "".join(f"{name} = {values[name]!r}\n" for name in missing.values())


def without_paths(text: str) -> str:
    """Returns the config with None in place of the paths of its run's data and first weights."""
    values = values_in(text)
    of_run = {n for n in values if not is_always_inherited(n) or matches(_SOURCES, n)}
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


def _joined(match: re.Match[str]) -> str:
    return match[0] if "', '" in match[1] else match[1].replace("' '", "")
