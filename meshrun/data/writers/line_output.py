"""Writes results, one to a line, to a file or to standard output."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from meshrun.cluster import hosts
from meshrun.data.writers import overwriting
from meshrun.errors import UsageError
from meshrun.io import console, storage

STANDARD_OUTPUT = "-"
# Everything that some reader takes for the end of a line.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_ESCAPES = {"\n": "n", "\r": "r"} | {
    character: f"u{ord(character):04x}" for character in "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
}
_ESCAPED = {letters: character for character, letters in _ESCAPES.items()}
# A whole run of backslashes, and the line break or the letters of an escape that follow it.
_BEFORE_ESCAPING = re.compile(rf"(?<!\\)(\\*)({'|'.join([*_ESCAPES, *_ESCAPED])})")
_AFTER_ESCAPING = re.compile(rf"(?<!\\)(\\+)({'|'.join(_ESCAPED)})")


@contextlib.contextmanager
def text_writer(path: str, inputs: Iterable[str] = ()) -> Iterator[Callable[[str], None]]:
    """Yields a function that writes text. The file appears only once it is complete."""
    check_destination(path, inputs)
    file: Any
    with contextlib.ExitStack() as stack:
        if not hosts.is_first():
            file = stack.enter_context(open(os.devnull, "wb"))
        elif path == STANDARD_OUTPUT:
            file = sys.stdout.buffer
        else:
            file = stack.enter_context(overwriting.output_file(path))

        def write(text: str) -> None:
            # Only JSON can bring half of a surrogate pair, which goes back as its escape.
            file.write(text.encode(errors="backslashreplace"))
            file.flush()

        yield write


def check_destination(path: str, inputs: Iterable[str]) -> None:
    """Checks that the output can be written, and is none of the files that `inputs` name."""
    if path != STANDARD_OUTPUT and any(overwriting.would_replace(path, one) for one in inputs):
        raise UsageError(f"The output {path} would overwrite an input. Name another file.")
    if path.lower().endswith((".xlsx", ".zip")):  # They are read, so people will try.
        raise UsageError(f"meshrun writes no such file as {path}. Name a .csv or .jsonl file.")
    if storage.is_folder(path):
        raise UsageError(f"The output {path} is a folder. Name a file.")
    storage.check_writable(os.path.dirname(path))


def require_some(count: int, input_file: str) -> None:
    """Stops if there were no inputs. Call it before the writer closes, so that no file appears."""
    if not count:
        raise UsageError(f"The input {input_file} is empty. Put one input on each line.")


def report_written(count: int, noun: str, path: str) -> None:
    place = "standard output" if path == STANDARD_OUTPUT else path
    console.say(f"Wrote {console.counted(count, noun)} to {place}.")


def escaped(text: str) -> str:
    """Returns the text on one line, from which `unescaped` gives it back.

    Only backslashes that would read as an escape are doubled, so most text is left as it is.
    """

    def escape(match: re.Match[str]) -> str:
        return match[1] * 2 + (f"\\{_ESCAPES[match[2]]}" if match[2] in _ESCAPES else match[2])

    return _BEFORE_ESCAPING.sub(escape, text)


def unescaped(line: str) -> str:
    def restore(match: re.Match[str]) -> str:
        pairs, is_escape = divmod(len(match[1]), 2)
        return "\\" * pairs + (_ESCAPED[match[2]] if is_escape else match[2])

    return _AFTER_ESCAPING.sub(restore, line)


def write_lines(path: str, values: Iterable[object]) -> None:
    """Writes a file in the original's form, which has a space for each line break."""
    texts = (one.decode(errors="replace") if isinstance(one, bytes) else str(one) for one in values)
    with text_writer(path) as write:
        write("".join(_LINE_BREAK.sub(" ", text) + "\n" for text in texts))


def json_line(record: object) -> str:
    """Returns JSON on one line, escaping the Unicode line breaks that `json` leaves alone."""
    text = json.dumps(record, ensure_ascii=False)
    return _LINE_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
