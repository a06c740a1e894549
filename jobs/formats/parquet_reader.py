"""Reads a Parquet file's rows as JSON objects, a few at a time."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.wording import plural
from infer.jobs.formats import parquet_types, streams
from infer.jobs.formats.interface import LONGEST_ROW, InputFile, RawRow, Reader, worth_keeping
from infer.jobs.formats.padding import Structs
from infer.jobs.formats.parquet_types import within
from infer.jobs.formats.parquet_values import encode, to_json

BATCH_ROWS = 64  # few, because a row group's stated size hides how large its repeated values are once decoded
BATCH_BYTES = 4 * 2**20


def read(file: InputFile, skip: int) -> Iterator[RawRow]:
    with _opened(file) as parquet:
        yield from rows_of(parquet.schema_arrow, _batches(parquet, skip), file.text_columns, skip)


def rows_of(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], text_columns: frozenset[str], place: int = 0
) -> Iterator[RawRow]:
    """`place` is that of the row before the first."""
    texts = {name: within(text_columns, name) for name in schema.names}
    structs: dict[str, Structs] = {field.name: found for field in schema if (found := _structs(field.type))}
    for batch in batches:
        names = batch.schema.names
        columns = {name: to_json(batch.column(name), texts[name]) for name in names}
        for row in range(batch.num_rows):
            place += 1
            yield _raw_row(place, {name: columns[name][row] for name in names}, structs)


def column_types(file: InputFile) -> str | None:
    with _opened(file) as parquet:
        return parquet_types.serialize(parquet.schema_arrow, file.text_columns)


def _structs(type_: pa.DataType) -> Structs:
    if pa.types.is_struct(type_):
        return {field.name: _structs(field.type) for field in type_}
    if pa.types.is_map(type_) or parquet_types.is_list(type_):
        inner = _structs(type_.item_type if pa.types.is_map(type_) else type_.value_type)
        return [inner] if inner else None
    return None


@contextmanager
def _opened(file: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        with streams.seekable(file) as source:
            parquet = pq.ParquetFile(
                source,
                pre_buffer=False,  # with this and a buffer, pyarrow holds a page at a time and not a row group
                buffer_size=2**16,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # as nanoseconds, dates such as 9999-12-31 silently wrap around
            )
            require_distinct_names(file.name, parquet.schema_arrow)
            yield parquet
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Refusal(
            f"cannot read {file.name}: it is not Parquet, or is cut short or damaged ({' '.join(str(error).split())}). "
            "If it is still being written, wait; otherwise copy or export it again"
        ) from None


def require_distinct_names(file: str, schema: pa.Schema) -> None:
    for type_ in parquet_types.nested_types(pa.struct(list(schema))):
        for name, count in Counter(type_.field(index).name for index in range(type_.num_fields)).items():
            if count > 1:
                raise Refusal(f"cannot read {file}: {count} columns are named {name!r}. Give each a name of its own")


def _batches(file: pq.ParquetFile, skip: int) -> Iterator[pa.RecordBatch]:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if skip >= group.num_rows:
            skip -= group.num_rows
            continue
        size = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
        decoded = 0
        for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
            decoded += batch.num_rows
            if skip < batch.num_rows:
                yield batch.slice(skip)
            skip = max(0, skip - batch.num_rows)
        if decoded != group.num_rows:
            raise pa.ArrowInvalid(f"row group {index + 1} has {decoded} of its {plural(group.num_rows, 'row')}")


def _raw_row(place: int, row: dict[str, Any], structs: dict[str, Structs]) -> RawRow:
    data, bad_cells = encode(row)
    if bad_cells:
        name = next(name for name in row if encode(row[name]).bad_cells)
        problem = BadRow(bad_cells[0].code, f"in column {name!r}, {bad_cells[0].reason}")
    elif len(data) > LONGEST_ROW:
        advice = "Shorten it, or drop its largest columns"
        problem = BadRow("row_too_long", f"it is over {LONGEST_ROW // 2**20} MiB as JSON. {advice}")
    else:
        return RawRow(place, data, structs=structs, value=worth_keeping(row, data))
    # A digest stands in for the row, so that a resumed job still notices a change to it.
    return RawRow(place, encode(hashlib.sha256(data).hexdigest()).data, problem)


READER = Reader(read, place="row", column_types=column_types)
