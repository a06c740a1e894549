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


class Segment:
    """The file to which this process, and no other, appends."""

    def __init__(self, folder: JobFolder) -> None:
        folder.journal.mkdir(exist_ok=True)
        self.path = folder.new_segment()
        self._file = atomic_files.AppendFile(self.path, new=True)
        atomic_files.sync_folder(folder.journal)
        atomic_files.sync_folder(folder.path)

    def append(self, entries: list[tuple[list[Any], bytes]]) -> list[int]:
        """Make (header, payload) pairs durable, and return the offsets of their lines."""
        offsets, position = [], self._file.size
        for header, payload in entries:
            offsets.append(position)
            position += self._file.write(line_of(header, payload))
        self._file.sync()
        return offsets

    def close(self) -> None:
        self._file.close()


def line_of(header: list[Any], payload: bytes) -> bytes:
    body = orjson.dumps(header) + b"\t" + payload
    return b"%08x\t%s\n" % (crc32(body), body)


def read_segment(path: Path) -> Iterator[tuple[int, list[Any], bytes]]:
    """(offset, header, payload) of each whole entry."""
    with path.open("rb", 1 << 20) as file:
        offset = 0
        for line in file:
            if entry := parse_entry(line):
                yield offset, orjson.loads(entry[0]), entry[1]
            offset += len(line)


def parse_entry(line: bytes) -> tuple[bytes, bytes] | None:
    body = line[9:-1]
    if line[:9] != b"%08x\t" % crc32(body) or not line.endswith(b"\n"):
        return None
    header, _, payload = body.partition(b"\t")
    return header, payload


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
