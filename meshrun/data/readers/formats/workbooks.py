"""Opens one sheet of an Excel workbook as a table.

openpyxl reads the workbook and each cell. Its own streaming would hold all of the workbook's texts
and a little of each row, so here the texts lie on disk and each row's XML is dropped.
"""

import array
import contextlib
import datetime
import os
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

from meshrun.data.readers import archives, compression, limits
from meshrun.data.readers.formats import delimited
from meshrun.data.readers.formats.dialects import Row
from meshrun.data.readers.formats.table import Source, Table
from meshrun.errors import UsageError, suggest, summarize
from meshrun.io import console

_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_DAMAGE = (OSError, EOFError, LookupError, ValueError, TypeError, SyntaxError, zlib.error)


def open_table(source: Source) -> Table | None:
    path, scope = source.path, source.files
    file = scope.enter_context(compression.open_seekable(path))
    if not file.read(4).startswith(archives.MAGIC):
        raise UsageError(
            f"{path} is no .xlsx workbook, or has a password. Save it as .xlsx without one, or as "
            "CSV in UTF-8."
        )
    archive = scope.enter_context(archives.open_archive(path, file))
    spool = scope.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with _explain_damage(path):
        book = _Workbook(path, file, archive, spool)
    name = _choose_sheet(source, book)
    if name is None:
        return None
    return delimited.table_of(source, f"Excel, sheet {name!r}", book.rows(name), is_sheet=True)


def _choose_sheet(source: Source, book: "_Workbook") -> str | None:
    """Returns the sheet that --sheet names, or else the only visible one that has any cells."""
    listed, asked = console.listed(map(repr, book.sheets), 12), source.options.sheet
    if asked:
        if found := [name for name in book.sheets if name.lower() == asked.lower()]:
            return found[0]
        raise UsageError(
            f"{source.path} has no sheet {asked!r}.{suggest(asked, book.sheets)} It has {listed}."
        )
    filled = [name for name in book.visible if any(row.width for row in book.rows(name))]
    if len(filled) > 1:
        raise UsageError(f"{source.path} has the sheets {listed}. Name one with --sheet.")
    return filled[0] if filled else None


@contextlib.contextmanager
def _explain_damage(path: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like.
            yield
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(f"Reading {path} needs openpyxl. Run: pip install openpyxl") from error
    except _DAMAGE as error:
        raise UsageError(
            f"Cannot read {path} as a workbook: {summarize(error).rstrip('.')}. Save it again as "
            ".xlsx, or as CSV in UTF-8."
        ) from error


class _Workbook:
    def __init__(self, path: str, file: Any, archive: zipfile.ZipFile, spool: IO[bytes]) -> None:
        from openpyxl.reader.excel import ExcelReader  # Slow to import, and only this needs it.
        from openpyxl.styles.stylesheet import apply_stylesheet
        from openpyxl.xml.constants import SHARED_STRINGS

        reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(archive, reader.wb)  # Only a cell's style says that it is a date.
        self._path, self._archive, self._book = path, archive, reader.wb
        found = [one for one in reader.parser.find_sheets() if one[1].Type.endswith("worksheet")]
        self.sheets = {sheet.name: part.target for sheet, part in found}
        self.visible = [sheet.name for sheet, _ in found if sheet.state in (None, "visible")]
        texts = reader.package.find(SHARED_STRINGS)
        self._texts = _Texts(self._each(texts.PartName[1:], "si") if texts else iter(()), spool)

    def rows(self, sheet: str) -> Iterator[Row]:
        from openpyxl.worksheet._reader import WorkSheetParser

        book, elements = self._book, self._each(self.sheets[sheet], "row")
        dates = book.epoch, book._date_formats, book._timedelta_formats
        parser = WorkSheetParser(None, self._texts, True, *dates)
        while True:
            with _explain_damage(self._path):
                if (element := next(elements, None)) is None:
                    return
                number, cells = parser.parse_row(element)
            parser.row_dimensions.clear()
            yield _row(number, cells, element)

    def _each(self, part: str, tag: str) -> Iterator[ElementTree.Element]:
        """Yields each such element of a part, and then takes it out of the tree."""
        with self._archive.open(part) as stream:
            parser: Any = ElementTree.XMLPullParser(("start", "end"))
            parents, unyielded = [], 0
            while chunk := stream.read(2**16):
                if (unyielded := unyielded + len(chunk)) > limits.ROW_CHARACTERS:
                    raise limits.too_long(self._path, "a row")
                parser.feed(chunk)
                for event, element in parser.read_events():
                    if event == "start":
                        parents.append(element)
                        continue
                    parents.pop()
                    if element.tag == _MAIN + tag:
                        yield element
                        parents[-1].remove(element)
                        unyielded = 0
                    elif parents and element.tag == f"{_MAIN}sheetData":
                        return  # Links and merged cells follow.
            parser.close()


class _Texts:
    """A workbook's shared strings, by number."""

    def __init__(self, items: Iterator[ElementTree.Element], spool: IO[bytes]) -> None:
        self._spool, self._ends = spool, array.array("q", [0])
        for item in items:
            runs = [*item.findall(f"{_MAIN}t"), *item.findall(f"{_MAIN}r/{_MAIN}t")]
            size = spool.write("".join(run.text or "" for run in runs).encode())
            self._ends.append(self._ends[-1] + size)
        spool.flush()

    def __getitem__(self, number: int) -> str:
        start, end = self._ends[number], self._ends[number + 1]
        return os.pread(self._spool.fileno(), end - start, start).decode()


def _row(number: int, cells: list[dict[str, Any]], element: ElementTree.Element) -> Row:
    texts, unusable = {}, {}
    for cell, stored in zip(cells, element, strict=True):
        at, is_formula = cell["column"] - 1, stored.find(f"{_MAIN}f") is not None
        if cell["data_type"] == "e":
            unusable[at] = f"the error {cell['value']}"
        elif cell["value"] is None and is_formula and stored.get("t") != "str":
            unusable[at] = "a formula with no saved result"
        if cell["value"] is not None or at in unusable:
            texts[at] = "=" if cell["value"] is None else _text(cell["value"])
    width = max(texts, default=-1) + 1
    return Row(number, [texts.get(at, "") for at in range(width)], unusable=unusable)


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's own precision, beyond which it stores noise.
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value.date() if is_day else value)
