"""Everything meshrun says to a person. Messages go through the logger "meshrun"."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from tabulate import tabulate
from tqdm import tqdm

from meshrun.cluster import hosts
from meshrun.io import streams

WARNING, NOTE = "warning:", "note:"
STATUS = logging.INFO + 5  # The lowest level that a caller from Python sees.
Listener = Callable[[int, str], Any]  # Takes a message's level and text.

_COLOURS = {"red": 31, "green": 32, "yellow": 33}
_log = logging.getLogger("meshrun")


class _Terminal(logging.Handler):
    stdout_carries_data = False
    raises_warnings = False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not hosts.is_first():
            return
        if record.levelno < logging.WARNING:
            show(message)
        elif self.raises_warnings:
            # `warnings.warn` would show a text only once, though each call has its own inputs.
            warnings.warn_explicit(message.removeprefix(WARNING).strip(), UserWarning, "meshrun", 0)
        else:
            show(coloured(WARNING, "yellow") + message.removeprefix(WARNING))


class _Forwarder(logging.Handler):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def emit(self, record: logging.LogRecord) -> None:
        self._listener(record.levelno, record.getMessage())


_terminal = _Terminal(logging.INFO)
_log.handlers, _log.propagate = [_terminal], False
_log.setLevel(logging.DEBUG)  # A cached job repeats its details if a later launch is verbose.


def log(level: int, message: str) -> None:
    _log.log(level, "%s", message)


def detail(message: str) -> None:
    """Says something only with --verbose."""
    log(logging.DEBUG, message)


def say(message: str) -> None:
    """Says a plain fact on the command line."""
    log(logging.INFO, message)


def status(message: str) -> None:
    """Says how the data is read or how far the run is. Callers from Python see it too."""
    log(STATUS, message)


def notice(message: str) -> None:
    """Says something that the user may want to act on."""
    log(STATUS, f"{NOTE} {message}")


def warn(message: str) -> None:
    log(logging.WARNING, f"{WARNING} {message}")


def stream() -> TextIO:
    return sys.stderr if _terminal.stdout_carries_data else sys.stdout


def show(message: str) -> None:
    with streams.dropped_if_unread(stream()):
        tqdm.write(message, file=stream())  # Keeps a progress bar below the text.
        stream().flush()


@contextlib.contextmanager
def _changed(owner: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def stdout_reserved(reserved: bool = True) -> contextlib.AbstractContextManager[None]:
    """Moves messages to standard error while standard output carries results."""
    return _changed(_terminal, stdout_carries_data=reserved)


def details_shown(shown: bool) -> contextlib.AbstractContextManager[None]:
    return _changed(_terminal, level=logging.DEBUG if shown else logging.INFO)


def for_python(verbose: bool) -> contextlib.AbstractContextManager[None]:
    """Sends status and notes to standard error, and warnings to the `warnings` module."""
    level = logging.DEBUG if verbose else STATUS
    return _changed(_terminal, level=level, stdout_carries_data=True, raises_warnings=True)


def diverted(listener: Listener | None) -> contextlib.AbstractContextManager[None]:
    """Hands messages to `listener` in place of showing them. None shows them again."""
    return _changed(_log, handlers=[_Forwarder(listener) if listener else _terminal])


def copied_to(listener: Listener) -> contextlib.AbstractContextManager[None]:
    return _changed(_log, handlers=[*_log.handlers, _Forwarder(listener)])


def muted() -> contextlib.AbstractContextManager[None]:
    return diverted(lambda *_: None)


def coloured(text: str, colour: str) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if is_plain or not stream().isatty() else f"\033[{_COLOURS[colour]}m{text}\033[0m"


def table(
    rows: Iterable[Sequence[object]], headers: Sequence[str] = (), tell: Callable[[str], None] = say
) -> None:
    text = tabulate(rows, headers, "plain", disable_numparse=True)
    tell("\n".join(f"  {line}".rstrip() for line in text.splitlines()))


def size(count: float) -> str:
    """Formats a number of bytes, as in 1.5 GiB."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def listed(items: Iterable[object], limit: int = 5) -> str:
    """Lists the first few items, and says how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def quoted(text: str, limit: int = 80) -> str:
    """Quotes users' text, escaping its control characters and marking where it is cut."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
