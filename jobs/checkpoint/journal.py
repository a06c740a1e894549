"""The journal, a write-ahead log. Each line carries a checksum, so a torn or damaged one is dropped by itself.

A shard's assignment has the same form. Its first entry lists the shard's rows, as the start and the stop of each run of
indices, and the others hold their half-written answers. So a shard reads no other shard's journal.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from zlib import crc32

import orjson

from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.partial_output import PartialOutput
from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.core import atomic_files

Entry = tuple[list[Any], bytes]  # a header and a payload

DAMAGED = "damaged"  # the kind that a line with a wrong checksum is read as


class Segment:
    """The file to which this process, and no other, appends."""

    def __init__(self, folder: JobFolder, generation: str = "") -> None:
        folder.journal.mkdir(folder.mode, exist_ok=True)
        self.path = folder.new_segment(generation)
        self._file = atomic_files.AppendFile(self.path, new=True, mode=folder.mode)
        self._end = 0
        atomic_files.sync_folder(folder.journal)
        atomic_files.sync_folder(folder.path)

    def append(self, entries: Iterable[Entry]) -> list[int]:
        """Makes them durable, and returns the offsets of their lines."""
        offsets = list(map(self.write, entries))
        self._file.sync()
        return offsets

    def write(self, entry: Entry) -> int:
        """Returns the offset of its line, which is durable only after the next `append`."""
        offset = self._end
        self._end += self._file.write(line_of(*entry))
        return offset

    def close(self) -> None:
        self._file.close()


def line_of(header: list[Any], payload: bytes) -> bytes:
    body = orjson.dumps(header) + b"\t" + payload
    return b"%08x\t%s\n" % (crc32(body), body)


def read_segment(path: Path) -> Iterator[tuple[int, list[Any], bytes]]:
    """(offset, header, payload) of each entry. A torn last line, which any crash may leave, is not damage."""
    with open(path, "rb", 1 << 16) as file:
        offset = 0
        for line in file:
            if entry := parse_entry(line):
                yield offset, orjson.loads(entry[0]), entry[1]
            elif line.endswith(b"\n"):
                yield offset, [DAMAGED], b""
            offset += len(line)


def parse_entry(line: bytes) -> tuple[bytes, bytes] | None:
    body = line[9:-1]
    if line[:9] != b"%08x\t" % crc32(body) or not line.endswith(b"\n"):
        return None
    header, _, payload = body.partition(b"\t")
    return header, payload


def row_entry(index: int, digest: str) -> Entry:
    """It goes before a row's first half-written answer, and says which row that is an answer to."""
    return ["row", index], orjson.dumps(digest)


def write_assignment(path: Path, rows: RowSet, half_written: Mapping[int, Mapping[int, PartialOutput]]) -> None:
    """`half_written` is by index, then by sample."""
    with closing(atomic_files.AppendFile(path, new=True)) as file:
        file.write(line_of(["rows"], orjson.dumps([(run.start, run.stop) for run in rows.runs()])))
        for index, outputs in half_written.items():
            for sample, output in outputs.items():
                kind, payload = output.entry_from(0)
                file.write(line_of([kind, index, 0, sample, 0], payload))
        file.sync()


def assigned_rows(assignments: Iterable[Path]) -> RowSet | None:
    """None if one of them is lost or damaged."""
    runs: list[range] = []
    for path in assignments:
        try:
            with path.open("rb") as file:
                entry = parse_entry(file.readline())
        except FileNotFoundError:
            return None
        if entry is None:
            return None
        runs += (range(*run) for run in orjson.loads(entry[1]))
    return RowSet(runs)
