"""Turns a table's rows into examples: chooses its columns, and skips or stops at bad rows."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun.data.readers import limits
from meshrun.data.readers.columns import column_choice, columns, known_shapes
from meshrun.data.readers.columns.class_names import ClassNames
from meshrun.data.readers.columns.columns import BadRowError, ColumnError, Sample, Side
from meshrun.data.readers.columns.example_maker import ExampleMaker
from meshrun.data.readers.formats import chats, formats, nested
from meshrun.data.readers.formats.table import Place, Source, Table
from meshrun.data.readers.lines import Line, read_lines, refuse_long
from meshrun.data.readers.read_options import SIDES, ReadOptions
from meshrun.data.readers.record import NO_TARGET, Record
from meshrun.data.readers.remarks import Remark, Remarks
from meshrun.errors import UsageError
from meshrun.io import console


class TableReader:
    """Reads one file's rows as examples, and keeps remarks on how it read them."""

    def __init__(
        self, options: ReadOptions, most_rows: int | None = None, needs_target: bool = True
    ) -> None:
        self.options = options
        self._needs_target, self._most_rows = needs_target, most_rows
        self._first_bad_row = ""
        self.remarks = Remarks()
        self.skipped = 0
        self.is_cut_short = False  # By `most_rows`.

    @property
    def skipped_rows(self) -> str:
        """Returns a sentence about the bad rows that were skipped, or "" if there were none."""
        count = console.counted(self.skipped, "bad row")
        return f"Skipped {count}, starting with {self._first_bad_row}." if self.skipped else ""

    @property
    def notes(self) -> list[Remark]:
        return self.remarks.merged() + ([Remark(True, self.skipped_rows)] if self.skipped else [])

    def texts(self, path: str) -> Iterator[tuple[str]]:
        """Returns plain text: each line, or each row's input if the file is read as a table."""
        options, remarks = self.options, self.remarks
        remarks.path = path
        if options.target_template or options.labels:
            remarks.note(
                "Plain text has no targets, so --target_template and --labels do not apply."
            )
        is_asked = options.input_column or (options.input_template and formats.has_table_name(path))
        form = formats.of(path)
        if is_asked or form.is_binary or not (form.may_be_prose or options.lenient_reading):
            records = self._records(path, whole_rows=False, needs_target=False)
            return ((record.input,) for record in records if record.input)
        remarks.say(f"Reading {path} as plain text, a line at a time.")
        if options.input_template:
            remarks.note(f"{path} is plain text, to which the input template does not apply.")
        return ((line.text.strip(),) for line in self.lines(path) if line.text.strip())

    def check_has_one_text(self, path: str) -> None:
        """Stops at a table with a second text, which is not taken for a target to leave out."""
        next(self._records(path, whole_rows=False, needs_target=False), None)

    def maker_for(self, source: str, sample: Sample, classes: ClassNames) -> ExampleMaker:
        """Returns the maker of examples for rows from no file. The first row has their names."""
        sides = self._choose_sides(source, list(sample[0]), sample, self._needs_target)
        return ExampleMaker(sides, self.options.labels, classes, self.remarks)

    def known_templates(self, path: str) -> dict[str, str]:
        """Returns the templates by side, if the file's rows have a well-known shape."""
        with self._open(path, needs_target=True, whole_rows=False) as table:
            if table is None or not table.is_named:
                return {}
        return known_shapes.templates_of(table.every_name, table.sample, self.options)

    def _records(
        self, path: str, whole_rows: bool, needs_target: bool, allows_gaps: bool = False
    ) -> Iterator[Record]:
        self.remarks.path = path
        with self._open(path, needs_target, whole_rows) as table:
            if table is None:
                return
            if allows_gaps and table.is_named:  # The first object may be one without a target.
                table = table._replace(names=table.every_name)
            make = self._maker(path, table, needs_target) if table.names else None
            needed = [name for name in make.columns if name in table.names] if make else []
            for place, row in self._first_rows(table.rows(needed)):
                try:
                    if isinstance(row, BadRowError):
                        raise row
                    make = make or self.maker_for(path, [row], {})
                    is_gap = allows_gaps and make.lacks_target(row)
                    record = Record(*((make.input(row), NO_TARGET) if is_gap else make(row)), row)
                    longest = max(len(record.input), len(record.target))
                    if longest > limits.TEXT_CHARACTERS and not self.options.lenient_reading:
                        problem = f"the text {limits.TOO_LONG}"
                        raise BadRowError(problem, "Split it into several rows")
                except BadRowError as error:
                    self._skip_or_stop(path, place, error)
                    continue
                if needs_target and not (record.input and (record.target or is_gap)):
                    self._note_empty_text(path)
                yield record

    def _note_empty_text(self, path: str) -> None:
        self.remarks.note(
            f"{path} has rows with an empty input or target. They are kept, so remove any that "
            "are mistakes."
        )

    @contextlib.contextmanager
    def _open(self, path: str, needs_target: bool, whole_rows: bool) -> Iterator[Table | None]:
        options, most = self.options, self._most_rows
        with contextlib.ExitStack() as files:
            source = Source(path, options, self.remarks, files, needs_target, whole_rows, most)
            yield as_examples(formats.of(path).open(source), options, needs_target)

    def lines(self, path: str) -> Iterator[Line]:
        lines = read_lines(path, self.options.encoding, self.remarks.note)
        return self._first_rows(lines if self.options.lenient_reading else refuse_long(path, lines))

    def _first_rows(self, items: Iterator[Any]) -> Iterator[Any]:
        yield from itertools.islice(items, self._most_rows)
        self.is_cut_short |= next(items, None) is not None

    def _choose_sides(
        self, source: str, names: Sequence[str], sample: Sample, needs_target: bool
    ) -> list[Side]:
        """Returns the sides. Stops if no flag names the input and a column of text goes unused."""
        sides, spare = column_choice.Chooser(source, names, self.options, needs_target).sides()
        if self.options.says_what_is("input"):
            return sides
        used = [field.column for side in sides for field in side.fields.values()]
        if needs_target == self._needs_target:  # Plain text has no target to spare.
            used += spare
        every = list(dict.fromkeys(itertools.chain(names, *sample)))
        if unused := column_choice.unused_text(every, sample, used):
            known = known_shapes.templates_of(every, sample, self.options).get("input")
            template = known or column_choice.template_with(every, [used[0], *unused[:8]])
            self.options.doubt(
                f"{source} has text in {columns.listed(unused)}, which the model would not see. To "
                f"use it, give --input_template {shlex.quote(template)}; to leave it out, give "
                f"--input_column {shlex.quote(used[0])}."
            )
        return sides

    def _maker(self, path: str, table: Table, needs_target: bool) -> ExampleMaker:
        try:
            sample = table.sample if table.is_named else []
            sides = self._choose_sides(path, table.names, sample, needs_target)
        except ColumnError as error:
            hint = column_choice.nested_hint(table.sample[0]) if table.sample else ""
            raise ColumnError(f"{error}{hint}") from error
        self.remarks.say(_description(path, table, sides))
        for note in self.options.notes(needs_target):
            self.remarks.say(note)
        return ExampleMaker(sides, self.options.labels, table.classes, self.remarks)

    def _skip_or_stop(self, path: str, place: Place, error: BadRowError) -> None:
        where = f"{path}:{place}" if isinstance(place, int) else f"{path}, {place}"
        if not self.options.skip_bad_rows:
            raise UsageError(f"{where}: {error.problem}. {error.fix}, or use --skip_bad_rows.")
        self.skipped += 1
        self._first_bad_row = self._first_bad_row or f"{where} ({error.problem})"


def as_examples(table: Table | None, options: ReadOptions, needs_target: bool) -> Table | None:
    """Returns the table with a row for each example, if it has chats or nested records."""
    table = table and chats.as_pairs(table, options, needs_target)
    return table and nested.flatten(table, options, needs_target)


def _description(path: str, table: Table, sides: Sequence[Side]) -> str:
    names = table.every_name

    def shown(name: str) -> str:
        return console.quoted(name, 30) if table.is_named else f"column {names.index(name) + 1}"

    def field(one: columns.Field) -> str:
        return shown(one.column) if not one.steps else console.quoted(str(one), 60)

    used = {one.column for side in sides for one in side.fields.values()}
    parts = [
        f"{name} {' and '.join(field(f) for f in side.fields.values() if f.column in names)}"
        for name, side in zip(SIDES, sides, strict=False)
    ]
    left_out = console.listed([shown(name) for name in names if name not in used])
    rest = f"; left out {left_out}" if left_out else ""
    return f"Reading {path} as {table.form}: {', '.join(parts)}{rest}."
