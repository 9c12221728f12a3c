"""The one reader of examples: for training, validation, predict, score, eval and `meshrun data`."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun.data.readers import limits, line_records, parallel
from meshrun.data.readers.columns import column_choice, column_names, columns, known_shapes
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
from meshrun.io import console, storage


class ExampleReader:
    """Reads files as examples, and keeps remarks on how it read them."""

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

    def pairs(self, path: str) -> Iterator[tuple[str, str]]:
        return ((record.input, record.target) for record in self.records(path, whole_rows=False))

    def records(self, path: str, whole_rows: bool = True) -> Iterator[Record]:
        """Returns a table's rows. Without `whole_rows`, they may lack the unused columns."""
        if not self._needs_target:
            return self._records(path, whole_rows, needs_target=False)
        if folder := self._teachers_folders.get(storage.absolute(path)):
            return self._with_teachers_targets(path, whole_rows, folder)
        if targets := self._target_files.get(storage.absolute(path)):
            return self._with_target_files(path, targets)
        return self._records(path, whole_rows, needs_target=True)

    def with_gaps(self, path: str, whole_rows: bool = False) -> Iterator[Record]:
        """Returns the rows for a run with a teacher, in which a target may be `NO_TARGET`."""
        if targets := self._target_files.get(storage.absolute(path)):
            return self._with_target_files(path, targets, allows_gaps=True)
        if not self._has_inputs_alone(path):
            return self._records(path, whole_rows, needs_target=True, allows_gaps=True)
        inputs = (one for one in self._inputs(path) if not line_records.is_blank(one))
        return map(functools.partial(_as_gap, path), inputs)

    @functools.cached_property
    def _target_files(self) -> dict[str, list[str]]:
        return parallel.target_files(self.options)

    @functools.cached_property
    def _teachers_folders(self) -> dict[str, str]:
        return parallel.teachers_folders(self.options)

    def _inputs(self, path: str) -> Iterator[Record]:
        if formats.has_table_name(path) or self.options.input_column:
            return self._records(path, whole_rows=True, needs_target=False)
        lines = line_records.read(path, self.lines(path), self.options, self.remarks)
        return (
            one._replace(input=one.input.strip()) if type(one.input) is str else one
            for one in lines
        )

    def _with_target_files(
        self, path: str, targets: Sequence[str], allows_gaps: bool = False
    ) -> Iterator[Record]:
        whole = copy.copy(self)  # Rows that were skipped or cut off could not be aligned.
        whole._most_rows = None
        whole.options = dataclasses.replace(self.options, skip_bad_rows=False)
        make = line_records.target_maker(targets, self.options, self.remarks)
        sides = [
            (one, (Record("", "", {"target": line.text}) for line in whole.lines(one)))
            for one in targets
        ]
        rows = parallel.aligned([(path, whole._inputs(path)), *sides], line_records.is_blank)
        self.remarks.say(f"Reading the targets from {console.listed(targets)}, one on each line.")
        for number, (record, *others) in enumerate(self._first_rows(rows), 1):
            texts = [one.columns["target"].strip() for one in others]
            if line_records.is_blank(record) and not any(texts):
                continue
            row = {"target": list(filter(None, texts)) or ""}
            try:
                target = NO_TARGET if allows_gaps and not any(texts) else make.target(row)
            except BadRowError as error:
                self._skip_or_stop(targets[0], number, error)
                continue
            if line_records.is_blank(record) or not (target or allows_gaps):
                self._note_empty_text(path)
            shown = {"target": texts if len(texts) > 1 else texts[0]}
            yield Record(record.input, target, record.columns | shown)

    def _with_teachers_targets(self, path: str, whole_rows: bool, folder: str) -> Iterator[Record]:
        written = parallel.teachers_targets(folder)
        for record in self.with_gaps(path, whole_rows):
            if record.target is not NO_TARGET:
                yield record
            elif (text := next(written, NO_TARGET)) is NO_TARGET:
                raise UsageError(f"{folder} lacks some of the teacher's targets. Delete it.")
            elif text is not None:
                self.remarks.say(f"Inputs of {path} that have no target get the teacher's.")
                yield record._replace(target=text)

    def _has_inputs_alone(self, path: str) -> bool:
        is_table = formats.has_table_name(path) or self.options.input_column
        if self.options.target_column or self.options.delimiter == "":
            return not self.options.target_column
        try:
            with self._open(path, needs_target=not is_table, whole_rows=False) as table:
                if table is None or not (is_table and table.names):
                    return False
                sides = column_choice.Chooser(path, table.names, self.options, False).sides()[0]
        except ColumnError:  # As for lines with no tab.
            return not is_table
        used = {field.column for field in sides[0].fields.values()}
        rest = [name for name in table.every_name if name not in used]
        return all(table.is_named and column_names.is_bookkeeping(name) for name in rest)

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


def _as_gap(path: str, record: Record) -> Record:
    """Marks a row of a file that began without targets, and stops at one that has one after all."""
    for name, value in record.columns.items():
        if (
            value
            and column_names.suggests(name, "target")
            and str(value).strip() not in record.input
        ):
            raise UsageError(
                f'Later rows of {path} have {name!r}, which the first lack. Add "{name}": null '
                "to the first row."
            )
    return record._replace(target=NO_TARGET)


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
