"""What a file format offers. Every format hands over its rows as JSON, and takes its records as JSON."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from infer.engine.core.errors import BadRow

LONGEST_ROW = 64 * 2**20  # bytes


class InputFile(NamedTuple):
    """A file, and what the job knows that helps to read it."""

    name: str  # for messages
    location: str
    format: str = ""
    encoding: str | None = None
    prompt_columns: tuple[str, ...] = ()  # those that prompts may be made from, by which a table's header is known
    text_columns: frozenset[str] = frozenset()  # those whose bytes are UTF-8, by folded name
    tell: Callable[[str], None] = lambda message: None  # of whatever was guessed or left out
    bookmark: tuple[int, int] | None = None  # the offset and the place of the first row that is not to be skipped


class RawRow(NamedTuple):
    place: int  # its line or row in the file, counted from 1
    data: bytes  # JSON. The input's digests are of these bytes, so equal rows must always give equal bytes
    problem: BadRow | None = None  # where there is one, `data` only stands in for the row
    unterminated: bool = False  # a last line with no newline, which may still be being written
    untyped: bool = False  # from a format whose every value is text
    offset: int | None = None  # of its first byte, in a file where reading can begin there


def bad_row(place: int, content: bytes, problem: BadRow, unterminated: bool = False) -> RawRow:
    """A digest stands in for the row, so that a resumed job still notices a change to it."""
    return RawRow(place, hashlib.sha256(content).hexdigest().encode(), problem, unterminated)


class Reader(Protocol):
    """A module. Both functions raise Refusal where the file as a whole cannot be read."""

    PLACE: str  # what messages call a place: "line" or "row"

    def read(self, file: InputFile, skip: int) -> Iterator[RawRow]:
        """The rows after the first `skip`, in bounded memory."""

    def column_types(self, file: InputFile) -> str | None:
        """The types that the file declares, as text that the manifest keeps for a writer."""


class Sink(Protocol):
    def write(self, data: bytes, /) -> int: ...


Records = Callable[[], Iterator[bytes]]
"""Gives the records as JSON, from the first, each time it is called."""


class Writer(Protocol):
    """A module."""

    APPENDS: bool  # whether records can be added to a finished file
    OPENING: bytes  # what every file that it writes with a record in it begins with

    def write(self, sink: Sink, records: Records, column_types: list[str | None]) -> None:
        """Write a whole file in bounded memory. `column_types` has an entry for each input file."""
