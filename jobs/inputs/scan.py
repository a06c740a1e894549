"""Scans the input before a run: finds the files that must be read, and puts their readings together."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.core.report import Progress
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Extent, InputIndex, Source
from infer.jobs.core.atomic_files import looks_the_same
from infer.jobs.core.errors import Conflict
from infer.jobs.formats import DOCUMENT, locations
from infer.jobs.inputs.file_scan import FileScan, Reading, Shared, Tally
from infer.jobs.inputs.identity import identity_of
from infer.jobs.inputs.mending import Fate, Revision, Unrelated, fates
from infer.jobs.inputs.sources import UNREAD, SourceOpener, gone
from infer.jobs.requests.input_lint import InputLint
from infer.jobs.requests.row_sizes import RowSizes


class Scanned(NamedTuple):
    """The input as it is now. The scan changes nothing, so that a stop may leave it behind at any point."""

    inputs: InputIndex
    fate: Callable[[int], Fate | None] | None  # of each old index, if the journal must be rewritten to match
    displaced: list[int]  # the old indices of good records whose rows, last lines with no line end, were replaced
    awaited: str | None  # a last line that is still being written
    seconds: float
    sizes: RowSizes  # of the rows that are new


def needs_scan(source: Source, stamp: list[int] | None, index: InputIndex, enough_rows: bool) -> bool:
    """`stamp` is the file's now. `enough_rows` is whether the job has all that --limit allows."""
    if source.problem:
        return True
    if stamp is None:  # in a folder, that it went is noted, since a file that takes its name is then a new one
        return not source.gone and (index.gathered or source.format == DOCUMENT or not (source.whole or enough_rows))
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
        self._journal = journal
        self._shared = Shared(index, opener, lint, journal, Tally(progress))
        self._sources = [replace(source) for source in index.sources]
        self._ranks: dict[int, list[int]] = {}  # for each source, where its extents are in the old list
        for rank, extent in enumerate(index.extents):
            self._ranks.setdefault(extent.source, []).append(rank)
        self._readings: dict[int, Reading] = {}
        self._rows, self._next_rank = index.rows, len(index.extents)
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
        fate = fates(replace(self._old), new, revisions) if revisions else None
        displaced = [index for each in revisions.values() if each.edit for index in each.edit.displaced]
        return Scanned(new, fate, displaced, awaited, time.monotonic() - began, self._shared.lint.sizes)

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

    def _drop_if_failed(self, number: int) -> None:
        """To delete a document that failed is to drop its row. One that has not run may only be out of reach."""
        for extent in filter(lambda each: self._journal().has_errors(each.indices), self._known(number)):
            if self._journal().record_with_outcome(extent.first_index)[1].error_code != UNREAD:
                source = self._sources[number]
                self._shared.lint.note(f"{source.label} had failed and is gone, so the job drops its row")
                self._take(number, Reading(source, [], Revision.without(extent.rows), None, True))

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
            if source.format == DOCUMENT and not source.gone:
                self._drop_if_failed(number)
            self._note_gone(source)
        elif needs_scan(source, stamp, self._old, self._room == 0) or self._wants_digests(source, self._known(number)):
            self._take(number, self._scan(number, stamp))
        return stamp is not None

    def _known(self, number: int) -> list[Extent]:
        return [self._old.extents[rank] for rank in self._ranks.get(number, ())]

    def _take(self, number: int, reading: Reading | None) -> None:
        source = self._sources[number]
        if reading is None:
            self._sources.append(Source(source.label, source.path))
            source.path, source.identity, source.gone, source.problem = "", None, True, None
            return
        known = sum(extent.rows for extent in self._known(number))
        self._rows += sum(extent.rows for _, extent in reading.extents) - known
        self._next_rank = max([self._next_rank, *(rank + 1 for rank, _ in reading.extents)])
        self._sources[number], self._readings[number] = reading.source, reading

    def _scan(self, number: int, stamp: list[int]) -> Reading | None:
        """None if it turns out to be a new file, in the place of one that had gone or moved."""
        source, known = self._sources[number], self._known(number)
        identity = identity_of(source.path)
        is_the_same = looks_the_same(stamp, source.stamp) or bool(
            identity and identity[1] and identity == source.identity
        )
        was_away = bool(known) and source.gone and self._old.gathered
        may_be_new = was_away and not is_the_same
        seeks_new_rows = self._limit != 0  # a retry does not, and has asked for the file to be put back
        if may_be_new and seeks_new_rows and source.whole and all(map(self._has_answers, known)):
            return None
        ranks, wants_digests = self._ranks.get(number, []), self._wants_digests(source, known)
        try:
            scan = FileScan(self._shared, number, source, ranks, wants_digests=wants_digests)
            reading = scan.read(self._room, self._next_rank)
        except Conflict as conflict:
            if may_be_new or (isinstance(conflict, Unrelated) and (source.renamed or was_away)):
                return None
            raise
        found = replace(reading.source, stamp=stamp, identity=identity, renamed=False, gone=False, problem=None)
        return reading._replace(source=found)

    def _has_answers(self, extent: Extent) -> bool:
        return self._journal().has_answers(extent.indices)

    def _wants_digests(self, source: Source, known: list[Extent]) -> bool:
        """They also show which rows got an error only because the file could not be read then."""
        if known and (source.gone or source.problem or source.renamed) and self._journal().totals.error_codes[UNREAD]:
            return True
        return self._adds_digests and any(self._journal().lacks_digests(extent.indices) for extent in known)

    def _count_unreached(self, source: Source) -> bool:
        """Returns whether it was counted to its end."""
        source.left_out, is_counted, opener, tally = 0, False, self._shared.opener, self._shared.tally
        with suppress(Refusal):
            if source.path and not locations.is_url(source.path) and not tally.is_spent:
                format = opener.format_of(opener.file(source))
                rows = opener.rows(replace(source, format=format))
                source.left_out, is_counted = tally.count_left_out(rows, self._shared.lint)
        return is_counted
