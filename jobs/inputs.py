"""The job's input as append-only extents: counting rows, telling that they are unchanged, and reading them."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from infer.engine.errors import BadRow, Refusal
from infer.jobs.checkpoint.manifest import Extent, Manifest, Source
from infer.jobs.disk import stamp_of
from infer.jobs.errors import Conflict
from infer.jobs.formats import reader_for
from infer.jobs.formats.interface import RawRow
from infer.jobs.json_values import parse_row
from infer.jobs.spec import real_path
from infer.jobs.survey import Survey

# An extent is read whole and checked before any of its rows runs, so it must fit in memory.
EXTENT_ROWS = 16_384
EXTENT_BYTES = 16 * 2**20
STILL_WRITTEN_FOR = 60  # seconds after a file's last change


class Inputs:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._text_columns = manifest.prompt_options.text_columns
        self.awaited: str | None = None  # a last line that is still being written

    def name_files(self, paths: list[Path]) -> None:
        """Match the command's files with the job's. A file may move, and one that is gone need not be named."""
        named = {real_path(path): path for path in paths}
        unnamed = [source for source in self._manifest.sources if Path(source.path) not in named]
        known = {Path(source.path) for source in self._manifest.sources}
        for real, typed in named.items():
            if real in known:
                continue
            if moved := next((source for source in unnamed if self._has_moved(source, typed)), None):
                unnamed.remove(moved)
                moved.path = str(real)
            else:
                require_file(typed)
                reader_for(typed)
                self._manifest.sources.append(Source(os.fsencode(typed).decode(errors="replace"), str(real)))
        for source in unnamed:
            if os.path.exists(source.path):
                raise Conflict(f"the job's input was {source.name}, which this command does not name")

    def is_current(self, limit: int | None) -> bool:
        """Whether `scan` would find nothing to do."""
        enough = limit is not None and limit <= self._manifest.rows
        return not any(self._needs_scan(source, enough) for source in self._manifest.sources)

    def scan(self, limit: int | None, survey: Survey, progress: Callable[[int, int], None]) -> None:
        """Check the known rows of every file that was touched, and add the rows that are new."""
        for number, source in enumerate(self._manifest.sources):
            if not self._needs_scan(source, limit is not None and limit <= self._manifest.rows):
                continue
            stamp, done = stamp_of(Path(source.path)), 0
            survey.begin_file(self.place_name(number))
            rows = self._read(source, 0)
            for extent in [extent for extent in self._manifest.extents if extent.source == number]:
                for raw in self._checked(extent, rows):
                    survey.add(raw)
                done += extent.rows
                progress(done, 0)
            room = None if limit is None else max(0, limit - self._manifest.rows)
            awaited = self.awaited
            for group in _groups(islice(self._settled(rows, number), room)):
                self._manifest.extents.append(Extent(number, done, len(group), self._manifest.rows, _digest(group)))
                for raw in group:
                    survey.add(raw)
                done += len(group)
                progress(done, 0)
            source.whole = awaited == self.awaited and next(rows, None) is None
            source.stamp = stamp
            source.column_types = reader_for(Path(source.name)).column_types(Path(source.path), self._text_columns)

    def require_sources(self, wanted: Callable[[range], bool]) -> None:
        for number in {extent.source for extent in self._manifest.extents if wanted(extent.indices)}:
            source = self._manifest.sources[number]
            if not os.path.exists(source.path):
                raise Refusal(f"{source.path} is gone, and some of its rows have yet to run. Put it back")

    def read(self, wanted: Callable[[range], bool]) -> Iterator[tuple[Extent, list[RawRow]]]:
        """The extents that hold wanted rows, in order."""
        position, rows = None, iter(list[RawRow]())
        for extent in self._manifest.extents:
            if wanted(extent.indices):
                if position is None or position[0] != extent.source:
                    rows = self._read(self._manifest.sources[extent.source], extent.first_row)
                else:
                    rows = (
                        islice(rows, extent.first_row - position[1], None) if extent.first_row > position[1] else rows
                    )
                yield extent, self._checked(extent, rows)
                position = extent.source, extent.first_row + extent.rows

    def place_name(self, source: int) -> str:
        """Such as "prompts.jsonl line", to be followed by a number."""
        name = Path(self._manifest.sources[source].name)
        return f"{name if len(self._manifest.sources) > 1 else name.name} {reader_for(name).PLACE}"

    def _needs_scan(self, source: Source, enough_rows: bool) -> bool:
        stamp = stamp_of(Path(source.path))
        if stamp is None and not source.whole and not enough_rows:
            raise Refusal(f"{source.path} is gone, and some of its rows have yet to run. Put it back")
        return stamp is not None and (stamp != source.stamp or not (source.whole or enough_rows))

    def _read(self, source: Source, skip: int) -> Iterator[RawRow]:
        return reader_for(Path(source.name)).read(Path(source.path), skip, self._text_columns)

    def _checked(self, extent: Extent, rows: Iterator[RawRow]) -> list[RawRow]:
        group = next(_groups(islice(rows, extent.rows)), [])
        if _digest(group) != extent.digest:
            name, first = self._manifest.sources[extent.source].name, extent.first_row + 1
            raise Conflict(
                f"the input has changed: rows {first:,} to {first + extent.rows - 1:,} of {name} are not those that "
                "the job began with. Rows may only be appended, so add a corrected row at the end"
            )
        return group

    def _has_moved(self, source: Source, path: Path) -> bool:
        if not path.is_file():
            return source.name == str(path)
        number = self._manifest.sources.index(source)
        first = next((extent for extent in self._manifest.extents if extent.source == number), None)
        if first is None or reader_for(path) is not reader_for(Path(source.name)):
            return False
        rows = reader_for(path).read(path, 0, self._text_columns)
        return _digest(next(_groups(islice(rows, first.rows)), [])) == first.digest

    def _settled(self, rows: Iterator[RawRow], source: int) -> Iterator[RawRow]:
        for raw in rows:
            if raw.unterminated and _still_being_written(raw, self._manifest.sources[source].path):
                self.awaited = f"{self.place_name(source)} {raw.place}"
                return
            yield raw


def require_file(path: Path) -> None:
    if path.is_dir():
        raise Refusal(f"{path} is a folder. Name the files in it, as in {path}/*.jsonl")
    if not path.exists():
        raise Refusal(f"there is no input file {path}. Check the path")
    if not path.is_file():
        raise Refusal(f"{path} is not a regular file, and a job reads its input more than once. Save it to one")


def _still_being_written(raw: RawRow, path: str) -> bool:
    try:
        parse_row(raw.data)
    except BadRow as error:
        return error.code == "invalid_json" and abs(time.time() - os.stat(path).st_mtime) < STILL_WRITTEN_FOR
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
    return hashlib.sha256(b"\n".join([raw.data for raw in group])).hexdigest()[:32]
