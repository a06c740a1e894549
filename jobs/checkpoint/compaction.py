"""Compacts the journal: all that still counts is written to one segment, of a new generation.

Nothing reads that generation until a manifest names it, and the old one is deleted only then. So a crash at any point
leaves one of the two whole. A mended input takes the same path, with its records renumbered on the way.
"""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from infer.engine.core.report import Progress
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.journal import Entry, Segment, row_entry
from infer.jobs.checkpoint.journal_index import JournalIndex, Outcome

MOST_SMALL_SEGMENTS = 16
_REMOVERS = 16  # threads
_SMALL = 2**20  # bytes
_MOST_WASTE, _LEAST_WORTH_SAVING = 0.2, 2**16  # as a share of the records' bytes, and in bytes


class Edits:
    """What becomes of the journal's entries. This base class keeps them as they are."""

    def record(self, index: int, record: bytes, outcome: Outcome) -> tuple[int, bytes, Outcome] | None:
        """None drops it."""
        return index, record, outcome

    def half_written(self, index: int) -> int | None:
        """The row's new index, or None to drop its half-written answers."""
        return index


class Generation(NamedTuple):
    name: str
    journal: JournalIndex
    supersedes: list[Path]

    def adopt(self, checkpoint: Checkpoint) -> None:
        """In memory. It counts once the manifest is saved."""
        checkpoint.close()
        checkpoint.journal, checkpoint.manifest.runs.generation = self.journal, self.name
        checkpoint.count_records()

    def remove_superseded(self, progress: Progress) -> None:
        """Several at once, since each waits for the disk or the file server."""
        with ThreadPoolExecutor(_REMOVERS) as pool:
            for done in range(0, len(self.supersedes), 1024):
                progress(done, len(self.supersedes))
                list(pool.map(_remove, self.supersedes[done : done + 1024]))


def _remove(path: Path) -> None:
    with suppress(OSError):  # the next compaction tries again
        path.unlink()


def has_many_segments(checkpoint: Checkpoint, writers: int = 1) -> bool:
    """Every run of each of the `writers` leaves one. Large ones are few for what they hold, and costly to copy."""
    return sum(path.stat().st_size < _SMALL for path in checkpoint.folder.segments()) > MOST_SMALL_SEGMENTS * writers


def is_worthwhile(checkpoint: Checkpoint) -> bool:
    """For a whole job whose journal has been read."""
    journal, size = checkpoint.journal, sum(path.stat().st_size for path in checkpoint.folder.segments())
    wasted = size - journal.record_bytes > max(_LEAST_WORTH_SAVING, _MOST_WASTE * journal.record_bytes)
    return bool(journal.damaged) or (wasted and not any(journal.unfinished())) or has_many_segments(checkpoint)


def write_generation(checkpoint: Checkpoint, edits: Edits, progress: Progress) -> Generation:
    """For a whole job whose journal has been read, and that no other process is adding to."""
    generation = Generation(secrets.token_hex(4), JournalIndex(), checkpoint.folder.segments())
    with closing(Segment(checkpoint.folder, generation.name)) as segment:
        generation.journal.segments.append(segment.path)
        try:
            for count, entry in enumerate(_entries(checkpoint.journal, edits)):
                if not count % 1024:
                    progress(count, checkpoint.journal.totals.rows)
                generation.journal.apply(segment.write(entry), *entry)
            segment.append([])
        except BaseException:
            with suppress(OSError):
                segment.path.unlink()
            raise
    return generation


def _entries(journal: JournalIndex, edits: Edits) -> Iterator[Entry]:
    for index, reasons in enumerate(journal.reasons):
        if reasons and (edited := edits.record(index, *journal.record_with_outcome(index))):
            new_index, record, outcome = edited
            yield outcome.header(new_index, journal.attempts[index]), record
            if earlier := journal.retries_of(index)[:-1]:
                yield ["retries", new_index, earlier], b"null"
    for index, attempt, answers in journal.unfinished():
        if (moved := edits.half_written(index)) is not None:
            if digest := journal.half_written_digests.get(index):
                yield row_entry(moved, digest)
            for sample, answer in answers.items():
                kind, payload = answer.entry_from(0)
                yield [kind, moved, attempt, sample, 0], payload
    yield ["counters"], orjson.dumps(journal.counters())
