"""Stops at data that nobody can have meant, which is the sign of a wrong column or delimiter."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from meshrun.data.readers.pairs import ExampleReader
from meshrun.errors import UsageError
from meshrun.io import console

_MOST_LABELS = 200
_TARGETS_OF_A_LABEL = 20  # On average. An input with several references has fewer.
Example = TypeVar("Example", bound=tuple)


def check(examples: Iterable[Example], source: str, reader: ExampleReader) -> Iterator[Example]:
    """Yields the (input, target, ...) examples, and checks them as a whole after the last."""
    inputs: set[int] = set()
    targets: set[int] = set()
    count, last_input, has_target = 0, "", False
    for count, example in enumerate(examples, 1):  # noqa: B007  It is read after the loop.
        last_input, has_target = example[0], has_target or bool(example[1])
        if len(inputs) <= _MOST_LABELS:
            inputs.add(hash(example[0]))
            if len(targets) < _MOST_LABELS * _TARGETS_OF_A_LABEL:
                targets.add(hash(example[1]))
        yield example
    if reader.is_cut_short:  # A sorted file may begin with any number of equal inputs.
        return
    look = "`meshrun data` shows how it is read"
    if count and not has_target:
        raise UsageError(
            f"Every target in {source} is empty. Check --target_column and --delimiter; {look}."
        )
    if reader.options.says_what_is("input"):
        return
    fix = "Name the input with --input_column, even if it is that."
    shown = console.quoted(last_input, 40) if last_input else "empty"
    if len(inputs) == 1 < len(targets):
        raise UsageError(f"Every input in {source} is {shown}. {fix}")
    if len(targets) >= _TARGETS_OF_A_LABEL * len(inputs) > 0:
        reader.options.doubt(
            f"{source} has only {len(inputs)} different inputs, such as {shown}, which look like "
            f"labels. {fix}"
        )
