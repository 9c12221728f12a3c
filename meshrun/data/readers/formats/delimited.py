"""Opens a TSV or CSV file as a table."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from meshrun.data.readers import limits
from meshrun.data.readers.columns import column_choice, columns
from meshrun.data.readers.columns.columns import BadRowError, ColumnError
from meshrun.data.readers.formats import dialects, headers
from meshrun.data.readers.formats.dialects import Lines, Row
from meshrun.data.readers.formats.table import Rows, Table, distinct_names
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.data.readers.remarks import Remarks
from meshrun.io import console


def open_table(
    path: str,
    lines: Lines,
    options: ReadOptions,
    needs_target: bool,
    remarks: Remarks,
    most_rows: int | None,
) -> Table | None:
    """None if it has no rows."""
    form, every_row = dialects.read_rows(path, lines, options, not needs_target, most_rows)
    rows = _filled(path, every_row, None if needs_target else remarks)
    sample = limits.sample_of(rows, lambda row: sum(map(len, row.cells)) + len(row.cells))
    if not sample:
        return None
    widths = [row.width for row in sample]
    fewest = 2 if needs_target or max(widths) > 1 else 1
    width = max(fewest, max(sorted(set(widths), reverse=True), key=widths.count))
    header = headers.find(path, sample, width, options, needs_target)
    if header:
        title = ", under a title" if header.position else ""
        form += f", with a header on line {sample[header.position].number}{title}"
        repeated = sample[header.position].cells[: widths[header.position]]
        names, sample = distinct_names(header.names), sample[header.position + 1 :]
    else:
        form, repeated = f"{form}, with no header", []
        names = _names_by_role(path, sample, width, options, needs_target)

    def as_dict(cells: list[str]) -> dict[str, str]:
        return dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))

    def checked(needed: Sequence[str]) -> Rows:
        least = max(map(names.index, needed)) + 1
        for row in itertools.chain(sample, rows):
            if row.problem:
                yield row.number, BadRowError(row.problem)
            elif len(row.cells) < least or any(row.cells[len(names) :]):
                found = len(row.cells) if len(row.cells) < least else row.width
                expected = console.counted(len(names), "column")
                yield (
                    row.number,
                    BadRowError(f"expected {expected}, found {found}", _fix(row, sample)),
                )
            elif len(repeated) < 2 or row.cells[: len(repeated)] != repeated:  # As in joined files.
                yield row.number, as_dict(row.cells)

    return Table(form, names, [as_dict(row.cells) for row in sample], checked, {}, bool(header))


def _fix(row: Row, sample: Sequence[Row]) -> str:
    is_first = sample and row is sample[0]
    return "Remove it if it is a title, check --delimiter" if is_first else "Mend it"


def _filled(path: str, rows: Iterator[Row], remarks: Remarks | None) -> Iterator[Row]:
    follows_blank = False
    for number, cells, problem in rows:
        if len(cells) > limits.COLUMNS:
            limits.check_columns(f"{path}:{number}", len(cells))
        cells = [cell.strip() for cell in cells]
        if not (problem or any(cells)):
            follows_blank = True
            continue
        if follows_blank and remarks:  # Later results move up a line.
            remarks.note(f"{path} has blank rows, which are skipped and get no line of output.")
        follows_blank = False
        yield Row(number, cells, problem)


def _names_by_role(
    path: str, sample: Sequence[Row], width: int, options: ReadOptions, needs_target: bool
) -> list[str]:
    has_template = columns.templates_for(options, needs_target)
    with contextlib.suppress(*([ColumnError] if has_template else [])):
        cells = [row.cells for row in sample]
        chosen = column_choice.by_position(path, cells, width, options, needs_target)
        roles = dict(zip(chosen, SIDES, strict=True))
        return distinct_names([roles.get(index, "") for index in range(width)])
    return distinct_names([""] * max(row.width for row in sample))
