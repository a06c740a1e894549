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
UNQUOTED = ("\t", NO_SEPARATOR)  # many programs write such tables with no quoting, so a quote may be plain text

_ID = re.compile(r'"?[^\s"]*\d[^\s"]*"?')
_THOUSANDS = re.compile(r" \D?\d{1,3}(?:,\d{3})+ ")  # as in a sentence
_LINES_SEARCHED_FOR_A_QUOTE = 1000
_SHORT_RUN, _LONG_RUN = 3, 20  # lines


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
    """Knows what the table's rows look like, and so tells them from the further lines of a cell.

    A line that could be either stays with the bad row, whose error names it. As a row it might get a wrong answer.
    """

    def __init__(self, lines: Iterable[str], separator: str, padded: bool, first_line: int, width: int) -> None:
        super().__init__(lines, separator, padded, first_line)
        self._width = width  # of the narrowest row so far
        self._begins_with_id: bool | None = None  # None until a row has been seen
        self._is_spaced = padded  # whether the latest row has a space after its first separator
        self._ends_empty = False  # and whether its last cell is empty
        mark = re.escape(separator)
        self._quoted_cell = re.compile(rf'(?<![^{mark}]) *"(?:[^"]++|"")*+(?:"(?={mark}|$)|(?P<open>\Z))')
        self._closing_quote = re.compile(rf'"(?:{mark}|$|{OVERLONG})')

    def looks_like_a_row(self, line: str) -> bool:
        if self._separator == NO_SEPARATOR:  # where any line could be one
            return line.startswith('"') and line != '"\n'
        if self._separator == "\t" and line.count("\t") + 1 >= self._width and not self._closes(line):
            return True
        cells = self._cells(line)
        if not self._is_wide(line) or (cells[1:] and not line.startswith('"') and self._is_punctuation(cells, 1)):
            return False
        if self._begins_with_id and _ID.fullmatch(line.partition(self._separator)[0]):
            return True
        return '"' not in "".join(cells) and ('"' in line or not self._begins_with_id)

    def _cells(self, line: str) -> list[str]:
        """With a letter in place of each quoted one, so that any quote which is left is a stray one."""
        text = self._quoted_cell.sub("q", line.removesuffix("\n"))
        return _THOUSANDS.sub(" 1 ", text).split(self._separator)

    def _is_wide(self, line: str) -> bool:
        """Whether it has all of a row's cells, or opens one that goes on below."""
        opens_a_cell = any(cell["open"] == "" for cell in self._quoted_cell.finditer(line))
        return not self._closing_quote.match(line) if opens_a_cell else len(self._cells(line)) >= self._width

    def _is_punctuation(self, cells: list[str], at: int) -> bool:
        """Whether a space or the line's end follows the separator before that cell, as it does not in the rows."""
        if self._separator == "\t":
            return False
        if cells[at:] == [""]:
            return not (self._ends_empty or self._begins_with_id)
        return cells[at].startswith(" ") and not self._is_spaced

    def _learn(self, cells: list[str]) -> None:
        if len(cells) > 1:
            self._is_spaced, self._ends_empty = self._padded or cells[1][:1] == " ", not cells[-1]
            if len(cells) < self._width:
                self._width = len(cells)
            if self._begins_with_id is not False:
                self._begins_with_id = bool(_ID.fullmatch(cells[0]))

    def _lines_of_bad_row(self, taken: list[str]) -> int:
        if len(taken) == 1 or self._separator == NO_SEPARATOR:
            return self._up_to_closing_quote(taken)
        if self._separator == "\t" and all(line.count("\t") + 1 >= self._width for line in taken):
            return self._keep(taken, 1)  # written with no quoting at all
        first_cell, separated, _ = taken[0].partition(self._separator)
        if self._begins_with_id is None and separated:
            self._begins_with_id = bool(_ID.fullmatch(first_cell))
        places = [at for at, line in enumerate(taken) if line.strip()]
        lines = [taken[at] for at in places]
        self._ends_empty |= 2 * sum(line.endswith(f"{self._separator}\n") for line in lines[1:]) >= len(lines)
        for at in range(1, len(lines)):
            if self._are_rows(lines[at : at + _LONG_RUN]):
                last = at if self._may_end_the_row(lines[:at], lines[at]) else at - 1
                return self._keep(taken, places[last] + 1)
        return self._rest_of_cell(taken)

    def _are_rows(self, lines: list[str]) -> bool:
        """The first is borne out by the next few. Many of just the table's width are rows, however unlike the rest."""
        if self.looks_like_a_row(lines[0]):
            return all(map(self._is_wide, lines[1:_SHORT_RUN]))
        is_regular = len(lines) == _LONG_RUN and all(len(self._cells(line)) == self._width for line in lines)
        return is_regular and 2 * sum(map(self.looks_like_a_row, lines)) < _LONG_RUN

    def _may_end_the_row(self, lines: list[str], line: str) -> bool:
        """Whether the cells that follow the unclosed one are yet to come, and `line` could hold just those."""
        if self._begins_with_id or line.startswith('"') or line.count('"') % 2:
            return False
        *before, unclosed = next(csv.reader(lines, delimiter=self._separator, skipinitialspace=self._padded))
        following = self._width - len(before) - 1
        if self._gaps(unclosed.removesuffix("\n").rpartition("\n")[2].replace('"', "")) >= following:
            return False
        return self._is_spaced or self._gaps(line) <= following

    def _gaps(self, line: str) -> int:
        """How many of its separators are no punctuation."""
        cells = self._cells(line)
        return sum(not self._is_punctuation(cells, at) for at in range(1, len(cells)))

    def _rest_of_cell(self, taken: list[str]) -> int:
        count, line = len(taken), taken[-1]
        while not self._closes(line) and (line := self._next_line()):
            if self.looks_like_a_row(line):
                self._pushed_back.appendleft(line)
                break
            count += 1
        return count

    def _up_to_closing_quote(self, taken: list[str]) -> int:
        """The first line alone, unless a later one closes its cell before any that could begin a row."""
        lines, is_paired = list(taken), taken[0].count('"') % 2 == 0
        if is_paired and self._separator in UNQUOTED and self._is_wide(taken[0]):
            return self._keep(lines, 1)
        for at in range(1, _LINES_SEARCHED_FOR_A_QUOTE):
            if at == len(lines):
                if sum(map(len, lines)) > LONGEST_ROW or not (line := self._next_line()):
                    break
                lines.append(line)
            if self.looks_like_a_row(lines[at]):
                break
            if self._closes(lines[at]):
                return self._keep(lines, at + 1)
            if is_paired and f'{self._separator}"' in self._separator + lines[at].replace(" ", ""):  # it is as bad
                break
        return self._keep(lines, 1)

    def _closes(self, line: str) -> bool:
        return line.count('"') % 2 == 1 and bool(self._closing_quote.search(line))
