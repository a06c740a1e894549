"""Splits lines of CSV into cells, and goes on past a line whose quotes make no sense."""

import csv
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from infer.jobs.formats.interface import LONGEST_ROW

NO_SEPARATOR = "\ud800"  # for a table of one column. No decoded text holds it


class Split(NamedTuple):
    line: int
    text: str
    cells: list[str] | None  # None where the quotes make no sense. `text` is then the first line alone
    reach: int  # how many lines were read for it

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())


def split_lines(lines: Iterator[str], separator: str, padded: bool) -> Iterator[Split]:
    """With `padded`, spaces after a separator are no part of the cell."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    taken: list[str] = []
    given_back: deque[str] = deque()
    number, size = 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        while size <= LONGEST_ROW and (line := given_back.popleft() if given_back else next(lines, "")):
            taken.append(line if taken else line.removeprefix("\ufeff"))
            size += len(line)
            yield taken[-1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=padded, strict=True):
                yield Split(number, "".join(taken), cells, len(taken))
                number, size = number + len(taken), 0
                taken.clear()
            return
        except csv.Error:
            yield Split(number, taken[0], None, len(taken))
            given_back.extendleft(reversed(taken[1:]))
            number, size = number + 1, 0
            taken.clear()
