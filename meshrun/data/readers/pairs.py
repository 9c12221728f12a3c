"""The one reader of examples: for training, validation, predict, score, eval and `meshrun data`."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from meshrun.data.readers import line_records, parallel
from meshrun.data.readers.columns import column_choice, column_names
from meshrun.data.readers.columns.columns import BadRowError, ColumnError
from meshrun.data.readers.formats import formats
from meshrun.data.readers.record import NO_TARGET, Record
from meshrun.data.readers.table_reader import TableReader
from meshrun.errors import UsageError
from meshrun.io import console, storage


class ExampleReader(TableReader):
    """Also takes targets from a file of their own, or from those that a teacher has written."""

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
