"""Gives a data frame's column an Arrow type that changes none of its cells."""

from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any

import pyarrow as pa

from infer.engine.core.errors import Refusal
from infer.jobs.formats.parquet_types import JSON_TEXT
from infer.jobs.formats.parquet_values import to_json
from infer.jobs.inputs.pipes import DATA_FRAME
from infer.jobs.inputs.python_rows import as_json

_UNCONVERTED = (pa.ArrowException, OverflowError, TypeError, ValueError)


def from_pandas(name: str, column: Any) -> pa.Array:
    if column.dtype != object:
        with suppress(*_UNCONVERTED):
            array = pa.array(column, from_pandas=True)
            values = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not getattr(values, "extension_name", "").startswith("pandas."):
                return array
            column = column.map(str, na_action="ignore")  # periods and intervals, which Arrow has as numbers
    return from_objects(name, [None if gap else cell for cell, gap in zip(column, column.isna(), strict=True)])


def from_objects(name: str, cells: list[Any]) -> pa.Array:
    """Where Arrow's own type would pad an object, reorder its keys or turn 1 into 1.0, each cell is kept as JSON."""
    array, kinds = None, set(map(type, cells)) - {type(None)}
    if len({cell.tzinfo is None for cell in cells if isinstance(cell, datetime)}) > 1:
        kinds.add(tzinfo)  # Arrow would take the times that have no zone for UTC
    with suppress(*_UNCONVERTED):
        array = pa.array(cells)
    if array is not None and len(kinds) <= 1 and not kinds & {dict, list} and not array.type.num_fields:
        return array
    texts = [None if cell is None else _json_of(name, cell, place) for place, cell in enumerate(cells, 1)]
    with suppress(*_UNCONVERTED):
        is_same = array is not None and [None if v is None else as_json(v) for v in to_json(array)] == texts
        if is_same and not any(b"{}" in text for text in texts if text):  # Parquet has no struct without members
            return array
    return JSON_TEXT.wrap_array(pa.array(texts, JSON_TEXT.storage_type))


def _json_of(name: str, cell: Any, place: int) -> bytes:
    try:
        return as_json(cell)
    except TypeError as error:
        problem = f"row {place:,} of {DATA_FRAME} has a value in `{name}` with no form in JSON ({error})"
        raise Refusal(f"{problem}. Convert that column, or drop it") from None
