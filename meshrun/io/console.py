"""Everything meshrun says to a person."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from tabulate import tabulate
from tqdm import tqdm

from meshrun.cluster import hosts
from meshrun.io import streams

_COLOURS = {"red": 31, "green": 32, "yellow": 33}
WARNING, NOTE = "warning:", "note:"
_DETAIL = "detail:"
_shows_details = False
_stdout_carries_data = False
_listener: Callable[[str], None] | None = None
_is_shown: Callable[[str], bool] | None = None


def stream() -> TextIO:
    return sys.stderr if _stdout_carries_data else sys.stdout


@contextlib.contextmanager
def stdout_reserved(reserved: bool = True) -> Iterator[None]:
    """Moves messages to standard error while standard output carries results."""
    global _stdout_carries_data
    before, _stdout_carries_data = _stdout_carries_data, reserved
    try:
        yield
    finally:
        _stdout_carries_data = before


@contextlib.contextmanager
def diverted(listener: Callable[[str], None] | None) -> Iterator[None]:
    """Hands messages to `listener` in place of showing them. None shows them again."""
    global _listener
    before, _listener = _listener, listener
    try:
        yield
    finally:
        _listener = before


@contextlib.contextmanager
def filtered(is_shown: Callable[[str], bool]) -> Iterator[None]:
    """Has the last word on each message that is about to be shown."""
    global _is_shown
    before, _is_shown = _is_shown, is_shown
    try:
        yield
    finally:
        _is_shown = before


@contextlib.contextmanager
def overheard() -> Iterator[list[str]]:
    """Keeps a copy of each message."""
    messages: list[str] = []
    pass_on = _listener or show

    def keep(message: str) -> None:
        messages.append(message)
        pass_on(message)

    with diverted(keep):
        yield messages


def muted() -> contextlib.AbstractContextManager[None]:
    return diverted(lambda _: None)


def say(message: str) -> None:
    (_listener or show)(message)


@contextlib.contextmanager
def details_shown(shown: bool) -> Iterator[None]:
    global _shows_details
    before, _shows_details = _shows_details, shown
    try:
        yield
    finally:
        _shows_details = before


def detail(message: str) -> None:
    """For --verbose. It is marked, not dropped, since a cached job may say it again later."""
    say(_DETAIL + message)


def show(message: str) -> None:
    if message.startswith(_DETAIL) and not _shows_details:
        return
    message = message.removeprefix(_DETAIL)
    if not hosts.is_first() or (_is_shown and not _is_shown(message)):
        return
    if message.startswith(WARNING):
        message = coloured(WARNING, "yellow") + message.removeprefix(WARNING)
    with streams.dropped_if_unread(stream()):
        tqdm.write(message, file=stream())  # Keeps a progress bar below the text.
        stream().flush()


def coloured(text: str, colour: str) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if is_plain or not stream().isatty() else f"\033[{_COLOURS[colour]}m{text}\033[0m"


def notice(message: str) -> None:
    """For what the user may want to act on. Plain facts are for `say` or `detail`."""
    say(f"{NOTE} {message}")


def warn(message: str) -> None:
    say(f"{WARNING} {message}")


def table(
    rows: Iterable[Sequence[object]], headers: Sequence[str] = (), tell: Callable[[str], None] = say
) -> None:
    text = tabulate(rows, headers, "plain", disable_numparse=True)
    tell("\n".join(f"  {line}".rstrip() for line in text.splitlines()))


def size(count: float) -> str:
    """A number of bytes, for reading."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def listed(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def quoted(text: str, limit: int = 80) -> str:
    """Users' text, with its control characters escaped, and marked if it is cut."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
