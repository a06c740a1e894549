"""How wide the rows are and how long their cells, as far as records keep them. A spreadsheet has limits for both."""

from collections.abc import Sequence
from functools import lru_cache

from infer.jobs.core import json_values
from infer.jobs.core.column_names import Columns, folded
from infer.jobs.formats.interface import where
from infer.jobs.formats.sheet_cells import is_too_long
from infer.jobs.formats.table import EXCEL


class RowSizes:
    def __init__(self, keep: Sequence[str] = ()) -> None:
        self.rows = 0
        self.columns: dict[str, None] = {}
        self.long_cells: dict[str, str] = {}  # for each column that has a cell too long for a sheet, the first such row
        self._keeps_all, wanted = not keep, set(map(folded, keep))
        self._is_kept = lru_cache(1024)(lambda name: folded(name) in wanted)

    def add(self, columns: Columns, size: int, file: str, place: int) -> None:
        """`size` is that of the row's JSON, which is longer than any of its cells."""
        self.rows += 1
        if not self._keeps_all:
            columns = {name: value for name, value in columns.items() if self._is_kept(name)}
        if not columns.keys() <= self.columns.keys() and len(self.columns) <= EXCEL.columns:
            self.columns |= dict.fromkeys(columns)
        for name in (name for name in columns if name not in self.long_cells) if size > EXCEL.cell else ():
            value = columns[name]
            if is_too_long(value if isinstance(value, str) else json_values.dumps(value).decode()):
                self.long_cells[name] = where(file, place)
