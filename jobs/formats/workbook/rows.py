"""Makes the job's rows of those below a sheet's header."""

import json
from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from infer.jobs.core.column_names import folded
from infer.jobs.formats import parquet_types
from infer.jobs.formats.headers import ColumnNames
from infer.jobs.formats.interface import LONGEST_ROW, TOO_LONG, InputFile, RawRow, bad_row
from infer.jobs.formats.workbook.cells import as_json, column_type
from infer.jobs.formats.workbook.sheets import Sheet, SheetRow
from infer.jobs.formats.workbook.tables import Header
from infer.jobs.formats.workbook.totals import Totals

_HOLDS_TOTALS = "holds totals, and is passed over"
_COMPUTE = "Open the workbook in a spreadsheet program, have it recalculate, and save it"
# The standard library's, because orjson's spelling of floats differs between its releases.
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=as_json).encode


class SheetTable:
    def __init__(self, file: InputFile, sheet: Sheet, header: Header) -> None:
        self._file, self._sheet, self._header = file, sheet, header
        self._name = f"{file.name} sheet {sheet.name!r}"
        self._names = ColumnNames(self._name, "row", header.row, header.cells)
        wanted = set(map(folded, file.prompt_columns))
        self._named = [column for column, name in enumerate(header.cells) if name]
        self._prompt_columns = [column for column in self._named if folded(header.cells[column]) in wanted]
        self._totals = Totals(self._prompt_columns)
        self._kinds: defaultdict[int, set[type]] = defaultdict(set)  # of each column's values
        self._told: set[str] = set()

    def rows(self) -> Iterator[RawRow]:
        header = self._header
        if header.titles:
            self._file.tell(f"{self._name}: the header is row {header.row}, and what stands above it is passed over")
        if hidden := [rows for rows in self._sheet.markup.hidden if rows.start >= header.row]:
            self._file.tell(
                f"{self._name} has rows that are hidden or filtered out, {sum(map(len, hidden)):,} in all, and the "
                f"first is row {hidden[0].start + 1}. They run like the others"
            )
        last = self._end_of_header()
        footer: list[tuple[SheetRow, str]] = []  # rows after all, if the table goes on below them
        for row in self._sheet.rows():
            if row.number <= last or self._is_skipped(row):
                continue
            if self._totals.looks_like_total(row):
                footer.append((row, _HOLDS_TOTALS))
            elif row.number > last + 1 and self._totals.looks_like_note(row):
                footer.append((row, "is taken for a note, and is passed over"))
            else:
                yield from (self._raw_row(each) for each, _ in footer)
                yield self._raw_row(row)
                self._totals.add(row)
                footer, last = [], row.number
        for row, what in footer:
            self._tell_once(row, what)

    def column_types(self) -> str:
        """Of the rows so far."""
        types = {self._names.at(column): column_type(kinds) for column, kinds in sorted(self._kinds.items())}
        return parquet_types.serialize(pa.schema([each for each in types.items() if each[1]]), frozenset())

    def _end_of_header(self) -> int:
        """Its last row, which is a later one where the name of the prompt's column is merged with cells below it."""
        names = [(self._header.row - 1, column) for column in self._prompt_columns]
        return max(
            (last[0] + 1 for first, last in self._sheet.markup.merged if first in names), default=self._header.row
        )

    def _is_skipped(self, row: SheetRow) -> bool:
        first = self._named[0]
        if row.values.keys().isdisjoint(self._named):
            self._tell_once(row, "has nothing in the table's columns, and is passed over")
        elif self._totals.is_total(row):
            self._tell_once(row, _HOLDS_TOTALS)
        elif str(row.values.get(first)).strip() in self._names.given and self._repeats_header(row):
            self._tell_once(row, "repeats the header, and is passed over")
        else:
            return False
        return True

    def _repeats_header(self, row: SheetRow) -> bool:
        return len(self._named) > 1 and self._names.are_repeated_by(row.texts(), row.number)

    def _raw_row(self, row: SheetRow) -> RawRow:
        width, name_of = len(self._header.cells), self._names.at
        columns = self._names.row(map(row.values.get, range(width)))
        columns |= {name_of(column): row.values[column] for column in sorted(row.values) if column >= width}
        data = _encode(columns).encode()
        if len(data) > LONGEST_ROW:
            return bad_row(row.number, data, TOO_LONG)
        for column, value in row.values.items():
            self._kinds[column].add(type(value))
        faults = {name_of(column): f"holds the error {row.values[column]}. Mend it" for column in row.errors}
        for column, mark in row.marks.items():
            if mark.uncomputed:
                faults[name_of(column)] = f"is a formula that was saved without its result. {_COMPUTE}"
                self._tell_once(row, f"has a formula with no result, which is kept as text. {_COMPUTE}")
        shown = (column for column, mark in row.marks.items() if mark.is_percentage)
        percentages = tuple(name_of(column) for column in shown if type(row.values.get(column)) in (int, float))
        return RawRow(row.number, data, untyped=True, faults=faults or None, percentages=percentages)

    def _tell_once(self, row: SheetRow, what: str) -> None:
        if what not in self._told:
            self._told.add(what)
            self._file.tell(f"{self._name} row {row.number} {what}. Later such rows are not listed")
