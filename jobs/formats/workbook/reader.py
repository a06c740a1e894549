"""Reads a workbook's rows. It is parsed once, into a temporary file that serves each later pass over them.

So a sheet is in memory only for as long as that takes.
"""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from itertools import islice

from infer.engine.core.machine import release_freed_memory
from infer.jobs.formats import locations
from infer.jobs.formats.interface import InputFile, RawRow, Reader
from infer.jobs.formats.workbook.rows import SheetTable
from infer.jobs.formats.workbook.sheets import opened
from infer.jobs.formats.workbook.tables import find_table

_BLOCK_BYTES = 2**20


class _Copy:
    """A table's rows, and in their places among them what the user is to be told."""

    def __init__(self, file: InputFile) -> None:
        self.sheet: str | None = None
        self.column_types: str | None = None
        self._blocks: list[tuple[int, int]] = []  # each one's size and offset
        self._pending: list[RawRow | str] = []
        with opened(file) as workbook:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
            file = file._replace(tell=self._pending.append)
            if found := find_table(workbook, file):
                self._write(table := SheetTable(file, *found))
                self.sheet, self.column_types = found[0].name, table.column_types()

    def rows(self, file: InputFile) -> Iterator[RawRow]:
        for block in self._blocks:
            for item in pickle.loads(os.pread(self._spool.fileno(), *block)):
                if isinstance(item, str):
                    file.tell(item)
                else:
                    yield item

    def _write(self, table: SheetTable) -> None:
        size = 0
        for row in table.rows():
            self._pending.append(row)
            if (size := size + len(row.data)) > _BLOCK_BYTES:
                self._end_block()
                size = 0
        self._end_block()
        self._spool.flush()

    def _end_block(self) -> None:
        offset = self._spool.tell()
        self._blocks.append((self._spool.write(pickle.dumps(self._pending)), offset))
        self._pending.clear()


_latest: dict[tuple[object, ...], _Copy] = {}


def _copy_of(file: InputFile) -> _Copy:
    """Only the latest workbook's is kept. It also serves once the job knows the sheet that was found in it."""
    key = file.name, file.location, str(locations.stamp(file.location)), file.prompt_columns, file.sheet
    if (copy := _latest.get((*key, file.known_sheet))) is None:
        _latest.clear()
        copy = _Copy(file)
        release_freed_memory()
        _latest.update({(*key, known): copy for known in (file.known_sheet, copy.sheet)})
    return copy


def read(file: InputFile, skip: int) -> Iterator[RawRow]:
    yield from islice(_copy_of(file).rows(file), skip, None)


READER = Reader(
    read,
    place="row",
    column_types=lambda file: _copy_of(file).column_types,
    sheet_of=lambda file: _copy_of(file).sheet,
)
