"""What a file's name says of its format."""

import re

from meshrun.data.readers import compression
from meshrun.data.readers.formats import columnar

_WRAPPING = re.compile(rf"(-\d+-of-\d+|{compression.ENDING})+$")  # Of shards and of compression.


def ending(path: str) -> str:
    return _WRAPPING.sub("", path.lower()).rpartition(".")[2]


def is_json(path: str) -> bool:
    return ending(path) in ("jsonl", "ndjson", "json")


def is_delimited(path: str) -> bool:
    """Whether, as a table, it is lines of cells."""
    return not (is_json(path) or columnar.is_columnar(path))


def has_table_name(path: str) -> bool:
    return ending(path) in ("tsv", "csv") or not is_delimited(path)
