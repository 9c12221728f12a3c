"""The table of file formats. Every decision that depends on a file's name is made from it.

To add a format, write a function that opens a `Source` as a `Table`, and add a row to `FORMATS`.
"""

from collections.abc import Callable
from typing import NamedTuple

from meshrun.data.readers import archives
from meshrun.data.readers.formats import columnar, delimited, json_files, workbooks
from meshrun.data.readers.formats.table import Source, Table, plain_name


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # In lower case, with their dots.
    open: Callable[[Source], Table | None]  # Returns None for a file with no rows.
    rare_suffixes: tuple[str, ...] = ()  # These are not looked for in a data set's folder.
    is_binary: bool = False  # It has no lines, and no compression or shard number after its suffix.
    is_delimited: bool = False  # It is lines of cells, which may be quoted.
    may_be_prose: bool = False  # Pre-training reads whole lines, unless a flag names a column.


TSV = Format("TSV", (".tsv",), delimited.open_table, is_delimited=True, may_be_prose=True)
FORMATS = [
    TSV,
    Format("CSV", (".csv",), delimited.open_table, is_delimited=True),
    Format("JSON", (".jsonl", ".ndjson", ".json"), json_files.open_table),
    Format(
        "Parquet", (".parquet",), columnar.open_parquet, (".pq", ".parquet.gzip"), is_binary=True
    ),
    Format("Arrow", (".arrow",), columnar.open_arrow, (".arrows", ".feather"), is_binary=True),
    Format("Excel", (), workbooks.open_table, (".xlsx", ".xlsm"), is_binary=True),
]


def of(path: str) -> Format:
    """Returns the format that a file's name shows. Any other table is read as TSV."""
    return _named_by(path) or TSV


def has_table_name(path: str) -> bool:
    return _named_by(path) is not None


def _named_by(path: str) -> Format | None:
    path = archives.name_of_data(path)
    for one in FORMATS:
        name = path.lower() if one.is_binary else plain_name(path)
        if name.endswith((*one.suffixes, *one.rare_suffixes)):
            return one
    return None
