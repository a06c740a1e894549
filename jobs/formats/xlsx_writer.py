"""Writes a table as an Excel workbook of one sheet, with XlsxWriter. Every cell has the type of its value."""

import re
import tempfile
from collections.abc import Callable
from datetime import datetime
from itertools import chain

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from infer.engine.core.errors import Refusal
from infer.jobs.formats.interface import Sink
from infer.jobs.formats.sheet_cells import EXCEL_DIGITS, WHOLE_IN_THE_JOB, Tally, is_too_long, json_text
from infer.jobs.formats.table import EXCEL, SheetWriter, Table

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CUT = (
    f"Excel holds {EXCEL.cell:,} characters in a cell, so the text was cut, and marked as cut, in {{cells}}. "
    f"{WHOLE_IN_THE_JOB} JSONL, Parquet or CSV"
)
_REPLACED = f"a lone surrogate was replaced by U+FFFD in {{cells}}. {WHOLE_IN_THE_JOB} JSONL"


class _Stream:
    def __init__(self, sink: Sink) -> None:
        self.write = sink.write

    def flush(self) -> None:
        pass


def write(sink: Sink, table: Table, tell: Callable[[str], None]) -> None:
    if len(table.columns) > EXCEL.columns:
        raise Refusal(f"a sheet holds at most {EXCEL.columns:,} columns. `infer export` the job to CSV or Parquet")
    tally = Tally(table.columns)
    with tempfile.TemporaryDirectory(prefix="infer-") as scratch:
        workbook = Workbook(_Stream(sink), {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        workbook.set_properties({"created": datetime(2000, 1, 1)})
        sheet = workbook.add_worksheet("results")
        for row, values in enumerate(chain([[column.name for column in table.columns]], table.rows())):
            if row > EXCEL.rows:
                raise Refusal(f"a sheet holds at most {EXCEL.rows:,} rows. `infer export` the job to CSV or Parquet")
            for column, value in enumerate(values):
                if isinstance(value, bool):
                    sheet.write_boolean(row, column, value)
                elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**EXCEL_DIGITS):
                    sheet.write_number(row, column, value)
                elif value is not None:
                    text = value if isinstance(value, str) else json_text(value)
                    if _SURROGATE.search(text):
                        text = _SURROGATE.sub("\ufffd", text)
                        tally.add(_REPLACED, row, column)
                    if is_too_long(text):
                        text = text.encode("utf-16-le")[: 2 * (EXCEL.cell - 6)].decode("utf-16-le", "ignore") + " [cut]"
                        tally.add(_CUT, row, column)
                    sheet.write_string(row, column, text)
        try:
            workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None
    tally.report(tell)


XLSX = SheetWriter(write, is_limited=True)
