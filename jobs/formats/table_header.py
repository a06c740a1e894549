"""Finds a table's header and separator, by the one thing that is known of it: it names the prompt's column."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from infer.jobs.formats.table_cells import NO_SEPARATOR, Split, split_lines
from infer.jobs.names import folded

LINES_SEARCHED = 100
_SEPARATORS = ",;\t|"
_HINT = re.compile(r'\ufeff?"?sep=([^"\n])"?\s*', re.IGNORECASE)  # which Excel reads in a first line


class Header(NamedTuple):
    line: int
    cells: list[str]
    separator: str
    padded: bool
    named: int  # how many of the wanted columns it has
    fits: bool  # whether most rows below it are as wide
    titles: int  # the lines above it that are not blank


def find_header(lines: list[str], wanted: tuple[str, ...], usual: str) -> Header | None:
    """The likeliest, which may name no wanted column. `usual` is the separator that wins a tie."""
    hint = _HINT.fullmatch(lines[0]) if lines else None
    if hint:
        lines = ["\n", *lines[1:]]
    separators = hint[1] if hint else dict.fromkeys(usual + _SEPARATORS)
    names = set(map(folded, wanted))
    candidates = [header for separator in separators for header in _candidates(lines, separator, names)]
    return max(candidates, key=lambda h: (h.named, h.fits, len(h.cells) > 1, -h.line), default=None)


def _candidates(lines: list[str], separator: str, names: set[str]) -> Iterator[Header]:
    rows = [row for row in split_lines(iter(lines), separator, padded=True) if row.cells is None or row.filled]
    for at, row in enumerate(rows):
        if row.cells and all(_is_title(above, row) for above in rows[:at]):
            width, below = len(row.cells), [len(each.cells) for each in rows[at + 1 :] if each.cells]
            yield Header(
                row.line,
                [cell.strip() for cell in row.cells],
                separator if width > 1 else NO_SEPARATOR,
                padded=f"{separator} " in row.text,
                named=len(names.intersection(map(folded, row.cells))),
                fits=width == 1 or 2 * below.count(width) >= len(below),
                titles=at,
            )


def _is_title(above: Split, header: Split) -> bool:
    """Whether it could not be the header itself, with the other for one of its rows."""
    if above.text.startswith("#") or above.filled < max(2, header.filled):
        return True
    return len(above.cells or ()) != len(header.cells or ()) > 1
