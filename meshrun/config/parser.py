"""Parses gin text into statements, without binding anything."""

import tokenize
from collections.abc import Callable

from gin import config_parser

from meshrun.errors import UsageError
from meshrun.settings.origin import Origin
from meshrun.settings.statements import Assignment, Import, Include, Macro, Reference, Statement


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
