"""Data frames, Arrow tables and Datasets as input. Their rows are those that a Parquet file of theirs would give."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from infer.engine.core.errors import Refusal
from infer.jobs.formats import parquet_reader
from infer.jobs.formats.interface import RawRow
from infer.jobs.inputs.frame_columns import from_objects, from_pandas
from infer.jobs.inputs.pipes import DATA_FRAME
from infer.jobs.inputs.python_rows import library_of

_GROUP_ROWS = 4096  # in a row group of the job's copy
_BATCH_ROWS = 256


def rows_of(frame: Any, text_columns: frozenset[str]) -> Iterator[RawRow]:
    schema, tables = _as_arrow(frame)
    batches = (batch for table in tables for batch in table.to_batches(_BATCH_ROWS))
    return parquet_reader.rows_of(schema, batches, text_columns)


def as_parquet(frame: Any) -> Iterator[bytes]:
    """The file's bytes, a row group at a time."""
    (schema, tables), sink = _as_arrow(frame), io.BytesIO()
    try:
        with pq.ParquetWriter(sink, schema.remove_metadata()) as writer:
            for table in tables:
                writer.write_table(table)
                yield sink.getvalue()
                sink.seek(0)
                sink.truncate()
    except pa.ArrowException as error:
        raise Refusal(f"{DATA_FRAME} has a column that Parquet cannot hold ({error}). Convert it, or drop it") from None
    yield sink.getvalue()


def _as_arrow(frame: Any) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """A Dataset may be larger than memory, so it is never taken whole."""
    library = library_of(frame)
    if library == "datasets" and frame.format["type"] != "custom":
        view = frame.with_format("arrow")
        return view[:0].schema, view.iter(_GROUP_ROWS)
    table = _TO_TABLE[library](frame)
    parquet_reader.require_distinct_names(DATA_FRAME, table.schema)
    return table.schema, (table.slice(start, _GROUP_ROWS) for start in range(0, table.num_rows, _GROUP_ROWS))


def _of_pandas(frame: Any) -> pa.Table:
    """A named index is data. One with no name only numbers the rows, as a record's `index` does."""
    names = [_column_name(label) for label in frame.columns]
    index = [
        (_column_name(label), frame.index.get_level_values(level).to_series())
        for level, label in enumerate(frame.index.names)
        if label is not None and _column_name(label) not in names
    ]
    columns = index + [(name, frame.iloc[:, at]) for at, name in enumerate(names)]
    return pa.table([from_pandas(name, column) for name, column in columns], [name for name, _ in columns])


def _column_name(label: Any) -> str:
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _of_polars(frame: Any) -> pa.Table:
    """Arrow would be given the addresses of its Python objects, and has no integers of 128 bits."""
    columns = [
        from_objects(column.name, column.to_list())
        if str(column.dtype) in ("Object", "Int128", "UInt128")
        else column.to_arrow()
        for column in frame.get_columns()
    ]
    return pa.Table.from_arrays(columns, frame.columns)


def _of_arrow(table: Any) -> pa.Table:
    return table if isinstance(table, pa.Table) else pa.Table.from_batches([table])


def _of_transformed_dataset(dataset: Any) -> pa.Table:
    return pa.table({name: from_objects(name, list(cells)) for name, cells in dataset[:].items()})


_TO_TABLE = {"pandas": _of_pandas, "polars": _of_polars, "pyarrow": _of_arrow, "datasets": _of_transformed_dataset}
