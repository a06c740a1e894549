"""Writes a table as an Excel workbook of one sheet. Every cell has the type of its value, so text is never a formula.

XlsxWriter keeps one row in memory and the rest in temporary files, which it zips at the end.
"""

import errno
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, time
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from infer.engine.core.errors import Refusal
from infer.jobs.formats.interface import Sink
from infer.jobs.formats.sheet_cells import WHOLE_IN_THE_JOB, Tally, encodable, is_number, is_too_long, text_of
from infer.jobs.formats.table import EXCEL, Column, SheetWriter, Table

_CREATED = datetime(2000, 1, 1)  # and not now, so that equal tables give equal bytes
_WIDEST = 60  # characters in a column
_FLOAT_WIDTH = 11  # as much as Excel shows of one
_MOST_LINES, _LINE_HEIGHT = 8, 15  # of a row, and in points
_BOOLEAN = '"TRUE";"TRUE";"FALSE"'  # without which LibreOffice may show 1 and 0
_LEAST_WITH_EXPONENT = 10**11  # as Excel shows an integer, unless it has a format
_LARGEST_PLAIN_ZIP = 2 * 10**9  # bytes of XML. Beyond about that, Python writes a kind of ZIP64 that Excel doubts

# Excel has no zones and nothing finer than a millisecond, and its calendar is wrong before March 1900.
_MOMENT = re.compile(r"(?P<day>\d{4}-\d\d-\d\d)?(?P<time>(?(day)T)\d\d:\d\d:\d\d(?P<fraction>\.\d{1,3}0*)?)?")
_MOMENT_FORMATS = {"day": "yyyy-mm-dd ", "time": "hh:mm:ss", "fraction": ".000"}
_FIRST_DAY = "1900-03-01"

_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}[_\x00-\x1f\ufffe\uffff])")

_CUT = (
    f"Excel holds {EXCEL.cell:,} characters in a cell, so the text was cut, and marked as cut, in {{cells}}. "
    f"{WHOLE_IN_THE_JOB} JSONL, Parquet or CSV"
)
_TOO_LARGE = "the workbook unpacks to over 2 GB, so Excel may ask to repair it. `infer export` also writes CSV"


def write(sink: Sink, table: Table, tell: Callable[[str], None]) -> None:
    _require_room(len(table.columns), EXCEL.columns, "columns")
    tally = Tally(table.columns)
    with _scratch_folder() as scratch, closing(_Stream(sink)) as stream:
        workbook = Workbook(stream, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        workbook.set_properties({"created": _CREATED})
        with closing(workbook.add_worksheet("results", _ExactWorksheet)) as worksheet:
            _Cells(workbook, worksheet, table.columns, tally).fill(table.rows())
            size = sum(path.stat().st_size for path in Path(scratch).iterdir())
            try:
                workbook.close()
            except FileCreateError as error:
                raise error.args[0] from None  # the OSError that it wraps
    tally.report(tell)
    if size > _LARGEST_PLAIN_ZIP:
        tell(_TOO_LARGE)


def _require_room(count: int, most: int, what: str) -> None:
    if count > most:
        raise Refusal(f"a sheet cannot hold more than {most:,} {what}. `infer export` the job to CSV, JSONL or Parquet")


class _Size(NamedTuple):
    width: int  # characters
    lines: int = 1


class _Cells:
    """Gives each value a cell of its type, and each column and row the size of what it holds."""

    def __init__(self, workbook: Workbook, worksheet: Worksheet, columns: list[Column], tally: Tally) -> None:
        self._workbook, self._sheet, self._columns, self._tally = workbook, worksheet, columns, tally
        self._styles: dict[tuple[Any, ...], Any] = {}

    def fill(self, rows: Iterator[list[Any]]) -> None:
        widths, row = [0] * len(self._columns), 0
        for row, values in enumerate(chain([[column.name for column in self._columns]], rows)):
            _require_room(row, EXCEL.rows, "rows below its header")
            lines = 1
            for column, value in enumerate(values):
                if value is not None and value != "":
                    size = self._write(row, column, value)
                    widths[column], lines = max(widths[column], size.width), max(lines, size.lines)
            if lines > 1:  # LibreOffice does not fit a row to its text, and Excel would let one fill the screen
                self._sheet.set_row(row, min(lines, _MOST_LINES) * _LINE_HEIGHT)
        for column, width in enumerate(widths):
            self._sheet.set_column(column, column, min(width, _WIDEST) + 2)
        self._sheet.freeze_panes(1, 0)
        self._sheet.autofilter(0, 0, row, len(widths) - 1)

    def _write(self, row: int, column: int, value: Any) -> _Size:
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value, self._style(num_format=_BOOLEAN))
            return _Size(len("FALSE"))
        if isinstance(value, float):
            self._sheet.write_number(row, column, _ExactFloat(value), self._style())
            return _Size(_FLOAT_WIDTH)
        if is_number(value):
            style = self._style(num_format="0") if abs(value) >= _LEAST_WITH_EXPONENT else self._style()
            self._sheet.write_number(row, column, value, style)
            return _Size(len(str(value)))
        text = text_of(value)
        if row and self._columns[column].temporal and (found := _moment(text)):
            moment, num_format = found
            self._sheet.write_datetime(row, column, moment, self._style(num_format=num_format))
            return _Size(len(num_format))
        return self._write_text(row, column, text)

    def _write_text(self, row: int, column: int, text: str) -> _Size:
        text = encodable(text, row, column, self._tally)
        size = _size_of(text)
        style = self._style(text_wrap=size.lines > 1, bold=row == 0)
        if is_too_long(text):
            text, style = _cut(text), self._style(text_wrap=True, bg_color="#FFEB9C")
            self._tally.add(_CUT, row, column)
        self._sheet.write_string(row, column, text, style)
        return size if row else _Size(size.width + 3, size.lines)  # with room for the filter's button

    def _style(self, **properties: Any) -> Any:
        if (key := tuple(properties.items())) not in self._styles:
            self._styles[key] = self._workbook.add_format({"valign": "top", **properties})
        return self._styles[key]


def _moment(text: str) -> tuple[datetime | time, str] | None:
    """With the number format that shows all of it, if Excel can hold it."""
    if (parts := _MOMENT.fullmatch(text)) and (parts["day"] or _FIRST_DAY) >= _FIRST_DAY:
        with suppress(ValueError):
            moment = datetime.fromisoformat(text) if parts["day"] else time.fromisoformat(text)
            return moment, "".join(shown for part, shown in _MOMENT_FORMATS.items() if parts[part]).strip()
    return None


def _size_of(text: str) -> _Size:
    """Roughly: a character that takes three bytes, as Chinese ones do, is twice as wide."""
    widths = [(len(line) + len(line.encode())) // 2 for line in text[: _MOST_LINES * _WIDEST].split("\n")]
    return _Size(max(widths), sum(1 + width // _WIDEST for width in widths))


def _cut(text: str) -> str:
    marker = f" [CUT: the whole text has {len(text):,} characters]"
    kept = text[: EXCEL.cell].encode("utf-16-le")[: 2 * (EXCEL.cell - len(marker))]
    return kept.decode("utf-16-le", "ignore") + marker  # less any half of an emoji


class _ExactFloat(float):
    """XlsxWriter formats a number with 16 digits, and a float may need 17."""

    def __format__(self, _: str) -> str:
        return repr(self)


class _ExactWorksheet(Worksheet):  # type: ignore[misc]
    """Keeps nothing of a written row, and escapes text so that it reads back unchanged.

    A workbook spells a control character as _x0001_. XlsxWriter misses lookalikes that overlap, as in _x0041_x0042_,
    and spells CR in that way too, which pandas does not read.
    """

    def _escape_control_characters(self, text: str) -> str:
        return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)

    def _escape_data(self, data: object) -> str:
        escaped: str = super()._escape_data(str(data))
        return escaped.replace("\r", "&#13;")

    def _write_single_row(self, next_row: int = 0) -> None:
        super()._write_single_row(next_row)
        self.row_info.clear()
        self.row_sizes.clear()

    def close(self) -> None:
        """Its temporary files stay open after a failure, and would keep their room on the disk."""
        for file in (self.row_data_fh, self.fh):
            with suppress(OSError):
                file.close()


class _Stream:
    """The sink as zipfile wants it. A ZipFile that failed still writes its ending when collected, which is dropped."""

    def __init__(self, sink: Sink) -> None:
        self.write: Callable[[bytes], int] = sink.write

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.write = len


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """Private, and removed even if this process is killed: a shell waits for the end of a pipe from it."""
    remover = 'trap "" HUP INT TERM USR1 USR2; read -r _; rm -rf -- "$0"'
    with (
        tempfile.TemporaryDirectory(prefix="infer-") as folder,
        subprocess.Popen(["/bin/sh", "-c", remover, folder], stdin=subprocess.PIPE, start_new_session=True),
    ):
        try:
            yield folder
        except OSError as error:
            if error.filename or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            where = f"for the workbook's temporary files in {tempfile.gettempdir()}. Set TMPDIR to another folder"
            raise OSError(error.errno, f"{error.strerror} {where}") from None


XLSX = SheetWriter(write, is_limited=True)
