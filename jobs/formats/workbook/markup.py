"""What a sheet's XML says of its cells beyond their values. Rows and columns count from 0."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

Corner = tuple[int, int]  # a row and a column


class Mark(NamedTuple):
    shown: str | None = None  # the text of a number that its format makes a code of, such as 007
    early_date: datetime | None = None  # one before 1900, which python-calamine takes for a time of day
    is_percentage: bool = False
    is_duration: bool = False  # which python-calamine may give as ISO 8601 text
    uncomputed: str | None = None  # a formula that was saved without its result
    is_total: bool = False  # a formula that sums up cells of its own column


PLAIN = Mark()


@dataclass
class Markup:
    marks: defaultdict[int, dict[int, Mark]] = field(default_factory=lambda: defaultdict(dict))  # by row and column
    merged: list[tuple[Corner, Corner]] = field(default_factory=list)
    hidden: list[range] = field(default_factory=list)  # rows
    filled: int = 0  # cells
    lowest: Corner = (0, 0)  # the filled cell that is farthest down
    rightmost: Corner = (0, 0)

    def add_filled(self, count: int, last: Corner) -> None:
        self.filled += count
        self.lowest = max(self.lowest, last)
        if last[1] > self.rightmost[1]:
            self.rightmost = last


def cell_name(row: int, column: int) -> str:
    return f"{column_letters(column)}{row + 1}"


def column_letters(column: int) -> str:
    return (column_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)
