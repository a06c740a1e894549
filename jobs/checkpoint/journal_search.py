"""Finds a few records in a large journal. It looks only at headers, and so is several times as quick as a replay."""

import re
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path

from infer.jobs.checkpoint import journal
from infer.jobs.core.errors import Failure

_BLOCK = 4 * 2**20  # bytes
_CHECKSUM_BYTES = 8
_OTHER, _MATCH = 1, 2  # a row's mark, which is 0 without a record


class JournalSearch:
    def __init__(self, segments: list[Path], rows: int, reasons: Collection[str], indices: Collection[int]) -> None:
        """A record matches if a sample of it ended for one of `reasons`. Without those, or `indices`, any will do."""
        self._segments = segments
        self._marks = marks = bytearray(rows)
        self._places = places = array("q", [0]) * rows
        retried: dict[int, int] = {}  # the attempt, by index
        which = "|".join(map(str, indices)) or r"\d+"
        ending = rf'[^\t]*?\["(?:{"|".join(reasons)})"' if reasons else ""
        header = re.compile(rf'\t\["record",({which}),(?:0|(\d+)),({ending})?'.encode())
        for number, path in enumerate(segments):
            for offset, block in _blocks(path):
                for found in header.finditer(block):
                    index, attempt, match = int(found[1]), found[2], found[3]
                    if index >= rows or (marks[index] and int(attempt or 0) <= retried.get(index, 0)):
                        continue  # of a row's records, the first of the latest attempt counts
                    if attempt:
                        retried[index] = int(attempt)
                    marks[index] = _OTHER if match is None else _MATCH
                    places[index] = (offset + found.start() - _CHECKSUM_BYTES) * len(segments) + number
        self.matches = marks.count(_MATCH)
        self.finished = rows - marks.count(0)

    def has_record(self, index: int) -> bool:
        return bool(self._marks[index])

    def records(self) -> Iterator[tuple[int, bytes | None]]:
        """Those that match, in input order. A damaged one is None."""
        index = -1
        while (index := self._marks.find(_MATCH, index + 1)) >= 0:
            offset, number = divmod(self._places[index], len(self._segments))
            try:
                with self._segments[number].open("rb") as file:
                    file.seek(max(offset, 0))
                    entry = journal.parse_entry(file.readline())
            except FileNotFoundError:
                raise Failure("a run has rewritten the checkpoint meanwhile. Give this command again") from None
            yield index, entry[1] if entry else None


def _blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Of whole lines, each with its offset. The last line may be torn, or still being written."""
    with path.open("rb") as file:
        offset = 0
        while (block := file.read(_BLOCK) + file.readline()).endswith(b"\n"):
            yield offset, block
            offset += len(block)
        yield offset, block[: block.rfind(b"\n") + 1]
