"""Splits CSV lines into cells, and finds a table's header and separator.

The header is recognised by the one thing known about it in advance: it names the prompt's column.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from infer.jobs.core.column_names import folded
from infer.jobs.formats.interface import LONGEST_ROW

NO_SEPARATOR = "\ud800"  # for a table of one column. No decoded text holds it
_LINES_SEARCHED = 100
_SEPARATORS = ",;\t|"
_HINT = re.compile(r'\ufeff?"?sep=([^"\n])"?\s*', re.IGNORECASE)  # which Excel reads in a first line
_QUOTED = re.compile(r'"[^"]*"')


@dataclass
class CsvRow:
    line: int
    text: str
    cells: list[str] | None  # None if its quoting is malformed. `text` is then the first line alone
    lines_read: int

    @cached_property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())


def split_lines(lines: Iterator[str], separator: str, padded: bool) -> Iterator[CsvRow]:
    """Unlike csv.reader, goes on at the next line after malformed quoting. `padded` drops spaces after a separator."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    taken: list[str] = []
    pushed_back: deque[str] = deque()
    number, size = 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        while size <= LONGEST_ROW and (line := pushed_back.popleft() if pushed_back else next(lines, "")):
            taken.append(line if taken else line.removeprefix("\ufeff"))
            size += len(line)
            yield taken[-1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=padded, strict=True):
                yield CsvRow(number, "".join(taken), cells, len(taken))
                number, size = number + len(taken), 0
                taken.clear()
            return
        except csv.Error:
            yield CsvRow(number, taken[0], None, len(taken))
            pushed_back.extendleft(reversed(taken[1:]))
            number, size = number + 1, 0
            taken.clear()


class Header(NamedTuple):
    line: int
    cells: list[str]
    separator: str
    padded: bool  # whether a space follows its separators
    named: int  # how many of the wanted columns it has
    fits: bool  # whether most rows below it are as wide
    titles: int  # the lines above it that are not blank
    has_rows: bool

    @property
    def is_certain(self) -> bool:
        """A sentence can also name a column between commas, but it has spaces there and no matching rows below."""
        return bool(self.named) and len(self.cells) > 1 and self.has_rows and self.fits and not self.padded


def find_header(lines: list[str], wanted: tuple[str, ...], usual: str) -> Header | None:
    """The likeliest header, even if it names no `wanted` column. `usual` is the separator that wins a tie.

    Only the first lines are searched. Later ones are needed to close a quoted cell that opens among them.
    """
    hint = _HINT.fullmatch(lines[0]) if lines else None
    if hint:
        lines = ["\n", *lines[1:]]
    readings = {each: list(_rows(lines, each)) for each in (hint[1] if hint else usual + _SEPARATORS)}
    # Whatever the separator turns out to be, a line inside a quoted cell is data, and never the header.
    parsed = [row for rows in readings.values() for row in rows if row.cells]
    quoted = {row.line + at for row in parsed for at in range(1, row.lines_read)}
    names = set(map(folded, wanted))
    found = [h for each, rows in readings.items() for h in _candidates(rows, each, names) if h.line not in quoted]
    first_named = min((h.line for h in found if h.named), default=_LINES_SEARCHED)
    found = [h for h in found if h.line <= first_named or h.is_certain]
    return max(found, key=lambda h: (h.named, h.fits, any(h.cells[1:]), len(h.cells) > 1, -h.line), default=None)


def _rows(lines: list[str], separator: str) -> Iterator[CsvRow]:
    for row in split_lines(iter(lines), separator, padded=True):
        if row.line > _LINES_SEARCHED:
            return
        if row.cells is None or row.filled:
            yield row


def _candidates(rows: list[CsvRow], separator: str, names: set[str]) -> Iterator[Header]:
    for at, row in enumerate(rows):
        if row.cells and all(_is_title(above, row) for above in rows[:at]):
            width, below = len(row.cells), [len(each.cells) for each in rows[at + 1 :] if each.cells]
            yield Header(
                row.line,
                [cell.strip() for cell in row.cells],
                separator if width > 1 else NO_SEPARATOR,
                padded=f"{separator} " in _QUOTED.sub('""', row.text),
                named=len(names.intersection(map(folded, row.cells))),
                fits=width == 1 or 2 * below.count(width) >= len(below),
                titles=at,
                has_rows=bool(below),
            )


def _is_title(above: CsvRow, header: CsvRow) -> bool:
    """Whether `above` is a title or a comment, rather than the real header with `header` as one of its rows."""
    if above.text.startswith("#") or above.filled < max(2, header.filled):
        return True
    return len(above.cells or ()) != len(header.cells or ()) > 1
