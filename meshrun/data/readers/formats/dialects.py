"""Splits a TSV or CSV file into rows of cells."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from meshrun.data.readers import limits
from meshrun.data.readers.columns.columns import ColumnError
from meshrun.data.readers.formats.table import Source
from meshrun.data.readers.lines import Line
from meshrun.errors import UsageError
from meshrun.settings.fields import TAB_SPELLINGS

_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_EXCELS_HINT = re.compile(r'"?sep=(.)"?')


class Row(NamedTuple):
    number: int  # Of its first line.
    cells: list[str]
    problem: str = ""
    unusable: Mapping[int, str] = {}  # By index, what a cell holds in place of a value.

    @property
    def width(self) -> int:
        """Returns the number of cells, without empty ones at the end."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


def read_rows(source: Source) -> tuple[str, Iterator[Row]]:
    """Returns the file's dialect in words, and its rows."""
    options, lines = source.options, source.lines
    filled = (line for line in lines() if line.text.strip())
    sample = limits.sample_of(filled, lambda line: len(line.text))
    hint = _EXCELS_HINT.fullmatch(sample[0].text) if sample else None

    def body() -> Iterator[Line]:
        return itertools.dropwhile(lambda line: hint and line.text in ("", hint[0]), lines())

    given = "\t" if options.delimiter in TAB_SPELLINGS else options.delimiter
    delimiter = given or (hint and hint[1]) or _delimiter(source, sample)
    if delimiter is None:
        rows = _quoted_rows(body(), ",")
        return "CSV", (row if len(row.cells) == 1 else _as_one_cell(used) for row, used in rows)
    is_quoted = options.quoting == "yes"
    if options.quoting == "auto":
        is_quoted = delimiter != "\t" or _tabs_are_quoted(source, body)
    usual = {"\t": "TSV, quoted" if is_quoted else "TSV", ",": "CSV"}
    form = usual.get(delimiter, f"CSV with {_NAMES.get(delimiter, repr(delimiter))}")
    if is_quoted:
        return form, (row for row, _ in _quoted_rows(body(), delimiter))
    return form, (Row(line.number, line.text.split(delimiter)) for line in body())


def _as_one_cell(lines: list[Line]) -> Row:
    return Row(lines[0].number, ["\n".join(line.text for line in lines)])


def _delimiter(source: Source, sample: list[Line]) -> str | None:
    """Returns the delimiter, or None for a CSV file of one column, whose commas are text."""
    path, is_csv = source.path, source.has_suffix(".csv")
    may_be_one_column = not source.needs_target
    if not sample or (not is_csv and any("\t" in line.text for line in sample)):
        return "\t"
    text = "\n".join(line.text for line in sample)
    if re.match(r"\s*<(!doctype html|html)\b[^,;\t]*$", sample[0].text[:500], re.IGNORECASE):
        raise UsageError(f"{path} is a web page, not a table. Download the raw file.")
    widths = {mark: _widths(sample, mark) for mark in _NAMES if mark in text}
    least = 0.5 if is_csv else 0.9
    splitting = [m for m, each in widths.items() if sum(w > 1 for w in each) >= least * len(each)]
    # Prose puts a space after each mark, and a program that writes a table does not.
    written = [mark for mark in splitting if re.search(f"[{mark}](?! )", text)]
    if may_be_one_column and not written:
        if not is_csv:
            return "\t"
        if widths.get(",", [1])[0] == 1:
            return None
    candidates = written or [mark for mark in splitting if is_csv or mark != ","]
    if not is_csv and (not candidates or (may_be_one_column and candidates == [","])):
        fix = "If each line is one input, name it .txt."
        if not may_be_one_column:
            fix = "For plain text, use --objective=span_corruption."
        raise ColumnError(
            f"{path}:1: no tab between input and target. If something else separates them, give "
            f"it as --delimiter. {fix}"
        )
    if len(candidates) > 1 and not re.search(r"\D,|,\D", text):  # Those are decimal commas.
        candidates = [mark for mark in candidates if mark != ","]
    alike = {mark: collections.Counter(widths[mark]).most_common(1)[0][1] for mark in candidates}
    best, *rivals = [mark for mark in alike if alike[mark] == max(alike.values())] or [","]
    if rivals:
        raise UsageError(
            f"{path} has both {_NAMES[best]} and {_NAMES[rivals[0]]} in its rows. Say which "
            f"separate its columns, as in --delimiter='{best.replace(chr(9), 'tab')}'."
        )
    return best


def _widths(sample: list[Line], delimiter: str) -> list[int]:
    widths = []
    for row, used in _quoted_rows(sample, delimiter):
        if not (row.problem and used[-1] is sample[-1]):  # The sample may end inside a cell.
            widths.append(row.width if len(row.cells) <= limits.COLUMNS else len(row.cells))
    return widths or [0]


def _quoted_rows(lines: Iterable[Line], delimiter: str) -> Iterator[tuple[Row, list[Line]]]:
    """Yields each row by the rules of CSV, with the lines that it was made from."""
    rest = iter(lines)
    used: list[Line] = []
    characters = 0

    def next_text() -> str:
        nonlocal characters
        if len(used) >= limits.ROW_LINES or characters > limits.ROW_CHARACTERS:
            most = f"{limits.ROW_LINES:,} lines and {limits.ROW_CHARACTERS:,} characters"
            raise csv.Error(f"a row may have {most}")
        used.append(next(rest))
        characters += len(used[-1].text)
        return used[-1].text + "\n"

    csv.field_size_limit(limits.ROW_CHARACTERS)
    skips_spaces = not delimiter.isspace()
    reader = csv.reader(
        iter(next_text, None), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces
    )
    while True:
        try:
            cells, problem = next(reader), ""
        except StopIteration:
            return
        except csv.Error as error:
            cells, problem = [], f"a quotation mark is unclosed or out of place ({error})"
            if len(used) > 1:
                problem += f", which takes in the lines up to {used[-1].number}"
        yield Row(used[0].number, cells, problem), used
        used, characters = [], 0


def _tabs_are_quoted(source: Source, lines: Callable[[], Iterator[Line]]) -> bool:
    """Whether a spreadsheet quoted a TSV's cells. Otherwise quotation marks are text."""
    if not any('"' in line.text for line in itertools.islice(lines(), source.most_rows)):
        return False
    cell = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*)'
    well_quoted = re.compile(rf"{cell}(?:\t{cell})*+")
    all_text_quoted, starts_quoted = True, None
    needed_quotes, first_quoted, doubtful = False, 0, 0
    for row, used in itertools.islice(_quoted_rows(lines(), "\t"), source.most_rows):
        raw = "\n".join(line.text for line in used)
        if not raw.strip():
            continue
        bare = [text for text in raw.split("\t") if text not in ("", f'"{text[1:-1]}"')]
        starts_quoted = not bare if starts_quoted is None else starts_quoted
        # R, and Python's QUOTE_NONNUMERIC, leave numbers bare.
        all_text_quoted &= all(re.fullmatch(r"[-+.\deE]+", text) for text in bare)
        if '"' not in raw and not row.problem:
            continue
        first_quoted = first_quoted or row.number
        reads_as_plain = all("\t" in line.text for line in used)
        if row.problem or not well_quoted.fullmatch(raw) or (reads_as_plain and len(row.cells) < 2):
            needed_quotes = all_text_quoted = False
            doubtful = row.number if starts_quoted else 0
            break
        if reads_as_plain and len(used) > 1:
            all_text_quoted, doubtful = False, doubtful or row.number
        elif any(re.search(r'["\t\n]', text) for text in row.cells):
            needed_quotes = True
        elif any(re.fullmatch('"[^,;]*[,;].*"', text) for text in raw.split("\t")):
            doubtful = doubtful or row.number  # Excel quotes such a cell too.
    is_quoted = needed_quotes or (all_text_quoted and bool(starts_quoted))
    if (doubtful or all_text_quoted) and not is_quoted:
        source.options.doubt(
            f"{source.path}:{doubtful or first_quoted} has quotation marks that could be text or "
            "CSV's quoting. Give --quoting=no to keep them, or --quoting=yes if a program added "
            "them."
        )
    return is_quoted
