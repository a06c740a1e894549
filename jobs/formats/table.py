"""A flat table, and what a spreadsheet format must provide to hold one."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from infer.jobs.formats.interface import Sink

Temporal = Literal["date", "time", "datetime"]


class Column(NamedTuple):
    name: str
    temporal: Temporal | None = None  # what its ISO 8601 strings stand for, since JSON has no such types
    example: Any = None  # a value of the type that it is meant to have, for when its own values leave that open
    declared: Any = None  # the Arrow type that the input gives it
    is_untyped: bool = False  # whether its file had nothing but text, so that its strings may be meant as numbers


class Table(NamedTuple):
    """A cell is a JSON value, and keeps its type: a string stays text, whatever it looks like."""

    columns: list[Column]
    rows: Callable[[], Iterator[list[Any]]]  # each call starts a new pass


class Capacity(NamedTuple):
    """The most that a spreadsheet program takes."""

    rows: int  # below the header
    columns: int
    cell: int  # UTF-16 code units


EXCEL = Capacity(rows=2**20 - 1, columns=2**14, cell=2**15 - 1)


class SheetWriter(NamedTuple):
    write: Callable[[Sink, Table, Callable[[str], None]], None]  # in bounded memory. Tells of what it could not keep
    is_limited: bool  # whether the file itself is bound by EXCEL, and not only the program that opens it
