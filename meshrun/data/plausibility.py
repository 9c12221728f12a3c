"""Stops at data that nobody can have meant, which is how a wrong column or delimiter shows."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from meshrun import console
from meshrun.data.pairs import ExampleReader
from meshrun.data.read_options import ReadOptions
from meshrun.errors import UsageError

_FEW_INPUTS, _MANY_TARGETS = 10, 100
Example = TypeVar("Example", bound=tuple)


def checked(
    examples: Iterable[Example], source: str, options: ReadOptions, reader: ExampleReader
) -> Iterator[Example]:
    """Passes on examples that begin with an input and a target, and judges them at their end."""
    inputs: set[int] = set()
    targets: set[int] = set()
    count, last_input, has_target = 0, "", False
    for count, example in enumerate(examples, 1):  # noqa: B007  It is read after the loop.
        last_input, has_target = example[0], has_target or bool(example[1])
        if len(inputs) <= _FEW_INPUTS:
            inputs.add(hash(example[0]))
            if len(targets) < _MANY_TARGETS:
                targets.add(hash(example[1]))
        yield example
    if reader.is_cut_short:  # A sorted file may begin with any number of equal inputs.
        return
    look = "`meshrun data` shows how it is read"
    if count and not has_target:
        raise UsageError(
            f"Every target in {source} is empty. Check --target_column and --delimiter; {look}."
        )
    if options.input_column or options.input_template:
        return
    if len(inputs) == 1 < count:
        only = console.quoted(last_input, 40) if last_input else "empty"
        same = f"Every input in {source} is {only}."
        if len(targets) > 1:
            raise UsageError(f"{same} Name the input with --input_column, even if it is that.")
        reader.remarks.warn(f"{same} The targets are equal too. Check the file.")
    elif len(inputs) <= _FEW_INPUTS and len(targets) >= _MANY_TARGETS:
        reader.remarks.warn(
            f"{source} has only {len(inputs)} different inputs, such as "
            f"{console.quoted(last_input, 40)}. If those are labels, give --input_column."
        )
