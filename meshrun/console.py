"""Everything meshrun says to a person."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from tabulate import tabulate
from tqdm import tqdm

from meshrun import hosts

_COLOURS = {"red": 31, "green": 32, "yellow": 33}
_stdout_carries_data = False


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


def say(message: str) -> None:
    if not hosts.is_first():
        return
    tqdm.write(message, file=stream())  # Keeps a progress bar below the text.
    stream().flush()


def coloured(text: str, colour: str) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if is_plain or not stream().isatty() else f"\033[{_COLOURS[colour]}m{text}\033[0m"


def notice(message: str) -> None:
    say(f"note: {message}")


def warn(message: str) -> None:
    say(f"{coloured('warning:', 'yellow')} {message}")


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    text = tabulate(rows, headers, "plain", disable_numparse=True)
    say("\n".join(f"  {line}".rstrip() for line in text.splitlines()))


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
    return repr(text[:limit]) + "..." * (len(text) > limit)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
