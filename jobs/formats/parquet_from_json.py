"""Arrow arrays from JSON values: the way back from `parquet_to_json`."""

import base64
from collections.abc import Callable
from decimal import Decimal
from itertools import accumulate
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from infer.jobs import json_values
from infer.jobs.formats import parquet_times
from infer.jobs.formats.parquet_to_json import to_json
from infer.jobs.formats.parquet_types import is_bytes, is_list


def from_json(values: list[Any], type_: pa.DataType) -> pa.Array:
    """The values must suit the type, as `fits` or a `Shape` has found."""
    if isinstance(type_, pa.JsonType):
        return type_.wrap_array(_array(json_values.dumps, values, type_.storage_type))
    if isinstance(type_, pa.UuidType):
        return type_.wrap_array(_array(lambda text: UUID(text).bytes, values, type_.storage_type))
    if pa.types.is_struct(type_):
        members = [from_json(members_of(values, field.name), field.type) for field in type_]
        return pa.StructArray.from_arrays(members, fields=list(type_), mask=_nulls(values))
    if pa.types.is_map(type_):
        return _maps(values, type_)
    if is_list(type_):
        items = from_json([item for value in values for item in value or ()], type_.value_type)
        kind = pa.LargeListArray if pa.types.is_large_list(type_) else pa.ListArray
        return kind.from_arrays(_offsets(values), items, type=type_, mask=_nulls(values))
    if is_bytes(type_):
        return _array(base64.b64decode, values, type_)
    if pa.types.is_temporal(type_):
        ticks = pa.int32() if type_.bit_width == 32 else pa.int64()
        return _array(lambda text: parquet_times.to_ticks(text, type_), values, ticks).view(type_)
    if pa.types.is_decimal(type_):
        return _array(Decimal, values, type_)
    if pa.types.is_float16(type_):
        return _array(np.float16, values, type_)
    return pa.array(values, type_)


def fits(values: list[Any], type_: pa.DataType) -> bool:
    """Whether the values come back unchanged from an array of this type."""
    try:
        return to_json(from_json(values, type_)) == values
    except (pa.ArrowException, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return False


def members_of(objects: list[Any], name: str) -> list[Any]:
    return [None if value is None else value.get(name) for value in objects]


def _array(convert: Callable[[Any], Any], values: list[Any], type_: pa.DataType) -> pa.Array:
    return pa.array([None if value is None else convert(value) for value in values], type_)


def _nulls(values: list[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


def _offsets(values: list[Any]) -> list[int]:
    return list(accumulate((len(value or ()) for value in values), initial=0))


def _maps(values: list[Any], type_: pa.MapType) -> pa.Array:
    pairs = [pair for value in values for pair in (value.items() if isinstance(value, dict) else value or ())]
    if any(key is None for key, _ in pairs):
        raise ValueError("a map cannot have a null key")  # as where the key was NaN
    keys = from_json([int(key) if pa.types.is_integer(type_.key_type) else key for key, _ in pairs], type_.key_type)
    items = from_json([item for _, item in pairs], type_.item_type)
    return pa.MapArray.from_arrays(_offsets(values), keys, items, type=type_, mask=_nulls(values))
