"""Scans the input before a run: checks the rows that the job knows, follows edits, and counts the rows that are new."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.report import Progress
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Extent, InputIndex, Source
from infer.jobs.core.atomic_files import looks_the_same
from infer.jobs.core.errors import Conflict, Stopped
from infer.jobs.core.json_values import parse_row
from infer.jobs.formats import locations, reader_for
from infer.jobs.formats.interface import InputFile, RawRow
from infer.jobs.inputs.extents import ExtentBuilder, digest_of, groups, next_group
from infer.jobs.inputs.identity import identity_of
from infer.jobs.inputs.mending import Edit, EditFinder, Fate, Revision, RowDigests, Unrelated, fates
from infer.jobs.inputs.sources import UNREAD, SourceOpener, gone
from infer.jobs.requests.input_lint import InputLint

STILL_WRITTEN_FOR = 60  # seconds after a file's last change
# How far beyond --limit it counts, for the summary's sake.
MOST_LEFT_OUT_ROWS, _MOST_LEFT_OUT_BYTES = 200_000, 32 * 2**20
_MOST_GAINED = 2**20  # rows by an edit, under --limit


class Scanned(NamedTuple):
    """The input as it is now. The scan changes nothing, so that a stop may leave it behind at any point."""

    inputs: InputIndex
    fate: Callable[[int], Fate | None] | None  # of each old index, if the journal must be rewritten to match
    awaited: str | None  # a last line that is still being written
    seconds: float


class _Changed(Exception):
    def __init__(self, extent: int) -> None:
        self.extent = extent  # which of the file's own is the first that differs


class _Reading(NamedTuple):
    """Of one file."""

    source: Source
    extents: list[tuple[int, Extent]]  # with their ranks
    revision: Revision | None
    awaited: str | None
    is_counted: bool  # to its end


def needs_scan(source: Source, stamp: list[int] | None, index: InputIndex, enough_rows: bool) -> bool:
    """`stamp` is the file's now. `enough_rows` is whether the job has all that --limit allows."""
    if source.problem:
        return True
    if stamp is None:  # in a folder, that it went is noted, since a file that takes its name is then a new one
        return not source.gone and (index.gathered or not (source.whole or enough_rows))
    return source.gone or stamp != source.stamp or not (source.whole or enough_rows)


class Scan:
    def __init__(
        self,
        index: InputIndex,
        opener: SourceOpener,
        lint: InputLint,
        journal: Callable[[], JournalIndex],
        progress: Progress,
    ) -> None:
        """`journal` is called only if a file has changed."""
        self._old = index
        self._opener = opener
        self._lint = lint
        self._journal = journal
        self._progress = progress
        self._sources = [replace(source) for source in index.sources]
        self._ranks: dict[int, list[int]] = {}  # for each source, where its extents are in the old list
        for rank, extent in enumerate(index.extents):
            self._ranks.setdefault(extent.source, []).append(rank)
        self._readings: dict[int, _Reading] = {}
        self._rows, self._next_rank, self._read = index.rows, len(index.extents), 0
        self._spare_rows, self._spare_bytes = MOST_LEFT_OUT_ROWS, _MOST_LEFT_OUT_BYTES
        self._limit: int | None = None
        self._adds_digests = False

    def run(self, limit: int | None, *, adds_digests: bool) -> Scanned:
        """`adds_digests` is whether to give records that lack their rows' digests those, by rewriting the journal."""
        began, uncounted, present = time.monotonic(), False, False
        self._limit, self._adds_digests = limit, adds_digests
        for number, source in enumerate(self._sources):  # which may gain one meanwhile
            if self._room == 0 and not source.format and not source.gone:  # the job has yet to reach it
                uncounted |= not self._count_unreached(source)
                continue
            try:
                present |= self._look_at(number)
            except (Refusal, PermissionError) as error:
                self._pass_over(source, error)
                present = True
            if (reading := self._readings.get(number)) or not (source.whole or source.gone or source.problem):
                uncounted |= not reading.is_counted if reading else self._old.more_left_out
        problems = [source.problem for source in self._sources if source.problem]
        if problems and not (present and self._rows):
            raise Refusal(problems[0])
        new = replace(self._old, sources=self._sources, extents=self._extents(), more_left_out=uncounted)
        revisions = {number: each.revision for number, each in self._readings.items() if each.revision}
        awaited = next((each.awaited for each in self._readings.values() if each.awaited), None)
        old = replace(self._old)
        return Scanned(new, fates(old, new, revisions) if revisions else None, awaited, time.monotonic() - began)

    @property
    def _room(self) -> int | None:
        """For new rows."""
        return None if self._limit is None else max(0, self._limit - self._rows)

    def _extents(self) -> list[Extent]:
        ranked = [(rank, each) for rank, each in enumerate(self._old.extents) if each.source not in self._readings]
        ranked += (each for reading in self._readings.values() for each in reading.extents)
        extents, rows = [], 0
        for _, extent in sorted(ranked, key=lambda each: each[0]):
            extents.append(extent if extent.first_index == rows else extent._replace(first_index=rows))
            rows += extent.rows
        return extents

    def _note_gone(self, source: Source) -> None:
        """Rows that were never counted are told of once. Those that were counted get error records when due."""
        had_more = not source.whole and not source.gone
        if had_more and self._room == 0:
            return
        if had_more and source.piped:
            raise gone(source)
        source.gone, source.left_out, source.problem = True, 0, str(gone(source)) if had_more else None

    def _pass_over(self, source: Source, error: Exception) -> None:
        """A file that cannot be read holds up no other. It keeps the rows that it had, and is tried again next time."""
        if isinstance(error, PermissionError):
            error = Refusal(f"cannot read {source.label}: {error.strerror}")
        if isinstance(error, Conflict) or not source.path or not self._old.has_several_files:
            raise error from None
        source.problem, source.gone = str(error), False

    def _look_at(self, number: int) -> bool:
        """Returns whether the file is there."""
        source = self._sources[number]
        if (stamp := locations.stamp(source.path) if source.path else None) is None:
            self._note_gone(source)
        elif needs_scan(source, stamp, self._old, self._room == 0):
            self._take(number, self._scan(number, stamp))
        return stamp is not None

    def _take(self, number: int, reading: _Reading | None) -> None:
        source = self._sources[number]
        if reading is None:
            self._sources.append(Source(source.label, source.path))
            source.path, source.identity, source.gone, source.problem = "", None, True, None
            return
        known = sum(self._old.extents[rank].rows for rank in self._ranks.get(number, ()))
        self._rows += sum(extent.rows for _, extent in reading.extents) - known
        self._next_rank = max([self._next_rank, *(rank + 1 for rank, _ in reading.extents)])
        self._sources[number], self._readings[number] = reading.source, reading

    def _scan(self, number: int, stamp: list[int]) -> _Reading | None:
        """None if it turns out to be a new file, in the place of one that had gone or moved."""
        source, known = self._sources[number], [self._old.extents[rank] for rank in self._ranks.get(number, ())]
        identity = identity_of(source.path)
        is_the_same = looks_the_same(stamp, source.stamp) or bool(
            identity and identity[1] and identity == source.identity
        )
        was_away = bool(known) and source.gone and self._old.gathered
        may_be_new = was_away and not is_the_same
        if may_be_new and source.whole and all(self._journal().has_answers(extent.indices) for extent in known):
            return None
        try:
            reading = self._read_in_any_format(number, known)
        except Conflict as conflict:
            if may_be_new or (isinstance(conflict, Unrelated) and (source.renamed or was_away)):
                return None
            raise
        found = replace(reading.source, stamp=stamp, identity=identity, renamed=False, gone=False, problem=None)
        return reading._replace(source=found)

    def _read_in_any_format(self, number: int, known: list[Extent]) -> _Reading:
        """A file's first bytes may have misled. So its format is detected anew, and the old one is second choice."""
        source = self._sources[number]
        file = self._opener.file(source)
        format = None
        try:
            format = self._opener.format_of(file if known else file._replace(tell=self._lint.note))
            return self._read_as(number, file._replace(format=format), known)
        except Refusal:
            with suppress(Refusal):
                if known and format != source.format:
                    return self._read_as(number, file, known)
            raise

    def _read_as(self, number: int, file: InputFile, known: list[Extent]) -> _Reading:
        source = self._sources[number]
        try:
            if known and file.format != source.format:
                raise _Changed(0)
            return self._read_through(number, file, known, None)
        except _Changed as changed:
            edit = self._find_edit(source, file, known[changed.extent :])
        with suppress(_Changed):
            reading = self._read_through(number, file, known, edit)
            if reading.revision and edit.holds_for(reading.revision.rows):
                if removed := edit.alignment.removed:
                    self._lint.note(f"{source.label} has lost {removed:,} of its rows that failed or had not run")
                return reading
        raise Stopped(f"{source.label} changed while it was being read")

    def _find_edit(self, source: Source, file: InputFile, changed: list[Extent]) -> Edit:
        config, start, stop = self._opener.config, changed[0].first_row, changed[-1].first_row + changed[-1].rows
        reader = reader_for(file.format)
        if config.is_draft:  # it has no work to keep
            raise Conflict(f"the input has changed: {source.label} is not the file that the job began with")
        if not start and next(reader.read(file, 0), None) is None and not self._has_only_errors(changed):
            raise Refusal(
                f"{source.label} is empty, and the job had {stop:,} rows from it. Put them back, or delete the file"
            )
        if _was_cut_short(source):
            source = replace(source, open_row=stop - 1)
        rows = _until_awaited(reader.read(file, start), source, lambda raw: None)
        most = None if self._limit is None else stop - start + _MOST_GAINED
        finder = EditFinder(config, self._journal(), source, changed)
        return finder.find(islice(rows, most), file.format, self._progress)

    def _has_only_errors(self, extents: list[Extent]) -> bool:
        return all(self._journal().has_errors(extent.indices) for extent in extents)

    def _read_through(self, number: int, file: InputFile, known: list[Extent], edit: Edit | None) -> _Reading:
        """Raises _Changed at the first of the `known` extents that differs, short of the `edit`."""
        source, builder, reader = self._sources[number], ExtentBuilder(number), reader_for(file.format)
        place_name = self._opener.origin(replace(source, format=file.format), self._old).place_name
        digests = RowDigests(0) if known and self._wants_digests(source) else edit and RowDigests(edit.seen.start)
        is_new = not known  # the rows that are being read. What the reader says of the others has been said before
        rows = reader.read(file._replace(tell=lambda message: self._lint.note(message) if is_new else None), 0)
        self._lint.begin_file(place_name)

        def take(group: list[RawRow], rank: int, digest: str | None = None) -> None:
            for raw in group[max(0, digests.start - builder.rows) :] if digests else ():
                digests.add(raw)  # type: ignore[union-attr]
            builder.add(group, rank, digest)
            self._read += len(group)
            self._progress(self._read, 0)

        for count, (rank, extent) in enumerate(zip(self._ranks.get(number, ()), known, strict=True)):
            if edit and extent.first_row >= edit.seen.start:
                stop = edit.boundary(extent.first_row + extent.rows)
                for group in groups(islice(rows, stop - builder.rows)):
                    self._lint.add(edit.changed_among(group, builder.rows))
                    take(group, rank)
                if builder.rows < stop:
                    raise _Changed(count)
            elif digest_of(group := next_group(rows, extent.rows)) == extent.digest:
                self._lint.add_known(group)
                take(group, rank, extent.digest)
            else:
                raise _Changed(count)
        is_new, awaited = True, list[RawRow]()
        rows = _until_awaited(rows, source, awaited.append)
        for group in groups(islice(rows, self._room)):
            self._lint.add(group)
            take(group, self._next_rank)
        is_new, is_awaited = False, bool(awaited)
        left_out, is_counted = self._count_left_out(rows)
        open_row, first_open = builder.first_open or (None, None)
        has_settled_rows = bool(known) and source.open_row != 0
        found = replace(
            source,
            format=file.format,
            whole=is_counted and not left_out and not awaited,
            left_out=left_out,
            requests=source.requests if has_settled_rows else bool(self._lint.file_has_requests or source.requests),
            data_like=sorted({*self._lint.file_data_like, *(() if edit else source.data_like or ())}) or None,
            column_types=reader.column_types(file),
            open_row=open_row,
            open_bytes=len(first_open.data) if first_open and "json" in file.format and _parses(first_open) else 0,
            lacks_digests=source.lacks_digests and bool(known) and not (digests and digests.start == 0),
        )
        waits_for = f"{place_name} {awaited[0].place}" if is_awaited else None
        return _Reading(found, builder.finish(), Revision(digests, edit) if digests else None, waits_for, is_counted)

    def _wants_digests(self, source: Source) -> bool:
        """They also show which rows got an error only because the file could not be read then."""
        was_unread = (source.gone or source.problem) and self._journal().totals.error_codes[UNREAD]
        return bool(was_unread or (self._adds_digests and source.lacks_digests))

    def _count_unreached(self, source: Source) -> bool:
        """Returns whether it was counted to its end."""
        source.left_out, is_counted = 0, False
        with suppress(Refusal):
            if source.path and not locations.is_url(source.path) and self._spare_rows > 0 and self._spare_bytes > 0:
                file = self._opener.file(source)
                file = file._replace(format=self._opener.format_of(file))
                source.left_out, is_counted = self._count_left_out(reader_for(file.format).read(file, 0))
        return is_counted

    def _count_left_out(self, rows: Iterator[RawRow]) -> tuple[int, bool]:
        """How many of them, and whether that is all."""
        count = 0
        with suppress(Refusal):  # a fault beyond the limit is for the run that gets there
            for count, raw in enumerate(rows, 1):
                self._spare_rows, self._spare_bytes = self._spare_rows - 1, self._spare_bytes - len(raw.data)
                if self._spare_rows < 0 or self._spare_bytes < 0:
                    return count - 1, False
            return count, True
        return count, False


def _until_awaited(rows: Iterator[RawRow], source: Source, on_awaited: Callable[[RawRow], None]) -> Iterator[RawRow]:
    """A last line that is no row yet is waited for, while its file is being written. After that it is a bad row."""
    for raw in rows:
        if raw.unterminated and not _parses(raw) and _is_being_written(source):
            on_awaited(raw)
            return
        yield raw


def _parses(raw: RawRow) -> bool:
    try:
        parse_row(b"" if raw.problem else raw.data)
    except BadRow as error:
        return error.code != "invalid_json"
    return True


def _is_being_written(source: Source) -> bool:
    is_local = not source.piped and not locations.is_url(source.path)
    return is_local and abs(time.time() - os.stat(source.path).st_mtime) < STILL_WRITTEN_FOR


def _was_cut_short(source: Source) -> bool:
    """Format 3 did not note an unfinished last line, but the file's size then tells where it ended."""
    if not source.whole or not source.stamp or len(source.stamp) > 2 or locations.is_url(source.path):
        return False
    with open(source.path, "rb") as file:
        file.seek(max(0, source.stamp[0] - 1))
        return len(ending := file.read(2)) == 2 and ending[0] not in b"\r\n\0"
