"""What the journal adds up to: where each row's record lies, the half-written answers, and the totals."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from infer.jobs.checkpoint import journal
from infer.jobs.checkpoint.answers import KINDS, Answer
from infer.jobs.checkpoint.tally import Outcome, Tally
from infer.jobs.errors import Failure

REASON_BITS = {"stop": 1, "length": 2, "repetition": 4, "error": 8}
_OFFSET_BITS = 42
_MOST_OPEN_FILES = 32


class Ledger:
    """Holds 13 bytes a row, and never the records. Of a row's records, the first of the latest attempt counts."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.reasons = bytearray()  # for each row, the REASON_BITS of its samples; 0 without a record
        self.attempts = array("I")
        self.half_written: dict[tuple[int, int], dict[int, Answer]] = {}  # by (index, attempt), then by sample
        self._places = array("q")
        self._earlier_retries: dict[int, tuple[int, ...]] = {}  # only of rows that have been through several
        self._segments: list[Path] = []
        self._counters: dict[int, dict[str, float]] = {}
        self._files: dict[int, BinaryIO] = {}

    @classmethod
    def replay(cls, segments: list[Path], progress: Callable[[int, int], None] = lambda done, total: None) -> "Ledger":
        ledger, sizes = cls(), [path.stat().st_size for path in segments]
        for path in segments:
            number = ledger.add_segment(path)
            for count, (offset, header, payload) in enumerate(journal.read_segment(path)):
                ledger.apply(number, offset, header, payload)
                if not count % 4096:
                    progress(sum(sizes[:number]) + offset, sum(sizes))
        return ledger

    def add_segment(self, path: Path) -> int:
        self._segments.append(path)
        return len(self._segments) - 1

    def apply(self, segment: int, offset: int, header: list[Any], payload: bytes) -> None:
        kind, *fields = header
        if kind == "record":
            self._add_record(fields[0], fields[1], Outcome(*fields[2:5]), segment << _OFFSET_BITS | offset)
        elif kind in KINDS:
            index, attempt, sample, start = fields
            if not self._is_settled(index, attempt):
                answer = self.half_written.setdefault((index, attempt), {}).setdefault(sample, Answer())
                answer.take_entry(kind, start, payload)
        elif kind == "counters":
            self._counters[segment] = orjson.loads(payload)

    def make_room(self, rows: int) -> None:
        more = max(0, rows - len(self.reasons))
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
        return (*self._earlier_retries.get(index, ()), self.attempts[index]) if self.attempts[index] else ()

    def half_written_tokens(self) -> int:
        """Of rows that have no record."""
        firsts = (answers for (_, attempt), answers in self.half_written.items() if not attempt)
        return sum(len(answer) for answers in firsts for answer in answers.values())

    def record(self, index: int) -> bytes:
        return self._entry(index)[1]

    def outcome(self, index: int) -> Outcome:
        return Outcome(*orjson.loads(self._entry(index)[0])[3:6])

    def records(self) -> Iterator[tuple[int, bytes]]:
        """In input order."""
        return ((index, self.record(index)) for index, reasons in enumerate(self.reasons) if reasons)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _is_settled(self, index: int, attempt: int) -> bool:
        return index < len(self.reasons) and self.reasons[index] > 0 and self.attempts[index] >= attempt

    def _add_record(self, index: int, attempt: int, outcome: Outcome, place: int) -> None:
        if index >= len(self.reasons):
            self.make_room(index + 4096)
        elif self._is_settled(index, attempt):
            return
        elif self.reasons[index]:
            self.tally.add(self.outcome(index), -1)
            if self.attempts[index]:
                self._earlier_retries[index] = self.retries_of(index)
        self.tally.add(outcome)
        reasons = 0
        for sample in outcome.samples:
            reasons |= REASON_BITS[sample[0]]
        self.reasons[index], self.attempts[index], self._places[index] = reasons, attempt, place
        self.half_written.pop((index, attempt), None)

    def _entry(self, index: int) -> tuple[bytes, bytes]:
        segment, offset = divmod(self._places[index], 1 << _OFFSET_BITS)
        if (file := self._files.get(segment)) is None:
            if len(self._files) == _MOST_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            file = self._files[segment] = self._segments[segment].open("rb")
        file.seek(offset)
        if entry := journal.parse_entry(file.readline()):
            return entry
        raise Failure(f"{self._segments[segment]} was damaged while the job ran. Run it again to make up the loss")
