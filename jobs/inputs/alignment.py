"""Lines up the rows that a file had with those that it has now.

Rows with a good answer are fixed: they must all still be there, in order and unchanged. Each run of other rows is a
gap, which may now hold any rows, and any number of them. So this is a glob match, with a star for each gap.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from infer.jobs.formats.interface import ROW_DIGEST_BYTES as KEY

UNTOUCHED, CHANGEABLE, FIXED = 0, 1, 2  # a row has no work; has work that is dropped if it changes; or must not change


class Mismatch(Exception):
    """A fixed row is not in the file."""

    def __init__(self, old_row: int, new_row: int) -> None:
        self.old_row = old_row
        self.new_row = new_row  # where it should be


class Run(NamedTuple):
    """Of fixed rows."""

    old: int
    new: int
    rows: int


class Alignment:
    def __init__(self, states: bytes, old_keys: bytes, new_keys: bytes) -> None:
        """A key is KEY bytes that stand for a row's content. An UNTOUCHED row needs none. Raises Mismatch."""
        self._states, self._old, self._new = states, old_keys, new_keys
        spans = [found.span() for found in re.finditer(b"%c+" % FIXED, states)]
        try:
            self.runs = self._placed(spans, prefer_in_place=True)
        except Mismatch as mismatch:  # among equal rows that may be the wrong choice, while the earliest never is
            try:
                self.runs = self._placed(spans, prefer_in_place=False)
            except Mismatch:
                raise mismatch from None
        self.targets = array("q", [-1]) * len(states)  # for each old row whose work is kept, its new row
        self.removed = 0  # how many rows fewer the gaps have
        for run in self.runs:
            self.targets[run.old : run.old + run.rows] = array("q", range(run.new, run.new + run.rows))
        for old, new in self._gaps():
            self._match_gap(old, new)
            self.removed += max(0, len(old) - len(new))

    def boundary(self, old_row: int) -> int:
        """Where the rows from that one on now begin. Past the last row, it is where the appended rows begin."""
        at = bisect_right(self.runs, old_row, key=lambda run: run.old)
        before = self.runs[at - 1] if at else Run(0, 0, 0)
        limit = self.runs[at].new if at < len(self.runs) else len(self._new) // KEY
        boundary = min(before.new + old_row - before.old, limit)
        return max(boundary, max(self.targets, default=-1) + 1) if old_row == len(self._states) else boundary

    def keep_the_end(self, *, but: set[int]) -> None:
        """Lets no row of the last gap move beyond that gap's old length, where a like row may always have been."""
        *_, (old, new) = self._gaps()
        for row in old:
            if self.targets[row] >= new.start + len(old) and row not in but:
                self.targets[row] = -1

    def is_fixed(self, new_row: int) -> bool:
        at = bisect_right(self.runs, new_row, key=lambda run: run.new)
        return bool(at) and new_row < self.runs[at - 1].new + self.runs[at - 1].rows

    def _placed(self, spans: list[tuple[int, int]], *, prefer_in_place: bool) -> list[Run]:
        runs, old_at, new_at = [], 0, 0
        for start, stop in spans:
            keys, in_place = self._old[start * KEY : stop * KEY], new_at + start - old_at
            if (prefer_in_place or not start) and self._new.startswith(keys, in_place * KEY):
                found = in_place
            elif not start or (found := self._find(keys, new_at)) < 0:
                places = [in_place, self._find(keys[:KEY], new_at) if start else -1]
                same, at = max((self._same_from(keys, at), at) for at in places if at >= 0)
                raise Mismatch(start + same, at + same)
            runs.append(Run(start, found, stop - start))
            old_at, new_at = stop, found + stop - start
        return runs

    def _find(self, keys: bytes, from_row: int) -> int:
        at = self._new.find(keys, from_row * KEY)
        while at >= 0 and at % KEY:
            at = self._new.find(keys, at + 1)
        return at // KEY

    def _same_from(self, keys: bytes, new_row: int) -> int:
        """How many of those rows the file has from there on."""
        rows = range(len(keys) // KEY)
        return next((n for n in rows if _key(keys, n) != _key(self._new, new_row + n)), len(rows))

    def _gaps(self) -> Iterator[tuple[range, range]]:
        old_at = new_at = 0
        for run in (*self.runs, Run(len(self._states), len(self._new) // KEY, 0)):
            yield range(old_at, run.old), range(new_at, run.new)
            old_at, new_at = run.old + run.rows, run.new + run.rows

    def _match_gap(self, old: range, new: range) -> None:
        """A row keeps its work if it is still in the gap: in its place, or else anywhere."""
        taken, sought = set[int](), dict[bytes, list[int]]()
        for row in (row for row in reversed(old) if self._states[row] == CHANGEABLE):
            key, in_place = _key(self._old, row), new.start + row - old.start
            if in_place in new and _key(self._new, in_place) == key:
                self.targets[row] = in_place
                taken.add(in_place)
            else:
                sought.setdefault(key, []).append(row)
        for row in new if sought else ():
            if row not in taken and (waiting := sought.get(_key(self._new, row))):
                self.targets[waiting.pop()] = row


def _key(keys: bytes, row: int) -> bytes:
    return keys[row * KEY : (row + 1) * KEY]
