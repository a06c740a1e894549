"""The job's input as append-only extents: counting rows, telling that they are unchanged, and reading them."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.report import Progress
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.checkpoint.manifest import DIGEST_DIGITS, Extent, InputIndex, Source
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.errors import Conflict
from infer.jobs.core.json_values import parse_row
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.status import Observer
from infer.jobs.formats import locations, reader_for
from infer.jobs.formats.detect import format_of
from infer.jobs.formats.interface import InputFile, RawRow
from infer.jobs.inputs.listing import Listing
from infer.jobs.inputs.matching import match_files
from infer.jobs.requests.input_lint import InputLint
from infer.jobs.requests.row_parser import BATCH_BYTES, BATCH_ROWS, Origin, RowBatch, RowParser

# An extent is read whole and checked before any of its rows runs, so it must fit in memory.
EXTENT_ROWS = 16_384
EXTENT_BYTES = 16 * 2**20
STILL_WRITTEN_FOR = 60  # seconds after a file's last change


class Inputs:
    def __init__(self, config: JobConfig, index: InputIndex) -> None:
        self._config = config
        self._index = index
        self._options = config.input_options
        self._parser = RowParser(config)
        self._notes: list[str] = []
        self.awaited: str | None = None  # a last line that is still being written
        self.counting_seconds = 0.0

    def name_files(self, listing: Listing) -> None:
        self._notes = listing.notes() + match_files(self._index, listing, self._rows_of, self._config.is_draft)

    def copy_pipes(self, listing: Listing, folder: Path, monitor: Monitor) -> None:
        """If nothing comes through a pipe, as when the command is typed again without it, the job's copy serves."""
        for pipe in listing.pipes:
            source = next(source for source in self._index.sources if source.piped and source.name == pipe.name)
            copy = None
            if not pipe.is_terminal:
                copy = monitor.run(f"reading {pipe.name}", "bytes", partial(pipe.copy_to, folder))
                monitor.tick()  # a signal that ends the run may have ended the pipe too, before its time
            if source.path and not (copy and copy.stat().st_size):
                monitor.observer.notice(
                    f"nothing came from {pipe.name}, so the job goes on with what it had from there"
                )
            elif copy is None:
                raise Refusal("standard input is a terminal. Pipe the rows in, or name a file")
            else:
                source.path = str(copy)

    @property
    def lacks_a_copy(self) -> bool:
        return any(not source.path for source in self._index.sources)

    def is_current(self, limit: int | None) -> bool:
        """Whether `count` would find nothing to do."""
        return not any(self._stamp_to_scan(source, limit) for source in self._index.sources)

    def count(self, limit: int | None, observer: Observer, progress: Progress = lambda done, total: None) -> None:
        """Checks the known rows of every file that was touched, adds the rows that are new, and lints them."""
        lint, known_rows, began = InputLint(self._config), self._index.rows, time.monotonic()
        self._scan(limit, lint, progress)
        if self._index.rows > known_rows or not known_rows:
            lint.conclude(observer, first_look=not known_rows, names=(source.name for source in self._index.sources))
        self.counting_seconds = time.monotonic() - began

    def require_sources(self, wanted: Callable[[range], bool]) -> None:
        for number in {extent.source for extent in self._index.extents if wanted(extent.indices)}:
            source = self._index.sources[number]
            if not locations.stamp(source.path):
                raise _gone(source)

    def read(self, wanted: Callable[[range], bool]) -> Iterator[tuple[Extent, list[RawRow]]]:
        """The extents that hold wanted rows, in order."""
        position, rows = None, iter(list[RawRow]())
        for extent in self._index.extents:
            if wanted(extent.indices):
                gap = extent.first_row - position[1] if position and position[0] == extent.source else None
                if gap is None or self._should_seek(extent, gap):
                    rows = self._rows_from(extent)
                else:
                    next(islice(rows, gap, gap), None)  # passes over that many
                yield extent, self._checked(extent, rows)
                position = extent.source, extent.first_row + extent.rows

    def batches(self, todo: Todo) -> Iterator[RowBatch]:
        """The rows that are to run, in order."""
        for extent, raws in self.read(todo.any_of):
            batch, size = RowBatch(self._origin(extent.source), []), 0
            for index, raw in zip(extent.indices, raws, strict=True):
                if index in todo:
                    batch.rows.append((index, todo.retries_of(index), raw))
                    size += len(raw.data)
                if len(batch.rows) == BATCH_ROWS or size >= BATCH_BYTES:
                    yield batch
                    batch, size = RowBatch(batch.origin, []), 0
            if batch.rows:
                yield batch

    def _origin(self, number: int) -> Origin:
        source = self._index.sources[number]
        name = source.name if len(self._index.sources) > 1 else locations.base_name(source.name)
        return Origin(f"{name} {reader_for(source.format).place}", source.requests)

    def _should_seek(self, extent: Extent, gap: int) -> bool:
        """Whether to open the file anew is quicker than to read through so many rows."""
        if self._index.sources[extent.source].format == "parquet":  # which decodes its row group from the start
            return gap > 8 * EXTENT_ROWS
        return gap > 0 and self._bookmark(extent) is not None

    def _bookmark(self, extent: Extent) -> tuple[int, int] | None:
        """Where the extent begins, while the file is untouched. Otherwise the same rows may lie at other offsets."""
        source = self._index.sources[extent.source]
        return (extent.offset, extent.place) if extent.offset and locations.stamp(source.path) == source.stamp else None

    def _rows_from(self, extent: Extent) -> Iterator[RawRow]:
        source = self._index.sources[extent.source]
        file = self._file(source)._replace(bookmark=self._bookmark(extent))
        return reader_for(source.format).read(file, extent.first_row)

    def _scan(self, limit: int | None, lint: InputLint, progress: Progress) -> None:
        for note in self._notes:
            lint.note(note)
        known: dict[int, list[int]] = {}  # where each file's extents are in the list
        for at, extent in enumerate(self._index.extents):
            known.setdefault(extent.source, []).append(at)
        for number, source in enumerate(self._index.sources):
            if stamp := self._stamp_to_scan(source, limit):
                source.stamp = None  # a stop in mid-scan leaves extents that the old one does not stand for
                self._scan_file(number, known.get(number, []), limit, lint, progress)
                source.stamp = stamp

    def _scan_file(self, number: int, known: list[int], limit: int | None, lint: InputLint, progress: Progress) -> None:
        source, done = self._index.sources[number], 0
        file = self._file(source)._replace(tell=lint.note)
        if not known:
            source.format = self._format_of(file)
            file = file._replace(format=source.format)
        reader = reader_for(source.format)
        lint.begin_file(self._origin(number).place_name)
        rows = reader.read(file, 0)
        extents = self._index.extents
        for at in known:
            lint.add(group := self._checked(extents[at], rows))
            extents[at] = _bookmarked(extents[at], group[0])
            done += len(group)
            progress(lint.rows, 0)
        room = None if limit is None else max(0, limit - self._index.rows)
        awaited = self.awaited
        for group in _groups(islice(self._complete_rows(rows, number), room)):
            extents.append(_bookmarked(Extent(number, done, len(group), self._index.rows, _digest(group)), group[0]))
            lint.add(group)
            done += len(group)
            progress(lint.rows, 0)
        source.whole = awaited == self.awaited and next(rows, None) is None
        source.requests = bool(lint.file_has_requests)
        source.column_types = reader.column_types(file)

    def _stamp_to_scan(self, source: Source, limit: int | None) -> list[int] | None:
        """The file's stamp, if there is reason to read it."""
        enough_rows = limit is not None and limit <= self._index.rows
        if enough_rows and not source.format:  # the job has yet to reach it
            return None
        stamp = locations.stamp(source.path) if source.path else None
        if stamp is None and not source.whole and not enough_rows:
            raise _gone(source)
        return stamp if stamp != source.stamp or not (source.whole or enough_rows) else None

    def _file(self, source: Source) -> InputFile:
        columns = self._parser.prompt_columns, self._parser.text_columns
        return InputFile(source.name, source.path, source.format, self._options.encoding, *columns)

    def _rows_of(self, source: Source) -> Iterator[RawRow]:
        return reader_for(source.format).read(self._file(source), 0)

    def _format_of(self, file: InputFile) -> str:
        return format_of(file._replace(format=self._options.input_format or ""))

    def _checked(self, extent: Extent, rows: Iterator[RawRow]) -> list[RawRow]:
        source = self._index.sources[extent.source]
        try:
            group = next(_groups(islice(rows, extent.rows)), [])
        except Refusal:
            # A file that merely cannot be read just now is no conflict, or --overwrite would wipe the job for it.
            if self._format_of(self._file(source)) == source.format:
                raise
            group = []
        if _digest(group) != extent.digest:
            name, first = source.name, extent.first_row + 1
            raise Conflict(
                f"the input has changed: rows {first:,} to {first + extent.rows - 1:,} of {name} are not those that "
                "the job began with. Rows may only be appended, so add a corrected row at the end"
            )
        return group

    def _complete_rows(self, rows: Iterator[RawRow], source: int) -> Iterator[RawRow]:
        for raw in rows:
            if raw.unterminated and _still_being_written(raw, self._index.sources[source]):
                self.awaited = f"{self._origin(source).place_name} {raw.place}"
                return
            yield raw


def _bookmarked(extent: Extent, first: RawRow) -> Extent:
    return extent._replace(offset=first.offset, place=first.place)


def _gone(source: Source) -> Refusal:
    if source.piped:
        return Refusal(f"the job has no whole copy of {source.name}. Run its first command again, with the same input")
    name = locations.shown_name(source.path)
    if locations.is_url(source.path):
        return Refusal(f"{name} is gone or cannot be reached, and some of its rows have yet to run")
    return Refusal(f"{name} is gone, and some of its rows have yet to run. Put it back")


def _still_being_written(raw: RawRow, source: Source) -> bool:
    if source.piped or locations.is_url(source.path):
        return False
    try:
        parse_row(b"" if raw.problem else raw.data)
    except BadRow as error:
        return error.code == "invalid_json" and abs(time.time() - os.stat(source.path).st_mtime) < STILL_WRITTEN_FOR
    return False


def _groups(rows: Iterator[RawRow]) -> Iterator[list[RawRow]]:
    group: list[RawRow] = []
    size = 0
    for raw in rows:
        group.append(raw)
        size += len(raw.data)
        if len(group) == EXTENT_ROWS or size >= EXTENT_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _digest(group: list[RawRow]) -> str:
    return hashlib.sha256(b"\n".join([raw.data for raw in group])).hexdigest()[:DIGEST_DIGITS]
