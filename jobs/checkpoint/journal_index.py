"""Running totals over a job's records.

What the journal adds up to: where each row's record lies, the half-written answers, and the totals.
"""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from infer.jobs.checkpoint import journal
from infer.jobs.checkpoint.journal import KINDS, Answer
from infer.jobs.checkpoint.row_set import ALL_ROWS, RowSet
from infer.jobs.core.errors import Failure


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
        self.endings: Counter[tuple[str, str | None]] = Counter()
        self._lengths: Counter[int] = Counter()

    def add(self, outcome: Outcome, weight: int = 1) -> None:
        """A weight of -1 takes back a record that a retry has replaced."""
        self.rows += weight
        self.prompt_tokens += weight * outcome.prompt_tokens
        if outcome.error_code:
            self.errors += weight
            self.error_codes[outcome.error_code] += weight
        for reason, limit, tokens in outcome.samples:
            self.endings[reason, limit] += weight
            if reason != "error":
                self.completion_tokens += weight * tokens
                self._lengths[tokens] += weight

    def finish_reasons(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for (reason, _), count in self.endings.items():
            counts[reason] += count
        return dict(+counts)

    def length_limits(self) -> dict[str, int]:
        return {limit: count for (_, limit), count in self.endings.items() if limit and count}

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
    """Holds 13 bytes a row, and never the records. Of a row's records, the first of the latest attempt counts."""

    def __init__(self, share: RowSet = ALL_ROWS) -> None:
        """The arrays go by a row's slot in `share`, which in a whole job is its index."""
        self.share = share
        self.totals = Totals()
        self.reasons = bytearray()  # for each row, the REASON_BITS of its samples; 0 without a record
        self.attempts = array("I")
        self.half_written: dict[tuple[int, int], dict[int, Answer]] = {}  # by (index, attempt), then by sample
        self.segments: list[Path] = []
        self._places = array("q")
        self._earlier_retries: dict[int, tuple[int, ...]] = {}  # only of rows that have been through several
        self._counters: dict[int, dict[str, float]] = {}
        self._files: dict[int, BinaryIO] = {}

    @classmethod
    def replay(
        cls,
        segments: list[Path],
        progress: Callable[[int, int], None] = lambda done, total: None,
        share: RowSet = ALL_ROWS,
    ) -> "JournalIndex":
        ledger, sizes = cls(share), [path.stat().st_size for path in segments]
        for path in segments:
            number = ledger.add_segment(path)
            for count, (offset, header, payload) in enumerate(journal.read_segment(path)):
                ledger.apply(number, offset, header, payload)
                if not count % 4096:
                    progress(sum(sizes[:number]) + offset, sum(sizes))
        return ledger

    def add_segment(self, path: Path) -> int:
        self.segments.append(path)
        return len(self.segments) - 1

    def apply(self, segment: int, offset: int, header: list[Any], payload: bytes) -> None:
        kind, *fields = header
        if kind == "record":
            self._add_record(fields[0], fields[1], Outcome(*fields[2:5]), segment << _OFFSET_BITS | offset)
        elif kind in KINDS:
            index, attempt, sample, start = fields
            if not self._is_settled(self.share.slot(index), attempt):
                answer = self.half_written.setdefault((index, attempt), {}).setdefault(sample, Answer())
                answer.take_entry(kind, start, payload)
        elif kind == "counters":
            self._counters[segment] = orjson.loads(payload)

    def make_room(self, rows: int) -> None:
        more = max(0, self.share.count_below(rows) - len(self.reasons))
        self.reasons += bytes(more)
        self.attempts.frombytes(bytes(more * self.attempts.itemsize))
        self._places.frombytes(bytes(more * self._places.itemsize))

    def counters(self) -> Counter[str]:
        """Each segment's last figures, summed."""
        totals: Counter[str] = Counter()
        for figures in self._counters.values():
            totals.update(figures)
        return totals

    def retries_of(self, index: int) -> tuple[int, ...]:
        attempt = self.attempts[self.share.slot(index)]
        return (*self._earlier_retries.get(index, ()), attempt) if attempt else ()

    def half_written_tokens(self) -> int:
        """Of rows that have no record."""
        firsts = (answers for (_, attempt), answers in self.half_written.items() if not attempt)
        return sum(len(answer) for answers in firsts for answer in answers.values())

    def without_record(self, start: int, stop: int) -> Iterator[range]:
        """The runs of such rows, among those indices. For a whole job's ledger."""
        known = max(start, min(stop, len(self.reasons)))
        yield from (range(*found.span()) for found in _NO_RECORDS.finditer(self.reasons, start, known))
        yield range(known, stop)

    def record(self, index: int) -> bytes:
        return self._entry(index)[1]

    def outcome(self, index: int) -> Outcome:
        return Outcome(*orjson.loads(self._entry(index)[0])[3:6])

    def records(self) -> Iterator[tuple[int, bytes]]:
        """In input order."""
        return (
            (index, self.record(index)) for index, reasons in zip(self.share, self.reasons, strict=False) if reasons
        )

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _is_settled(self, slot: int, attempt: int) -> bool:
        """Also true of another's row."""
        return slot < 0 or (slot < len(self.reasons) and self.reasons[slot] > 0 and self.attempts[slot] >= attempt)

    def _add_record(self, index: int, attempt: int, outcome: Outcome, place: int) -> None:
        if (slot := self.share.slot(index)) >= len(self.reasons):
            self.make_room(index + 4096)
        elif self._is_settled(slot, attempt):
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
        segment, offset = divmod(self._places[self.share.slot(index)], 1 << _OFFSET_BITS)
        if (file := self._files.get(segment)) is None:
            if len(self._files) == _MOST_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            file = self._files[segment] = self.segments[segment].open("rb")
        file.seek(offset)
        if entry := journal.parse_entry(file.readline()):
            return entry
        raise Failure(f"{self.segments[segment]} was damaged while the job ran. Run it again to make up the loss")
