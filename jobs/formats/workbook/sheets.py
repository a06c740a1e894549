"""Opens a workbook, and gives a sheet's rows as its user sees them."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from lzma import LZMAError
from typing import Any, BinaryIO, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook, CellError, PasswordError, SheetTypeEnum, SheetVisibleEnum

from infer.engine.core.errors import Refusal
from infer.jobs.formats import streams
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.workbook.cells import as_text, value_of
from infer.jobs.formats.workbook.markup import PLAIN, Mark, Markup, cell_name
from infer.jobs.formats.workbook.ods_markup import ods_markup
from infer.jobs.formats.workbook.xlsx_markup import XlsxMarkup

# python-calamine takes 32 bytes for each cell of the rectangle around a sheet's values, be it empty or not.
MOST_EMPTY_CELLS = 2**25

_DAMAGE = (CalamineError, BadZipFile, zlib.error, LZMAError, ParseError, EOFError, RuntimeError)
_NONSENSE = (LookupError, ValueError, OverflowError, StopIteration)  # from XML that is well formed
# A stream of the file that Excel wraps a locked workbook in, or the FILEPASS record after an .xls file's first.
_ENCRYPTED = re.compile("EncryptedPackage".encode("utf-16-le") + rb"|\x09\x08\x10\0\0\x06\x05\0.{12}\x2f\0", re.DOTALL)


class SheetRow(NamedTuple):
    number: int  # from 1
    values: dict[int, Any]  # of the cells that are not empty, by column
    marks: dict[int, Mark]
    errors: set[int]  # the columns whose value is the name of an error, such as #N/A

    def texts(self) -> list[str]:
        texts = [as_text(self.values.get(column)) for column in range(max(self.values) + 1)]
        while not texts[-1]:
            texts.pop()
        return texts


class Sheet:
    def __init__(self, workbook: CalamineWorkbook, name: str, markup: Markup | None) -> None:
        """The binary formats, .xls and .xlsb, have no markup."""
        self.name = name
        self._cells = workbook.get_sheet_by_name(name, load_merged_cells=markup is None)
        self.markup = markup or Markup(merged=self._cells.merged_cell_ranges)

    def rows(self) -> Iterator[SheetRow]:
        """Those that are not blank. A cell that is merged with those below it is in each of their rows."""
        coming = sorted(((first, last[0]) for first, last in self.markup.merged if last[0] > first[0]), reverse=True)
        merged: dict[int, tuple[SheetRow, int]] = {}  # by column: the row that has the value, and the last to share it
        for row in self._own_rows():
            is_blank = not any(type(value) is not str or value.strip() for value in row.values.values())
            for column, (top, last) in list(merged.items()):
                if row.number - 1 > last:
                    del merged[column]
                elif not is_blank:
                    row.values[column], row.marks[column] = top.values[column], top.marks.get(column, PLAIN)
                    row.errors.update(top.errors & {column})
            while coming and coming[-1][0][0] < row.number:
                (first, column), last = coming.pop()
                if first == row.number - 1 and column in row.values:
                    merged[column] = row, last
            if not is_blank:
                yield row

    def _own_rows(self) -> Iterator[SheetRow]:
        left = self._cells.start[1] if self._cells.start else 0  # python-calamine leaves out the columns before it
        lists = self._cells.iter_rows(preserve_errors=True, empty_as_none=True)
        only_marked = range(self._cells.end[0] + 1 if self._cells.end else 0, self.markup.lowest[0] + 1)
        for at, cells in enumerate(chain(lists, ([] for _ in only_marked))):
            marks = dict(self.markup.marks.get(at, ()))
            stored = dict.fromkeys(marks)
            stored |= {column: cell for column, cell in enumerate(cells, left) if cell is not None}
            values = {
                column: value
                for column, cell in stored.items()
                if (value := value_of(cell, marks.get(column, PLAIN))) is not None
            }
            if values:
                yield SheetRow(at + 1, values, marks, {c for c, cell in stored.items() if type(cell) is CellError})


class Workbook:
    def __init__(self, name: str, source: BinaryIO) -> None:
        self._name, self._source = name, source
        source.seek(0)
        is_zip = source.read(2) == b"PK"
        self._archive = ZipFile(source) if is_zip else None
        self._parts = {part.lower() for part in self._archive.namelist()} if self._archive else set()
        if self._is_locked():
            raise PasswordError
        self._ods = ods_markup(self._archive) if self._archive and "content.xml" in self._parts else {}
        for sheet, markup in self._ods.items():  # python-calamine reads all the sheets of an .ods as it opens it
            self._require_compact(sheet, markup)
        source.seek(0)
        self._workbook = CalamineWorkbook.from_filelike(source)
        tables = [each for each in self._workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        self.names = [each.name for each in tables]
        self.visible = [each.name for each in tables if each.visible == SheetVisibleEnum.Visible]

    def sheet(self, name: str) -> Sheet:
        if markup := self._xlsx.of(name) if self._xlsx else self._ods.get(name):
            self._require_compact(name, markup)
        return Sheet(self._workbook, name, markup)

    @cached_property
    def _xlsx(self) -> XlsxMarkup | None:
        return XlsxMarkup(self._archive) if self._archive and "xl/workbook.xml" in self._parts else None

    def _is_locked(self) -> bool:
        if self._archive is None:
            return bool(_ENCRYPTED.search(self._source.read()))
        has_manifest = "meta-inf/manifest.xml" in self._parts
        return has_manifest and b"encryption-data" in self._archive.read("META-INF/manifest.xml")

    def _require_compact(self, sheet: str, markup: Markup) -> None:
        if (markup.lowest[0] + 1) * (markup.rightmost[1] + 1) - markup.filled > MOST_EMPTY_CELLS:
            far = " and ".join(dict.fromkeys(cell_name(*corner) for corner in (markup.rightmost, markup.lowest)))
            raise Refusal(
                f"{self._name} sheet {sheet!r} has values as far out as {far}, and too many empty cells between them "
                "to be read. Delete what does not belong to the table, or save the sheet as CSV"
            )


@contextmanager
def opened(file: InputFile) -> Iterator[Workbook]:
    with streams.seekable(file) as source:
        try:
            yield Workbook(file.name, source)
        except PasswordError:
            raise Refusal(f"{file.name} is locked with a password. Save a copy without one") from None
        except BaseException as error:
            if not _is_damage(error):
                raise
            raise Refusal(
                f"cannot read {file.name}: it is not a workbook, or is cut short or damaged ({error}). "
                "If it is still being written, wait; otherwise copy or save it again"
            ) from None


def _is_damage(error: BaseException) -> bool:
    if type(error) is OSError:  # the system's own have a number, and python-calamine's for a broken part have none
        return error.errno is None
    return isinstance(error, _DAMAGE + _NONSENSE) or type(error).__name__ == "PanicException"  # it cannot be imported
