"""What the journal adds up to: where each row's record lies, the half-written answers, and running totals."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from infer.engine.core.report import Progress
from infer.jobs.checkpoint import journal
from infer.jobs.checkpoint.partial_output import PARTIAL_KINDS, PartialOutput
from infer.jobs.checkpoint.row_set import ALL_ROWS, RowSet
from infer.jobs.core.errors import Failure
from infer.jobs.core.status import NEVER_QUITE, Status


class Outcome(NamedTuple):
    """What the totals need of a record. The journal keeps it beside the record, so a resume parses no records."""

    prompt_tokens: int
    error_code: str | None
    samples: Sequence[Sequence[Any]]  # (finish reason, the limit if that is `length`, tokens)


class Totals:
    def __init__(self) -> None:
        self.rows = 0
        self.errors = 0
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.error_codes: Counter[str] = Counter()
        self.finish_reasons: Counter[str] = Counter()
        self.length_limits: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()

    def add(self, outcome: Outcome, weight: int = 1) -> None:
        """A weight of -1 takes back a record that a retry has replaced."""
        self.rows += weight
        self.prompt_tokens += weight * outcome.prompt_tokens
        if outcome.error_code:
            self.errors += weight
            self.error_codes[outcome.error_code] += weight
        for reason, limit, tokens in outcome.samples:
            self.finish_reasons[reason] += weight
            if limit:
                self.length_limits[limit] += weight
            if reason != "error":
                self.completion_tokens += weight * tokens
                self._lengths[tokens] += weight

    def length_percentiles(self) -> dict[str, int]:
        total, seen, found = self._lengths.total(), 0, dict[str, int]()
        for length, count in sorted((+self._lengths).items()):
            seen += count
            for name, percent in (("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)):
                if seen * 100 >= percent * total:
                    found.setdefault(name, length)
        return found


REASON_BITS = {"stop": 1, "length": 2, "repetition": 4, "error": 8}
_NO_RECORDS = re.compile(rb"\0+")
_OFFSET_BITS = 42
_MOST_OPEN_FILES = 128


class JournalIndex:
    """It holds 13 bytes a row, and never the records. Of a row's records, the first of the latest attempt counts."""

    def __init__(self, rows: RowSet = ALL_ROWS) -> None:
        """The arrays go by a row's slot in `rows`, which in a whole job is its index."""
        self.rows = rows
        self.totals = Totals()
        self.reasons = bytearray()  # for each row, the REASON_BITS of its samples; 0 without a record
        self.attempts = array("I")
        self.half_written: dict[tuple[int, int], dict[int, PartialOutput]] = {}  # by (index, attempt), then by sample
        self.segments: list[Path] = []
        self._places = array("q")
        self._earlier_retries: dict[int, tuple[int, ...]] = {}  # only of rows that have been through several
        self._counters: dict[int, dict[str, float]] = {}
        self._files: dict[int, BinaryIO] = {}

    @classmethod
    def replay(
        cls,
        segments: list[Path],
        progress: Progress = lambda done, total: None,
        rows: RowSet = ALL_ROWS,
    ) -> "JournalIndex":
        index, sizes = cls(rows), [path.stat().st_size for path in segments]
        for number, path in enumerate(segments):
            index.segments.append(path)
            for count, (offset, header, payload) in enumerate(journal.read_segment(path)):
                index.apply(offset, header, payload)
                if not count % 4096:
                    progress(sum(sizes[:number]) + offset, sum(sizes))
        return index

    def apply(self, offset: int, header: list[Any], payload: bytes) -> None:
        """Takes in an entry of the last of the `segments`."""
        segment = len(self.segments) - 1
        kind, *fields = header
        if kind == "record":
            self._add_record(fields[0], fields[1], Outcome(*fields[2:5]), segment << _OFFSET_BITS | offset)
        elif kind in PARTIAL_KINDS:
            index, attempt, sample, start = fields
            if not self._has_record(self.rows.slot(index), attempt):
                answer = self.half_written.setdefault((index, attempt), {}).setdefault(sample, PartialOutput())
                answer.take_entry(kind, start, payload)
        elif kind == "counters":
            self._counters[segment] = orjson.loads(payload)

    def make_room(self, stop: int) -> None:
        """For the rows whose index is below `stop`."""
        more = max(0, self.rows.count_below(stop) - len(self.reasons))
        self.reasons += bytes(more)
        self.attempts.frombytes(bytes(more * self.attempts.itemsize))
        self._places.frombytes(bytes(more * self._places.itemsize))

    def counters(self) -> Counter[str]:
        """Each segment's last figures, summed."""
        totals: Counter[str] = Counter()
        for figures in self._counters.values():
            totals.update(figures)
        return totals

    def status(self, total: int) -> Status:
        """The figures of a job, or a shard, of `total` rows."""
        totals, counters = self.totals, self.counters()
        return Status(
            output="",
            model="",
            total=total,
            queued=total - totals.rows,
            finished=totals.rows,
            errors=totals.errors,
            prompt_tokens=totals.prompt_tokens,
            computed_prompt_tokens=counters["computed_prompt_tokens"],
            completion_tokens=totals.completion_tokens + self._half_written_tokens(),
            swap_outs=counters["swap_outs"],
            recomputes=counters["recomputes"],
            load_seconds=float(counters["load_seconds"]),
            run_seconds=float(counters["run_seconds"]),
            progress=min(NEVER_QUITE, totals.rows / max(1, total)),
            finish_reasons=dict(+totals.finish_reasons),
            length_limits=dict(+totals.length_limits),
            error_codes=dict(+totals.error_codes),
            lengths=totals.length_percentiles(),
        )

    def retries_of(self, index: int) -> tuple[int, ...]:
        attempt = self.attempts[self.rows.slot(index)]
        return (*self._earlier_retries.get(index, ()), attempt) if attempt else ()

    def _half_written_tokens(self) -> int:
        """Of rows that have no record."""
        firsts = (answers for (_, attempt), answers in self.half_written.items() if not attempt)
        return sum(len(answer) for answers in firsts for answer in answers.values())

    def without_record(self, start: int, stop: int) -> Iterator[range]:
        """The runs of such rows, among those indices. For a whole job's index."""
        known = max(start, min(stop, len(self.reasons)))
        yield from (range(*found.span()) for found in _NO_RECORDS.finditer(self.reasons, start, known))
        yield range(known, stop)

    def record(self, index: int) -> bytes:
        return self._entry(index)[1]

    def outcome(self, index: int) -> Outcome:
        return Outcome(*orjson.loads(self._entry(index)[0])[3:6])

    def records(self) -> Iterator[tuple[int, bytes]]:
        """In input order."""
        return ((index, self.record(index)) for index, reasons in zip(self.rows, self.reasons, strict=False) if reasons)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _has_record(self, slot: int, attempt: int) -> bool:
        """Whether that attempt, or a later one, has a record. Also true of another shard's row."""
        return slot < 0 or (slot < len(self.reasons) and self.reasons[slot] > 0 and self.attempts[slot] >= attempt)

    def _add_record(self, index: int, attempt: int, outcome: Outcome, place: int) -> None:
        if (slot := self.rows.slot(index)) >= len(self.reasons):
            self.make_room(index + 4096)
        elif self._has_record(slot, attempt):
            return
        elif self.reasons[slot]:
            self.totals.add(self.outcome(index), -1)
            if self.attempts[slot]:
                self._earlier_retries[index] = self.retries_of(index)
        self.totals.add(outcome)
        reasons = 0
        for sample in outcome.samples:
            reasons |= REASON_BITS[sample[0]]
        self.reasons[slot], self.attempts[slot], self._places[slot] = reasons, attempt, place
        self.half_written.pop((index, attempt), None)

    def _entry(self, index: int) -> tuple[bytes, bytes]:
        segment, offset = divmod(self._places[self.rows.slot(index)], 1 << _OFFSET_BITS)
        if (file := self._files.get(segment)) is None:
            if len(self._files) == _MOST_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            file = self._files[segment] = self.segments[segment].open("rb")
        file.seek(offset)
        if entry := journal.parse_entry(file.readline()):
            return entry
        raise Failure(f"{self.segments[segment]} was damaged while the job ran. Run it again to make up the loss")
