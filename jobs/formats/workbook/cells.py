"""Gives a cell's value as JSON, and a column's type for Arrow.

Checkpoints hold digests of the JSON, so no value's form may ever change, and none may depend on another cell or on
which program saved the file. Dates and times are spelt as Parquet's are.
"""

import math
import re
from datetime import date, datetime, time, timedelta
from typing import Any

import pyarrow as pa
from python_calamine import CellError

from infer.jobs.formats.workbook.markup import Mark

_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M([\d.]+)S")
_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({date, datetime}): pa.timestamp("us"),
    frozenset({time}): pa.time64("us"),
    frozenset({timedelta}): pa.duration("us"),
}


def value_of(cell: Any, mark: Mark) -> Any:
    """What python-calamine gives, less the accidents of how it was stored."""
    if text := mark.uncomputed or mark.shown:
        return text
    cell = mark.early_date or cell
    if type(cell) is str:
        if mark.is_duration and (parts := _DURATION.fullmatch(cell)):
            length = timedelta(hours=int(parts[2]), minutes=int(parts[3]), seconds=float(parts[4]))
            return -length if parts[1] else length
        return cell.replace("\r\n", "\n").replace("\r", "\n") or None
    if type(cell) is float:
        return _number(cell) if math.isfinite(cell) else None
    if type(cell) is datetime and cell.time() == time():
        return cell.date()
    return cell.value if isinstance(cell, CellError) else cell


def _number(number: float) -> int | float:
    """A spreadsheet shows 15 digits, and some save no more."""
    rounded = number if number.is_integer() and abs(number) < 2**53 else float(f"{number:.15g}")
    if not math.isfinite(rounded):
        return number
    return int(rounded) if rounded.is_integer() and abs(rounded) < 2**53 else rounded


def as_json(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{'-' * (value.days < 0)}PT{_trimmed(f'{abs(value).total_seconds():.6f}')}S"
    return _trimmed(value.isoformat()) if isinstance(value, date | time) else value


def _trimmed(text: str) -> str:
    return text.rstrip("0").removesuffix(".") if "." in text else text


def as_text(value: Any) -> str:
    return "" if value is None else str(as_json(value)).strip()


def column_type(kinds: set[type]) -> pa.DataType | None:
    """Dates stay dates beside an odd word, such as n/a, for a writer that can keep both."""
    beside_text = _TYPES.get(frozenset(kinds - {str}))
    return beside_text if beside_text and pa.types.is_temporal(beside_text) else _TYPES.get(frozenset(kinds))
