"""Streams JSON that is not one row to a line: an array of rows, or a series of indented objects.

Rows are split by matching brackets and parsed later, so a syntax error inside a row spoils only that row. After a
bracket or a quote that is never closed there is no telling where the next row begins, and the file is refused.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from infer.engine.core.errors import Refusal
from infer.jobs.formats import streams
from infer.jobs.formats.interface import LONGEST_ROW, InputFile, RawRow, Reader

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|%s)*+' % _STRING)
_SCALAR = re.compile(rb'%s|[^\n,"{}\[\]]++' % _STRING)
_GAP = re.compile(rb"(?:[\s,]++|\xef\xbb\xbf)*+")
_CLOSERS = {ord("{"): ord("}"), ord("["): ord("]")}


class Damage(Exception):
    """The rows cannot be told apart from this line on."""

    def __init__(self, line: int, problem: str, *, cut_short: bool = False) -> None:
        super().__init__(f"line {line}: {problem}")
        self.cut_short = cut_short


def read(file: InputFile, skip: int) -> Iterator[RawRow]:
    with streams.utf8(file) as (stream, _):
        try:
            yield from islice(Splitter(stream.read).rows(), skip, None)
        except Damage as error:
            advice = "If it is still being written, wait; otherwise mend it" if error.cut_short else "Mend it"
            raise Refusal(
                f"{file.name} {error}, so its rows cannot be told apart. {advice}. "
                "If it has one row on each line, --input-format jsonl runs the good ones"
            ) from None


class Splitter:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._data = b""
        self._at = 0
        self._line = 1
        self._ended = False

    def rows(self) -> Iterator[RawRow]:
        in_array = self._next_byte() == b"["
        self._at += in_array
        while (byte := self._next_byte()) and not (in_array and byte == b"]"):
            while (end := self._end_of_value()) is None:
                if self._ended:
                    raise Damage(self._line, "the file ends inside the row that begins here", cut_short=True)
                if len(self._data) - self._at > LONGEST_ROW:
                    raise Damage(self._line, f"the row that begins here does not end within {LONGEST_ROW >> 20} MiB")
                self._read_more()
            yield RawRow(self._line, self._data[self._at : end].rstrip())
            self._move_to(end)
        if in_array and not byte:
            raise Damage(self._line, "the file ends before its array does", cut_short=True)
        self._at += in_array
        if self._next_byte():
            raise Damage(self._line, "there is more after the array's end")

    def _next_byte(self) -> bytes:
        """Skips the spaces, commas and BOMs between rows. Returns b"" at the end of the file."""
        while True:
            self._move_to(_end_of(_GAP, self._data, self._at))
            if self._ended or len(self._data) - self._at >= 3:  # fewer may be part of a BOM
                return self._data[self._at : self._at + 1]
            self._read_more()

    def _end_of_value(self) -> int | None:
        """None if the value may go on past the buffer."""
        data, at = self._data, self._at
        if data[at] not in b"{}[]" and (scalar := _SCALAR.match(data, at)):
            return scalar.end() if self._ended or scalar.end() < len(data) else None
        closers: list[int] = []
        while at < len(data):
            if data[at] in _CLOSERS:
                closers.append(_CLOSERS[data[at]])
            elif data[at] == ord('"'):
                if data.find(b"\n", at) < 0:
                    return None
                raise Damage(self._line_of(at), "a string is not closed on its line")
            elif not closers or closers.pop() != data[at]:
                raise Damage(self._line_of(at), f"a {chr(data[at])} closes nothing")
            if not closers:
                return at + 1
            at = _end_of(_UP_TO_A_BRACKET, data, at + 1)
        return None

    def _read_more(self) -> None:
        """Doubles the buffer, so that a long row is rescanned only a few times."""
        rest = self._data[self._at :]
        more = self._read(max(streams.BUFFER, len(rest)))
        self._data, self._at, self._ended = rest + more, 0, not more

    def _move_to(self, at: int) -> None:
        self._line, self._at = self._line_of(at), at

    def _line_of(self, at: int) -> int:
        return self._line + self._data.count(b"\n", self._at, at)


def _end_of(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    found = pattern.match(data, at)
    return found.end() if found else at


READER = Reader(read)
