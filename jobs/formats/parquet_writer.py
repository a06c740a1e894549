"""Writes records as one Parquet file, in two passes: the first chooses the schema, the second fills it."""

import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from infer.jobs.core import json_values
from infer.jobs.formats.interface import Records, Sink
from infer.jobs.formats.parquet_schema import IDS, Record, choose_schema
from infer.jobs.formats.parquet_types import is_string
from infer.jobs.formats.parquet_values import from_json, members_of

APPENDS = False
OPENING = b"PAR1"

GROUP_ROWS = 8192
GROUP_BYTES = 16 * 2**20  # of JSON. A larger record gets a row group to itself


def write(sink: Sink, records: Records, column_types: list[str | None]) -> None:
    schema = choose_schema(_groups(records), column_types)
    pending = _Pending()
    with pq.ParquetWriter(pending, schema, compression="zstd", write_page_checksum=True) as writer:
        for group in _groups(records):
            writer.write_table(pa.Table.from_arrays([_column(group, field) for field in schema], schema=schema))
            pending.move_to(sink)
    pending.move_to(sink)


class _Pending(io.RawIOBase):
    """What pyarrow has written and the sink has yet to take.

    As pyarrow never calls the sink, it cannot disguise the sink's errors, nor give a failed file a valid footer.
    """

    def __init__(self) -> None:
        self._data = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._data += data
        return len(data)

    def move_to(self, sink: Sink) -> None:
        while self._data:
            del self._data[: sink.write(bytes(self._data))]


def _groups(records: Records) -> Iterator[list[Record]]:
    group: list[Record] = []
    size = 0
    for data in records():
        if group and (len(group) == GROUP_ROWS or size + len(data) > GROUP_BYTES):
            yield group
            group, size = [], 0
        group.append(json.loads(data))  # orjson refuses the lone surrogates that a record may hold
        size += len(data)
    if group:
        yield group


def _column(records: list[Record], field: pa.Field) -> pa.Array:
    values = members_of(records, field.name)
    if field.name in IDS and is_string(field.type):
        values = [id_ if id_ is None or isinstance(id_, str) else json_values.dumps(id_).decode() for id_ in values]
    return from_json(values, field.type)
