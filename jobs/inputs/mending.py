"""Follows a file that was edited in place: which of its rows keep their records, and under which indices.

A row may change if it failed, has not run, or was its file's unfinished last line. Any other change is a Conflict.
"""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from infer.engine.core.errors import BadRow
from infer.engine.core.report import Progress
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Extent, InputIndex, Source
from infer.jobs.core.errors import Conflict
from infer.jobs.formats import reader_for
from infer.jobs.formats.interface import ROW_DIGEST_BYTES, RawRow
from infer.jobs.inputs.alignment import CHANGEABLE, FIXED, UNTOUCHED, Alignment, Mismatch
from infer.jobs.requests.row_parser import RowParser

_NO_KEY = bytes(ROW_DIGEST_BYTES)
_MOST_COMPARED = 100_000  # rows, to tell whether a file is another altogether


class Unrelated(Conflict):
    """The file has none of the rows that were answered."""


@dataclass
class RowDigests:
    """The digests and places of a file's rows as it is now, from the row `start` on."""

    start: int
    digests: bytearray = field(default_factory=bytearray)
    places: "array[int]" = field(default_factory=lambda: array("q"))

    def add(self, raw: RawRow) -> None:
        self.digests += raw.digest
        self.places.append(raw.place)

    def of(self, row: int, rows: int = 1) -> bytearray:
        return self.digests[(row - self.start) * ROW_DIGEST_BYTES : (row - self.start + rows) * ROW_DIGEST_BYTES]


class Edit(NamedTuple):
    """Of a file, from its first changed extent on. The alignment counts rows from there."""

    seen: RowDigests
    alignment: Alignment

    def boundary(self, old_row: int) -> int:
        return self.seen.start + self.alignment.boundary(old_row - self.seen.start)

    def target(self, old_row: int) -> int | None:
        if old_row < self.seen.start:
            return old_row
        target = self.alignment.targets[old_row - self.seen.start]
        return None if target < 0 else self.seen.start + target

    def changed_among(self, group: list[RawRow], first_row: int) -> Iterator[RawRow]:
        """Those of the file's rows that are not fixed."""
        rows = enumerate(group, first_row - self.seen.start)
        return (raw for row, raw in rows if not self.alignment.is_fixed(row))

    def holds_for(self, again: RowDigests) -> bool:
        """Whether a later reading has the same fixed rows."""
        runs = ((self.seen.start + run.new, run.rows) for run in self.alignment.runs)
        return all(self.seen.of(*run) == again.of(*run) for run in runs)


class EditFinder:
    """For the `extents` of one file, from the first that has changed."""

    def __init__(self, config: JobConfig, journal: JournalIndex, source: Source, extents: list[Extent]) -> None:
        self._config = config
        self._journal = journal
        self._source = source
        self._extents = extents
        self._start = extents[0].first_row
        self._parser = RowParser(config)

    def find(self, rows: Iterator[RawRow], format: str, progress: Progress) -> Edit:
        """`rows` are the file's from there on. Raises Conflict."""
        states, old_keys = self._old_rows(progress)
        by_input = any(state == FIXED and not key for state, key in zip(states, _numbers(old_keys), strict=True))
        if by_input:
            old_keys = self._old_input_keys(states, progress)
        seen, new_keys, source = RowDigests(self._start), bytearray(), self._source
        for row, raw in enumerate(rows, self._start):
            seen.add(raw)
            if by_input:
                new_keys += self._input_key(raw)
            if row == source.open_row and (at := row - self._start) < len(states) and source.open_bytes:
                grown_from = raw._replace(data=raw.data[: source.open_bytes]).digest
                if old_keys.startswith(grown_from, at * ROW_DIGEST_BYTES):
                    states[at] = CHANGEABLE
            if not row % 4096:
                progress(row, 0)
        old, new = bytes(old_keys), bytes(new_keys if by_input else seen.digests)
        try:
            return Edit(seen, Alignment(bytes(states), old, new))
        except Mismatch as mismatch:
            problem = self._described(mismatch, seen, reader_for(format).place)
        fixed = (key for state, key in zip(states, _numbers(old), strict=True) if state == FIXED)
        if not self._start and set(islice(fixed, _MOST_COMPARED)).isdisjoint(_numbers(new)):
            raise Unrelated(f"{problem}. If it is a new file, give it a name of its own")
        raise Conflict(problem)

    def _indices(self) -> Iterator[int]:
        return (index for extent in self._extents for index in extent.indices)

    def _old_rows(self, progress: Progress) -> tuple[bytearray, bytearray]:
        journal, source, states, keys = self._journal, self._source, bytearray(), bytearray()
        is_open_from = source.open_row if source.open_row is not None and not source.open_bytes else 2**62
        for row, index in enumerate(self._indices(), self._start):
            if journal.has_record(index):
                outcome = journal.record_with_outcome(index)[1]
                state, digest = CHANGEABLE if outcome.error_code or row >= is_open_from else FIXED, outcome.row_digest
            else:
                digest = journal.half_written_digests.get(index)
                state = CHANGEABLE if digest else UNTOUCHED
            states.append(state)
            keys += bytes.fromhex(digest) if digest else _NO_KEY
            if not row % 4096:
                progress(row, 0)
        return states, keys

    def _old_input_keys(self, states: bytearray, progress: Progress) -> bytearray:
        """A record with no digest of its row can still be told by its `input`, if that is the whole row."""
        keys = bytearray()
        for count, (state, index) in enumerate(zip(states, self._indices(), strict=True)):
            columns = json.loads(self._journal.record(index))["input"] if self._journal.has_record(index) else None
            if state == FIXED and (columns is None or self._config.record_options.keep):
                first, last = self._start + 1, self._start + self._extents[0].rows
                raise Conflict(
                    f"the input has changed: rows {first:,} to {last:,} of {self._source.label} are not those that the "
                    "job had, and their records do not say which rows they answer. Put the file back as it was and run "
                    "the command once, and its failed rows can then be changed"
                )
            keys += _NO_KEY if columns is None else _key_of(columns)
            if not count % 4096:
                progress(count, 0)
        return keys

    def _input_key(self, raw: RawRow) -> bytes:
        try:
            return _key_of(self._parser.read(raw).columns)
        except BadRow:
            return raw.digest

    def _described(self, mismatch: Mismatch, seen: RowDigests, place: str) -> str:
        row, name = self._start + mismatch.old_row, self._source.label
        extent = next(each for each in reversed(self._extents) if each.first_row <= row)
        index = extent.first_index + row - extent.first_row
        row_id = json.loads(self._journal.record(index))["id"]
        which = f"index {index}" + ("" if row_id is None else f", id {str(row_id)[:60]}")
        if mismatch.new_row < len(seen.places):
            problem = f"{name} {place} {seen.places[mismatch.new_row]} is not the row that was answered there"
        else:
            problem = f"{name} now ends before its row {row + 1}, which was answered"
        return (
            f"the input has changed: {problem} ({which}). Only rows that failed or have not run may change, so put "
            "that row back, and add any new row at the end"
        )


def _numbers(keys: bytes | bytearray) -> Iterator[int]:
    """Each key as one number, which is 0 where there is none."""
    return iter(memoryview(keys).cast("Q"))


def _key_of(columns: Mapping[str, Any]) -> bytes:
    present = {name: value for name, value in columns.items() if value is not None}
    return hashlib.blake2b(json.dumps(present, sort_keys=True).encode(), digest_size=ROW_DIGEST_BYTES).digest()


class Fate(NamedTuple):
    """Of a row that is still in the job. Its digest and place are known if its file was read with that in mind."""

    new_index: int
    digest: str | None = None
    place: int | None = None


class Revision(NamedTuple):
    """What a reading of one file means for the records of its rows."""

    rows: RowDigests
    edit: Edit | None  # None if all its rows are where they were


def fates(old: InputIndex, new: InputIndex, revisions: Mapping[int, Revision]) -> Callable[[int], Fate | None]:
    """For each index of the `old` input. `revisions` is by the number of the source."""
    extents: dict[int, list[Extent]] = {}
    for extent in new.extents:
        extents.setdefault(extent.source, []).append(extent)
    first_rows = {source: [extent.first_row for extent in own] for source, own in extents.items()}

    def fate(index: int) -> Fate | None:
        source, old_row = old.locate(index)
        revision = revisions.get(source)
        if (row := revision.edit.target(old_row) if revision and revision.edit else old_row) is None:
            return None
        extent = extents[source][bisect_right(first_rows[source], row) - 1]
        new_index = extent.first_index + row - extent.first_row
        if not revision or row < revision.rows.start:
            return Fate(new_index)
        return Fate(new_index, revision.rows.of(row).hex(), revision.rows.places[row - revision.rows.start])

    return fate
