"""The most that a file may hold, so that a wrong or hostile one cannot exhaust the machine."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from meshrun.errors import UsageError

ROW_CHARACTERS = 2**24
TEXT_CHARACTERS = 2**20  # Of an input or a target. Tokenizing takes 200 bytes for each.
TOO_LONG = f"is longer than {TEXT_CHARACTERS:,} characters, the limit"
ROW_LINES = 2**20
ROW_VALUES = 2**20  # In JSON, where each takes a hundred bytes of memory.
COLUMNS = 10_000
NESTING = 100
EXPANSION = 500  # Times the compressed size. Real text expands 3 to 20 times.
FREE_EXPANSION_BYTES = 2**25  # So that a small, repetitive file is never refused.
_FREE_BATCH_BYTES, _BATCH_EXPANSION = 2**28, 30
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 2**22
Item = TypeVar("Item")


def text_too_long(what: str) -> UsageError:
    return UsageError(f"{what} {TOO_LONG}. Split it into several.")


def too_long(place: str, what: str) -> UsageError:
    problem = f"{what} is longer than {ROW_CHARACTERS:,} characters"
    return UsageError(f"{place}: {problem}, the limit. Put one example in each row.")


def too_many_values(place: str) -> UsageError:
    problem = f"a row has more than {ROW_VALUES:,} values"
    return UsageError(f"{place}: {problem}, the limit. Put one example in each row.")


def too_deep(place: str) -> UsageError:
    return UsageError(
        f"{place}: lists and objects are nested more than {NESTING} deep, the limit. Flatten them."
    )


def check_columns(place: str, count: int) -> None:
    if count > COLUMNS:
        raise UsageError(
            f"{place} has more than {COLUMNS:,} columns, the limit. Put one example in each row, "
            "and keep only the columns that are needed."
        )


def check_expansion(path: str, compressed: int, expanded: float) -> None:
    if expanded > FREE_EXPANSION_BYTES + EXPANSION * compressed:
        raise UsageError(
            f"{path} expands to more than {EXPANSION} times its size, the limit. If that is "
            "right, give it as uncompressed text, such as JSON Lines."
        )


def check_batch(path: str, compressed: int, expanded: int) -> None:
    """Checks an Arrow batch's expanded size. It is held whole, so its limit is below a file's."""
    if expanded > _FREE_BATCH_BYTES + _BATCH_EXPANSION * compressed:
        raise UsageError(
            f"{path} has a batch that expands to more than {_BATCH_EXPANSION} times its size, the "
            "limit. Write it in batches of fewer rows."
        )


def sample_of(items: Iterator[Item], characters: Callable[[Item], int]) -> list[Item]:
    """Takes the first rows, from which a file's layout is worked out."""
    sample, total = [], 0
    for item in items:
        sample.append(item)
        total += characters(item)
        if len(sample) == _SAMPLE_ROWS or (total > _SAMPLE_CHARACTERS and len(sample) > 1):
            break
    return sample
