"""Reads one file for a scan: checks the rows that the job knows, follows an edit, and takes the rows that are new."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.core.report import Progress
from infer.engine.core.wording import plural
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Extent, InputIndex, Source
from infer.jobs.core.errors import Stopped
from infer.jobs.formats import reader_for
from infer.jobs.formats.interface import InputFile, RawRow
from infer.jobs.inputs import last_line
from infer.jobs.inputs.extents import ExtentBuilder, digest_of, groups, next_group
from infer.jobs.inputs.mending import Edit, EditFinder, Revision, RowDigests
from infer.jobs.inputs.sources import SourceOpener
from infer.jobs.requests.input_lint import InputLint

# How far beyond --limit a scan counts, for the summary's sake.
MOST_LEFT_OUT_ROWS, _MOST_LEFT_OUT_BYTES = 200_000, 32 * 2**20
_MOST_GAINED = 2**20  # rows by an edit, under --limit


class Reading(NamedTuple):
    source: Source
    extents: list[tuple[int, Extent]]  # with their ranks
    revision: Revision | None
    awaited: str | None
    is_counted: bool  # to its end


class Tally:
    """Counts over all the files of a scan."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._read = 0
        self._spare_rows, self._spare_bytes = MOST_LEFT_OUT_ROWS, _MOST_LEFT_OUT_BYTES

    def add(self, rows: int) -> None:
        self._read += rows
        self.progress(self._read, 0)

    @property
    def is_spent(self) -> bool:
        return self._spare_rows <= 0 or self._spare_bytes <= 0

    def count_left_out(self, rows: Iterator[RawRow], lint: InputLint) -> tuple[int, bool]:
        """How many of them, and whether that is all."""
        count = 0
        with suppress(Refusal):  # a fault beyond the limit is for the run that gets there
            for count, raw in enumerate(rows, 1):
                lint.add_left_out(raw)
                self._spare_rows, self._spare_bytes = self._spare_rows - 1, self._spare_bytes - len(raw.data)
                if self._spare_rows < 0 or self._spare_bytes < 0:
                    return count - 1, False
            return count, True
        return count, False


class Shared(NamedTuple):
    """By all the files of a scan."""

    before: InputIndex
    opener: SourceOpener
    lint: InputLint
    journal: Callable[[], JournalIndex]  # reads it, at the first call
    tally: Tally


class DraftChanged(Exception):
    """A file has changed before the job has any work, so there is nothing to line its rows up with."""


class _Changed(Exception):
    def __init__(self, extent: int) -> None:
        self.extent = extent  # which of the file's own is the first that differs


class FileScan:
    def __init__(self, shared: Shared, number: int, source: Source, ranks: list[int], *, wants_digests: bool) -> None:
        """`ranks` are those of its known extents. `wants_digests` is whether to note the digests of all its rows."""
        self._index, self._opener, self._lint, self._journal, self._tally = shared
        self._number = number
        self._source = source
        self._ranks = ranks
        self._known = [shared.before.extents[rank] for rank in ranks]
        self._wants_digests = wants_digests

    def read(self, room: int | None, rank: int) -> Reading:
        """Takes up to `room` new rows, under that `rank`. Raises Conflict.

        A file's first bytes may have misled. So its format is detected anew, and the old one is second choice.
        """
        file, format = self._opener.file(self._source), None
        try:
            format = self._opener.format_of(file if self._known else file._replace(tell=self._lint.note))
            return self._read_as(file._replace(format=format), room, rank)
        except Refusal:
            with suppress(Refusal):
                if self._known and format != file.format:
                    return self._read_as(file, room, rank)
            raise

    def _read_as(self, file: InputFile, room: int | None, rank: int) -> Reading:
        source = self._source
        try:
            if self._known and file.format != source.format:
                raise _Changed(0)
            return self._read_through(file, None, room, rank)
        except _Changed as changed:
            first = changed.extent
        if self._opener.config.is_draft:
            raise DraftChanged
        if first and not self._journal().has_answers(self._known[first - 1].indices[-1:]):
            first -= 1  # rows may have been put in after its last
        edit = self._find_edit(file, self._known[first:], is_limited=room is not None)
        with suppress(_Changed):
            reading = self._read_through(file, edit, room, rank)
            if reading.revision and edit.holds_for(reading.revision.rows):
                if (removed := edit.alignment.removed - len(edit.displaced)) > 0:
                    self._lint.note(f"{source.label} has lost {removed:,} of its rows that failed or had not run")
                return reading
        raise Stopped(f"{source.label} changed while it was being read")

    def _find_edit(self, file: InputFile, changed: list[Extent], *, is_limited: bool) -> Edit:
        source, config, reader = self._source, self._opener.config, reader_for(file.format)
        start, stop = changed[0].first_row, changed[-1].first_row + changed[-1].rows
        is_empty = not start and next(reader.read(file, 0), None) is None
        if is_empty and not all(self._journal().has_errors(extent.indices) for extent in changed):
            raise Refusal(
                f"{source.label} is empty, and the job had {plural(stop, 'row')} from it. "
                f"Put {'it' if stop == 1 else 'them'} back, or delete the file"
            )

        def rows() -> Iterator[RawRow]:
            whole = last_line.until_awaited(reader.read(file, start), source, lambda raw: None)
            return islice(whole, stop - start + _MOST_GAINED if is_limited else None)

        finder = EditFinder(config, self._journal(), source, changed, self._tally.progress)
        return finder.find(rows, file.format, is_in_a_folder=self._index.gathered, is_limited=is_limited)

    def _read_through(self, file: InputFile, edit: Edit | None, room: int | None, rank: int) -> Reading:
        """Raises _Changed at the first of the known extents that differs, short of the `edit`."""
        source, builder, reader = self._source, ExtentBuilder(self._number), reader_for(file.format)
        source = replace(source, format=file.format, sheet=reader.sheet_of(file))
        place_name = self._opener.origin(source, self._index).place_name
        digests = RowDigests(0) if self._wants_digests else RowDigests(edit.seen.start) if edit else None
        is_new = not self._known  # the rows being read. What the reader says of the others has been said before
        rows = reader.read(file._replace(tell=lambda message: self._lint.note(message) if is_new else None), 0)
        self._lint.begin_file(place_name, file.format)

        def take(group: list[RawRow], rank: int, digest: str | None = None) -> None:
            if digests:
                digests.add(group[max(0, digests.start - builder.rows) :])
            builder.add(group, rank, digest)
            self._tally.add(len(group))

        for known in self._known_groups(rows, edit):
            take(*known)
        is_new, awaited = True, list[RawRow]()
        rows = last_line.until_awaited(rows, source, awaited.append)
        for group in groups(islice(rows, room)):
            self._lint.add(group)
            take(group, rank)
            group.clear()  # or it would stay while the next is read
        is_new, waits_for = False, f"{place_name} {awaited[0].place}" if awaited else None
        left_out, is_counted = self._tally.count_left_out(rows, self._lint)
        found = self._described(source, file, builder)
        found.whole, found.left_out = is_counted and not left_out and not awaited, left_out
        return Reading(found, builder.finish(), Revision(digests, edit) if digests else None, waits_for, is_counted)

    def _known_groups(
        self, rows: Iterator[RawRow], edit: Edit | None
    ) -> Iterable[tuple[list[RawRow], int, str | None]]:
        """The rows that stand where the known extents stood, with each one's rank, and its digest if that holds."""
        taken = 0
        for count, (rank, extent) in enumerate(zip(self._ranks, self._known, strict=True)):
            if edit and extent.first_row >= edit.seen.start:
                stop = edit.boundary(extent.first_row + extent.rows)
                for group in groups(islice(rows, stop - taken)):
                    changed = {id(raw): raw for raw in edit.changed_among(group, taken)}
                    self._lint.add_known(raw for raw in group if id(raw) not in changed)
                    self._lint.add(changed.values())
                    taken += len(group)
                    yield group, rank, None
                if taken < stop:
                    raise _Changed(count)
            elif digest_of(group := next_group(rows, extent.rows)) == extent.digest:
                self._lint.add_known(group)
                taken += len(group)
                yield group, rank, extent.digest
            else:
                raise _Changed(count)

    def _described(self, source: Source, file: InputFile, builder: ExtentBuilder) -> Source:
        lint = self._lint
        open_row, first_open = builder.first_open or (None, None)
        has_settled_rows = bool(self._known) and source.open_row != 0
        return replace(
            source,
            requests=source.requests if has_settled_rows else bool(lint.file_has_requests or source.requests),
            data_like=lint.file_data_like or None,
            column_types=reader_for(file.format).column_types(file),
            open_row=open_row,
            open_stem=last_line.stem_of(first_open, file.format) if first_open else None,
        )
