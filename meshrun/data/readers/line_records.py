"""Files with no columns, in which each line is one input or one target."""

from collections.abc import Iterator, Sequence

from meshrun.data.readers import read_options, text_lines
from meshrun.data.readers.columns.columns import Field, Side
from meshrun.data.readers.columns.example_maker import ExampleMaker
from meshrun.data.readers.formats import formats, json_files
from meshrun.data.readers.lines import Line
from meshrun.data.readers.read_options import ReadOptions
from meshrun.data.readers.record import Record
from meshrun.data.readers.remarks import Remarks
from meshrun.errors import UsageError


def read(
    path: str, lines: Iterator[Line], options: ReadOptions, remarks: Remarks
) -> Iterator[Record]:
    """Yields each line as an input, made by the template if there is one."""
    template, name = options.template("input"), input_field(path, options)
    remarks.path = place = place_of(path)
    remarks.say(f"Reading {place} as one input on each line.")
    for note in options.notes(with_target=False):
        remarks.say(note)
    for number, text in lines:
        is_json = number == 1 and json_files.looks_like_json_lines(text)
        if (is_json or (number == 1 and "\t" in text.strip())) and options.delimiter is None:
            what, ending = ("looks like JSON", "jsonl") if is_json else ("has a tab", "tsv")
            options.doubt(
                f"The first line of {place} {what}. To read one column, name a .{ending} file, "
                "or a file and its --input_column; if each line is one input, give "
                "--delimiter=''."
            )
        yield Record(template.fill({name: text.strip()}) if template else text, "", {name: text})


def input_field(path: str, options: ReadOptions) -> str:
    """Returns what the template calls a line, and stops if it needs several columns."""
    fix = "Give a table that has them, such as a .csv or .jsonl file."
    line = f"a line of {place_of(path)}"
    return read_options.field_of_whole_text(options, "input", line, fix) or "input"


def target_maker(paths: Sequence[str], options: ReadOptions, remarks: Remarks) -> ExampleMaker:
    """Returns what applies the target's template and labels to a row with a "target"."""
    for path in paths:
        if not formats.of(path).is_delimited:
            raise UsageError(
                f"{path} is {formats.of(path).name}, and a file of targets has one on each line. "
                "Save them as plain text, or in one table with their inputs."
            )
    fix = "Put the inputs and the targets in one table."
    name = read_options.field_of_whole_text(options, "target", f"a line of {paths[0]}", fix)
    template, side = options.template("target"), Side.of_column("target")
    if template and name:
        side = Side(template, {name: Field("target")})
    for note in options.notes(with_target=True):
        remarks.say(note)
    return ExampleMaker([Side.of_column("input"), side], options.labels, {}, remarks)


def is_blank(record: Record) -> bool:
    return not any(str(value or "").strip() for value in record.columns.values())


def place_of(path: str) -> str:
    return "standard input" if path == text_lines.STANDARD_INPUT else path
