"""Gin text as plain data, so that it can be inspected and translated before gin sees it."""

import dataclasses
import tokenize
from collections.abc import Callable, Iterator
from typing import Any

from gin import config_parser

from meshrun.config.origin import Origin
from meshrun.errors import UsageError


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


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def parse(text: str, origin_of_line: Callable[[int], Origin]) -> list[Statement]:
    statements: list[Statement] = []
    try:
        for parsed in config_parser.ConfigParser(text, _Delegate()):
            origin = origin_of_line(parsed.location.line_num)
            if isinstance(parsed, config_parser.BindingStatement):
                scoped = "/".join(filter(None, [parsed.scope, parsed.selector]))
                name = ".".join(filter(None, [scoped, parsed.arg_name]))
                statements.append(Assignment(name, parsed.value, origin))
            elif isinstance(parsed, config_parser.ImportStatement):
                statements.append(Import(parsed.module, origin))
            elif isinstance(parsed, config_parser.IncludeStatement):
                statements.append(Include(parsed.filename, origin))
    except SyntaxError as error:
        line = (error.text or "").strip()[:200]
        reason = (
            "that is no gin value"
            if "malformed" in error.msg
            else error.msg.splitlines()[0].rstrip(".")
        )
        raise UsageError(
            f"{origin_of_line(error.lineno or 1)}: cannot parse {line!r}: {reason}. "
            "A binding reads name = value, with text in quotes: MIXTURE_NAME = 'my_task'."
        ) from error
    except (tokenize.TokenError, ValueError, TypeError) as error:
        last_line = max(1, len(text.splitlines()))
        raise UsageError(
            f"{origin_of_line(last_line)}: cannot parse it: {error.args[0]}. "
            "Look for an unclosed bracket or quote."
        ) from error
    return statements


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
