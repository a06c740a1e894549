"""Tells the totals and the notes of a table from its rows. In doubt it is a row, since nothing may be lost."""

import re
from collections import defaultdict
from typing import Any

from infer.jobs.formats.workbook.sheets import SheetRow

_LABEL = re.compile(
    r"\s*((grand |sub-?)?total[es]?|totaal|sum|summe|gesamt|ergebnis|average|mean|count)\s*:?\s*", re.IGNORECASE
)
_ROUNDING = 0.05  # of a figure that was typed or pasted


class Totals:
    def __init__(self, prompt_columns: list[int]) -> None:
        self._prompt_columns = prompt_columns
        self._last: SheetRow | None = None
        self._rows = 0
        self._sums: defaultdict[int, float] = defaultdict(float)

    def add(self, row: SheetRow) -> None:
        """Takes note of one of the table's own rows."""
        self._last = row
        self._rows += 1
        for column, value in row.values.items():
            if _is_number(value):
                self._sums[column] += value

    def is_total(self, row: SheetRow) -> bool:
        """By its formulas, so it may stand anywhere. One that the row above has too is only how its column is made."""
        if self._last is None or not (sums := _sums_in(row) - _sums_in(self._last)):
            return False
        others = {column: value for column, value in row.values.items() if column not in sums}
        is_bare = any(map(_is_label, others.values())) or all(type(value) is str for value in others.values())
        return is_bare and not self._has_text_for_a_prompt(others)

    def looks_like_total(self, row: SheetRow) -> bool:
        """By its first word. That may be a firm's name or a term to define, so in a prompt it needs a figure too."""
        first = min(row.values)
        if not _is_label(row.values[first]) or self._has_text_for_a_prompt(row.values):
            return False
        lacks_a_cell = not all(column in row.values for column in self._prompt_columns)
        return lacks_a_cell and (first not in self._prompt_columns or self._adds_up(row))

    def looks_like_note(self, row: SheetRow) -> bool:
        """Some words alone in their row, of which no prompt would be made."""
        (column, value), *others = row.values.items()
        has_no_prompt = bool(self._prompt_columns) and column not in self._prompt_columns
        return has_no_prompt and not others and type(value) is str and " " in value.strip()

    def _has_text_for_a_prompt(self, values: dict[int, Any]) -> bool:
        return any(type(cell) is str and not _is_label(cell) for cell in map(values.get, self._prompt_columns))

    def _adds_up(self, row: SheetRow) -> bool:
        """Whether it has the sum or the mean of a column above it, or the number of rows."""
        return self._rows > 1 and any(
            abs(value - figure) <= _ROUNDING
            for column, value in row.values.items()
            if _is_number(value)
            for figure in (self._sums[column], self._sums[column] / self._rows, self._rows)
        )


def _sums_in(row: SheetRow) -> set[int]:
    return {column for column, mark in row.marks.items() if mark.is_total}


def _is_label(value: Any) -> bool:
    return type(value) is str and bool(_LABEL.fullmatch(value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
