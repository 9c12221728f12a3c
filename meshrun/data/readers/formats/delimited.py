"""Opens a TSV or CSV file, or any other rows of cells, as a table."""

import itertools
from collections.abc import Iterator, Sequence

from meshrun.data.readers import limits
from meshrun.data.readers.columns import columns
from meshrun.data.readers.columns.column_choice import Chooser
from meshrun.data.readers.formats import conll, dialects, headers, json_files
from meshrun.data.readers.formats.table import Rows, Source, Table, distinct_names
from meshrun.data.readers.read_options import SIDES
from meshrun.io import console
from meshrun.settings.fields import TAB_SPELLINGS


def open_table(source: Source) -> Table | None:
    """Opens a file of cells, or of JSON Lines if its first line shows that."""
    first = next((line.text for line in source.lines() if line.text.strip()), "")
    if not source.options.delimiter and json_files.looks_like_json_lines(first):
        return json_files.open_table(source)
    conll.refuse(source)
    has_tabs = "\t" in first and source.options.delimiter in (None, "\t", *TAB_SPELLINGS)
    return table_of(source, *dialects.read_rows(source), has_tabs=has_tabs)


def table_of(
    source: Source,
    form: str,
    every_row: Iterator[dialects.Row],
    has_tabs: bool = False,
    is_sheet: bool = False,
) -> Table | None:
    """Finds the header and the columns. A sheet's rows end at their last value."""
    rows = _without_blanks(source, every_row)
    sample = limits.sample_of(rows, lambda row: sum(map(len, row.cells)) + len(row.cells))
    if not sample:
        return None
    widths = [row.width for row in sample]
    fewest = 2 if source.needs_target or max(widths) > 1 else 1
    width = max(fewest, max(sorted(set(widths), reverse=True), key=widths.count))
    if is_sheet:
        width = max(width, *widths[:1])
        sample = [row._replace(cells=[*row.cells, *[""] * (width - row.width)]) for row in sample]
    header = headers.find(source, sample, width)
    if header:
        at, names = header[0], distinct_names(header[1])
        form += f", with a header on line {sample[at].number}{', under a title' if at else ''}"
        repeated, sample = sample[at].cells[: widths[at]], sample[at + 1 :]
    else:
        form, repeated = f"{form}, with no header", []
        names = _names_by_role(source, sample, width)

    # Elsewhere, further cells may be the rest of a text that has the delimiter in it.
    is_ragged = is_sheet or (has_tabs and len(names) > 2)
    may_be_wider = is_ragged and not header and _names_all_by_number(source)

    def as_dict(cells: list[str]) -> dict[str, str]:
        return dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))

    def rows_with(needed: Sequence[str]) -> Rows:
        used = list(map(names.index, needed))
        least = 0 if is_sheet else max(used) + 1
        for row in itertools.chain(sample, rows):
            is_wider = any(row.cells[len(names) :])
            if is_wider and may_be_wider:
                source.remarks.note(
                    f"Some rows of {source.path} have more than {len(names)} columns. The further "
                    "ones are left out."
                )
            if row.problem:
                yield row.number, columns.BadRowError(row.problem)
            elif bad := [at for at in row.unusable if at in used]:
                problem = f"column {bad[0] + 1} has {row.unusable[bad[0]]}"
                yield row.number, columns.BadRowError(problem, "Mend it in Excel, and save")
            elif len(row.cells) < least or (is_wider and not may_be_wider):
                found = len(row.cells) if len(row.cells) < least else row.width
                expected = console.counted(len(names), "column")
                is_first = sample and row is sample[0]
                fix = "Remove it if it is a title, check --delimiter" if is_first else "Mend it"
                yield row.number, columns.BadRowError(f"expected {expected}, found {found}", fix)
            elif len(repeated) < 2 or row.cells[: len(repeated)] != repeated:  # As in joined files.
                yield row.number, as_dict(row.cells)

    return Table(form, names, [as_dict(row.cells) for row in sample], rows_with, {}, bool(header))


def _names_all_by_number(source: Source) -> bool:
    def is_numbered(side: str) -> bool:
        template = source.options.template(side)
        asked = template.fields if template else [source.options.column(side) or ""]
        return all(name.removesuffix("?").isdecimal() for name in asked)

    return all(map(is_numbered, SIDES[: 1 + source.needs_target]))


def _without_blanks(source: Source, rows: Iterator[dialects.Row]) -> Iterator[dialects.Row]:
    path, remarks, follows_blank = source.path, source.remarks, False
    for number, cells, problem, unusable in rows:
        if len(cells) > limits.COLUMNS:
            limits.check_columns(f"{path}:{number}", len(cells))
        cells = [cell.strip() for cell in cells]
        if not (problem or any(cells)):
            follows_blank = True
            continue
        if follows_blank and not source.needs_target:  # Later results move up a line.
            remarks.note(f"{path} has blank rows, which are skipped and get no line of output.")
        follows_blank = False
        yield dialects.Row(number, cells, problem, unusable)


def _names_by_role(source: Source, sample: Sequence[dialects.Row], width: int) -> list[str]:
    """Returns names for the columns of a table with no header: "input", "target" and numbers."""
    cells = [row.cells for row in sample]
    fullest = max(cells[:10], key=lambda row: sum(map(bool, row)))
    shown = [*fullest, *[""] * width][:width]
    try:
        chosen = Chooser(source.path, shown, source.options, source.needs_target).by_position(cells)
    except columns.ColumnError:
        if not columns.templates_for(source.options, source.needs_target):
            raise
        return distinct_names([""] * max(row.width for row in sample))
    roles = dict(zip(chosen, SIDES, strict=True))
    return distinct_names([roles.get(index, "") for index in range(width)])
