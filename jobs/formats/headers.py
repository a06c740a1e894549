"""What a table's header means, in CSV and in a sheet alike: which row it is, and what its columns are called."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from infer.engine.core.errors import Refusal
from infer.jobs.core.column_names import folded

ROWS_SEARCHED = 100


def count_named(wanted: Iterable[str], cells: Iterable[str]) -> int:
    return len(set(map(folded, wanted)).intersection(map(folded, cells)))


def is_title(opening: str, filled: int, header_filled: int) -> bool:
    """Whether a row that opens so, with so many cells filled, is plainly no header of the row below it."""
    return opening.startswith("#") or filled < max(2, header_filled)


def lacks_column(table: str, wanted: Iterable[str]) -> str:
    return f"{table} has no column {' or '.join(f'`{name}`' for name in wanted)}"


def listed(cells: list[str]) -> str:
    return ", ".join(cell[:40] for cell in cells[:30])


class ColumnNames:
    """The header has these `cells`, without outer blanks, and is that `number` of `place`: a "line" or a "row"."""

    def __init__(self, table: str, place: str, number: int, cells: list[str]) -> None:
        for name, count in Counter(filter(None, cells)).items():
            if count > 1:
                raise Refusal(f"{table} has {count} columns named {name!r}. Give each a name of its own")
        self._table, self._place, self._number, self._cells = table, place, number, cells
        self.given = frozenset(filter(None, cells))
        self._names = [self.at(column) for column in range(len(cells))]
        self._unnamed = [name for name in self._names if name not in self.given]

    def at(self, column: int) -> str:
        if column < len(self._cells) and self._cells[column]:
            return self._cells[column]
        name = f"column_{column + 1}"
        while name in self.given:
            name += "_"
        return name

    def row(self, values: Iterable[Any]) -> dict[str, Any]:
        """A column with no name is only in the rows where it is not empty."""
        columns = dict.fromkeys(self._names)
        columns.update(zip(self._names, values, strict=False))
        for name in self._unnamed:
            if columns[name] is None:
                del columns[name]
        return columns

    def are_repeated_by(self, cells: list[str], number: int, *, is_final: bool = True) -> bool:
        """Raises Refusal at a header with the same names in another order, or with more."""
        if len(self._cells) == 1 or not self.given.issubset(map(str.strip, cells)):
            return False
        if [cell.strip() for cell in cells] == self._cells:
            return True
        if len(self.given) > 1 and is_final:
            raise Refusal(
                f"{self._table} {self._place} {number} is the header of another table, whose columns are not those of "
                f"{self._place} {self._number}. Put each table in a file of its own, and name them all"
            )
        return False
