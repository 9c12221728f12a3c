"""Gin's statements as plain data, which can be inspected and translated without gin."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from meshrun.settings.gin_names import short_name
from meshrun.settings.origin import Origin


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str
    evaluate: bool = False

    def __repr__(self) -> str:
        return f"@{self.name}{'()' if self.evaluate else ''}"


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Assignment:
    """`scope/configurable.parameter = value`, or `macro = value`."""

    name: str
    value: Any
    origin: Origin

    @property
    def configurable(self) -> str:
        """Without scope and parameter; empty for a macro."""
        return self.name.rpartition("/")[2].rpartition(".")[0]

    @property
    def parameter(self) -> str:
        return self.name.rpartition(".")[2]


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Include:
    filename: str
    origin: Origin


Statement = Assignment | Import | Include
Statements = list[Assignment | Import]  # With the includes expanded. Later ones win.


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to everything inside gin's lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, function) for item in value)
    if type(value) is dict:
        return {map_leaves(k, function): map_leaves(v, function) for k, v in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return iter(found)


def last_value(statements: Sequence[Assignment | Import], name: str, default: Any = None) -> Any:
    """Returns what gin will bind to a name, with macros filled in and references left as such."""
    found = last_assignment(statements, name)
    if found is None:
        return default
    others = [statement for statement in statements if statement is not found]

    def fill(leaf: Any) -> Any:
        return last_value(others, leaf.name, leaf) if isinstance(leaf, Macro) else leaf

    return map_leaves(found.value, fill)


def last_assignment(statements: Sequence[Assignment | Import], name: str) -> Assignment | None:
    wanted = short_name(name)
    assignments = (s for s in reversed(statements) if isinstance(s, Assignment))
    return next((s for s in assignments if short_name(s.name) == wanted), None)


def is_plain(value: Any) -> bool:
    """Whether the value holds nothing that only gin can evaluate."""
    return not any(isinstance(leaf, Macro | Reference) for leaf in leaves(value))
