"""Splits a table's lines into rows, and finds the next row after one whose quotes are wrong."""

import csv
import hashlib
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from infer.jobs.formats import streams
from infer.jobs.formats.interface import LONGEST_ROW

NO_SEPARATOR = "\ud800"  # for a table of one column. No decoded text holds it
OVERLONG = "\ud801"  # nor this, which marks what stands in for a line that is too long to keep

_ID = re.compile(r'"?[^\s"]*\d[^\s"]*"?')
_LINES_SEARCHED_FOR_A_QUOTE = 1000


@dataclass
class CsvRow:
    line: int
    text: str
    cells: list[str] | None  # None if its quoting is malformed. `text` is then the first line alone
    lines_read: int
    unterminated: bool  # more bytes at the end of the file may change it

    @cached_property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())


class Ambiguous(Exception):
    """After the quote that opens on this line, some lines look like rows and others like the inside of a cell."""

    def __init__(self, line: int) -> None:
        self.line = line


def lines_of(stream: streams.Stream) -> Iterator[str]:
    """Every kind of line end becomes a newline, in a cell too: a file's prompts do not depend on where it was saved."""
    text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
    while line := text.readline(LONGEST_ROW + 1):
        yield _stand_in(line, text) if len(line) > LONGEST_ROW else line


def _stand_in(piece: str, text: io.TextIOWrapper) -> str:
    """Reads to the end of an overlong line. Its stand-in leaves a quote open if the line does."""
    digest, quotes = hashlib.sha256(), 0
    while True:
        digest.update(piece.encode(errors="surrogateescape"))
        quotes += piece.count('"')
        if piece.endswith("\n") or not (piece := text.readline(streams.BUFFER)):
            return '"' * (quotes % 2) + OVERLONG + digest.hexdigest() + piece[-1:]


class RowSplitter:
    """Unlike csv.reader, goes on at the next line after malformed quoting. `padded` drops spaces after a separator."""

    def __init__(self, lines: Iterable[str], separator: str, padded: bool, first_line: int = 1) -> None:
        self._lines, self._separator, self._padded = iter(lines), separator, padded
        self._number = first_line
        self._pushed_back: deque[str] = deque()
        self._met_end = False

    def __iter__(self) -> Iterator[CsvRow]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        taken: list[str] = []
        size = 0

        def feed() -> Iterator[str]:
            nonlocal size
            while size <= LONGEST_ROW and (line := self._next_line()):
                taken.append(line if taken else line.removeprefix("\ufeff"))
                size += len(line)
                yield taken[-1]

        while True:
            try:
                for cells in csv.reader(feed(), delimiter=self._separator, skipinitialspace=self._padded, strict=True):
                    self._learn(cells)
                    yield CsvRow(self._number, "".join(taken), cells, len(taken), self._met_end)
                    self._number, size = self._number + len(taken), 0
                    taken.clear()
                return
            except csv.Error:
                lines = self._lines_of_bad_row(taken)
                yield CsvRow(self._number, taken[0], None, lines, self._met_end)
                self._number, size = self._number + lines, 0
                taken.clear()

    def _learn(self, cells: list[str]) -> None:
        pass

    def _lines_of_bad_row(self, taken: list[str]) -> int:
        """`taken` ends where the quoting was found wrong. What is not the bad row's is pushed back."""
        return self._keep(taken, 1)

    def _keep(self, taken: list[str], count: int) -> int:
        self._pushed_back.extendleft(reversed(taken[count:]))
        return count

    def _next_line(self) -> str:
        line = self._pushed_back.popleft() if self._pushed_back else next(self._lines, "")
        self._met_end |= not line.endswith("\n")
        return line


class TableSplitter(RowSplitter):
    """Knows what the table's rows look like, and so tells them from the further lines of a cell."""

    def __init__(self, lines: Iterable[str], separator: str, padded: bool, first_line: int, width: int) -> None:
        super().__init__(lines, separator, padded, first_line)
        self._widths = {width}
        self._begins_with_id: bool | None = None  # None until a row has been seen
        mark = re.escape(separator)
        self._cell = re.compile(rf'{" *" * padded}(?:"(?:[^"]++|"")*+(?:"|(?P<open>\Z))|[^"{mark}]*+)')
        self._closing_quote = re.compile(rf'"(?:{mark}|$|{OVERLONG})')
        self._cell_gap = re.compile(mark if padded else rf"{mark}(?! )")

    def looks_like_a_row(self, line: str) -> bool:
        """Prose has a space after its commas, and seldom the table's width and an id at its start."""
        text, at, cells = line.removesuffix("\n"), 0, []
        if self._is_surely_a_row(text):
            return True
        if self._closing_quote.match(text):
            return False
        while cell := self._cell.match(text, at):
            cells.append(cell[0])
            if cell.end() == len(text):
                is_as_wide = len(cells) <= max(self._widths) if cell["open"] == "" else len(cells) in self._widths
                is_prose = not self._padded and self._separator != "\t" and any(c[:1] == " " for c in cells[1:])
                return is_as_wide and not is_prose and not (self._begins_with_id and not _ID.fullmatch(cells[0]))
            if text[cell.end()] != self._separator:
                break
            at = cell.end() + 1
        return False

    def _is_surely_a_row(self, line: str) -> bool:
        """Whatever its own quotes are like."""
        cells = line.split(self._separator)
        is_full = len(cells) >= max(self._widths) > 1 and (self._padded or not cells[1].startswith(" "))
        return self._has_every_tab(line) or (is_full and bool(self._begins_with_id and _ID.fullmatch(cells[0])))

    def _has_every_tab(self, line: str) -> bool:
        return self._separator == "\t" and line.count("\t") + 1 == max(self._widths)

    def _learn(self, cells: list[str]) -> None:
        if len(cells) > 1:
            if len(cells) < max(self._widths):
                self._widths.add(len(cells))
            if self._begins_with_id is not False:
                self._begins_with_id = bool(_ID.fullmatch(cells[0]))

    def _lines_of_bad_row(self, taken: list[str]) -> int:
        if self._separator == "\t" and len(taken) > 1 and all(map(self._has_every_tab, filter(str.strip, taken))):
            return self._keep(taken, 1)  # written with no quoting at all
        if len(taken) == 1 or self._separator == NO_SEPARATOR:
            return self._up_to_closing_quote(taken)
        first_cell, separated, _ = taken[0].partition(self._separator)
        if self._begins_with_id is None and separated:
            self._begins_with_id = bool(_ID.fullmatch(first_cell))
        looks = {at: self.looks_like_a_row(line) for at, line in enumerate(taken) if at and line.strip()}
        first_row = next((at for at, is_row in looks.items() if is_row), None)
        if first_row is None:
            return self._rest_of_cell(taken)
        later = [is_row for at, is_row in looks.items() if at >= first_row]
        if sum(later) >= 0.8 * len(later):
            return self._keep(taken, first_row + self._lacks_last_cells(taken[:first_row]))
        if self._met_end:  # the cell may yet be closed
            return len(taken)
        raise Ambiguous(self._number)

    def _rest_of_cell(self, taken: list[str]) -> int:
        count, quotes, line = len(taken), sum(line.count('"') for line in taken), taken[-1]
        while not self._closes(line, quotes) and (line := self._next_line()):
            quotes += line.count('"')
            if self.looks_like_a_row(line):
                self._pushed_back.appendleft(line)
                break
            count += 1
        return count

    def _up_to_closing_quote(self, taken: list[str]) -> int:
        """The first line alone, unless a later one closes its cell before any that could begin a row."""
        lines, quotes = list(taken), taken[0].count('"')
        if quotes % 2 == 0:
            return self._keep(lines, 1)
        for at in range(1, _LINES_SEARCHED_FOR_A_QUOTE):
            if at == len(lines):
                if sum(map(len, lines)) > LONGEST_ROW or not (line := self._next_line()):
                    break
                lines.append(line)
            if self._may_begin_a_row(lines[at]):
                break
            quotes += lines[at].count('"')
            if self._closes(lines[at], quotes):
                return self._keep(lines, at + 1)
        return self._keep(lines, 1)

    def _may_begin_a_row(self, line: str) -> bool:
        if self._separator == NO_SEPARATOR:  # where any line looks like one
            return line.startswith('"') and line != '"\n'
        return self.looks_like_a_row(line)

    def _lacks_last_cells(self, lines: list[str]) -> bool:
        """Whether the cells that follow the unclosed one are yet to come, so that the next line has them."""
        *before, unclosed = next(csv.reader(lines, delimiter=self._separator, skipinitialspace=self._padded))
        last_line = unclosed.rstrip().rpartition("\n")[2]
        cells = len(before) + 1 + len(self._cell_gap.findall(last_line))
        return not self._begins_with_id and cells < min(self._widths)

    def _closes(self, line: str, quotes: int) -> bool:
        return quotes % 2 == 0 and bool(self._closing_quote.search(line))
