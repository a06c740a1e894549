"""What a file format offers. Every format hands over its rows as JSON, and takes its records as JSON."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from infer.engine.errors import BadRow

LONGEST_ROW = 64 * 2**20  # bytes


class RawRow(NamedTuple):
    place: int  # its line or row in the file, counted from 1
    data: bytes  # JSON. The input's digests are of these bytes, so equal rows must always give equal bytes
    problem: BadRow | None = None  # where there is one, `data` only stands in for the row
    unterminated: bool = False  # a last line with no newline, which may still be being written


class Reader(Protocol):
    """A module. Both functions raise Refusal where the file as a whole cannot be read."""

    PLACE: str  # what messages call a place: "line" or "row"

    def read(self, path: Path, skip: int, text_columns: frozenset[str]) -> Iterator[RawRow]:
        """The rows after the first `skip`, in bounded memory. Bytes in `text_columns` are taken as UTF-8."""

    def column_types(self, path: Path, text_columns: frozenset[str]) -> str | None:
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
