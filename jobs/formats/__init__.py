"""The file formats that rows are read from and records are written to.

To add one, write a module with a `READER` or a `WRITER` (see interface.py), or a `SheetWriter` (see table.py), and give
it a line in `FORMATS`.
"""

import codecs
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast

from infer.engine.core.errors import Refusal
from infer.engine.core.settings import Kind, one_of, setting, text
from infer.jobs.formats.interface import Reader, Writer
from infer.jobs.formats.locations import base_name
from infer.jobs.formats.table import SheetWriter


class Format(NamedTuple):
    """Modules are given by name, so that a job imports only those that it uses."""

    extensions: tuple[str, ...]  # an output must have the first. For an input, detect.py has the last word
    reader: str | None
    writer: str | None = None  # of whole records
    table_writer: str | None = None  # of a flat table, as `module.NAME`


DOCUMENT = "document"
AS_DOCUMENTS = f"To make each file one row, add --input-format {DOCUMENT}"
MARKDOWN = (".md", ".markdown")

# The keys are the values of --input-format, and manifests store them.
FORMATS = {
    "jsonl": Format((".jsonl", ".ndjson"), reader="jsonl", writer="jsonl", table_writer="jsonl.TABLE_WRITER"),
    "json": Format((".json",), reader="json_stream"),
    "parquet": Format(
        (".parquet", ".pq"), reader="parquet_reader", writer="parquet_writer", table_writer="flat_parquet.TABLE_WRITER"
    ),
    "csv": Format((".csv",), reader="csv_tsv", table_writer="csv_writer.CSV"),
    "tsv": Format((".tsv", ".tab"), reader="csv_tsv", table_writer="csv_writer.TSV"),
    "xlsx": Format((".xlsx", ".xlsm", ".xlsb", ".xls"), reader="workbook.reader", table_writer="xlsx_writer.XLSX"),
    "ods": Format((".ods",), reader="workbook.reader"),
    "text": Format((".txt",), reader="text"),
    DOCUMENT: Format((), reader="document"),
}

READERS = {name: format.reader for name, format in FORMATS.items() if format.reader}
EXTENSIONS = {extension: name for name in READERS for extension in FORMATS[name].extensions}
_WRITERS = {format.extensions[0]: format for format in FORMATS.values() if format.table_writer}
WORKBOOKS = ("xlsx", "ods")
OUTPUT_EXTENSIONS = tuple(_WRITERS)
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def reader_for(format: str) -> Reader:
    return cast(Reader, import_module(f"{__name__}.{READERS[format]}").READER)


def writer_for(path: Path) -> Writer:
    require_writable_format(path)
    return cast(Writer, import_module(f"{__name__}.{_WRITERS[path.suffix.lower()].writer}").WRITER)


def table_writer_for(path: Path) -> SheetWriter:
    require_writable_format(path)
    module, name = str(_WRITERS[path.suffix.lower()].table_writer).split(".")
    return cast(SheetWriter, getattr(import_module(f"{__name__}.{module}"), name))


def is_sheet(path: Path) -> bool:
    """Whether its format is one for spreadsheets, which holds only flat tables."""
    return (format := _WRITERS.get(path.suffix.lower())) is not None and format.writer is None


def require_writable_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        known = ", ".join(_WRITERS)
        raise Refusal(f"cannot write {path}: the extension chooses the format, and must be one of {known}")


def unpacked_name(name: str) -> PurePosixPath:
    """The file's name less any compression suffix: a.jsonl for data/a.jsonl.gz."""
    path = PurePosixPath(base_name(name))
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def extension_of(name: str) -> str:
    return unpacked_name(name).suffix.lower()


def _encoding(value: Any) -> str:
    with suppress(LookupError, TypeError, ValueError):
        "a".encode(value)  # which fails for codecs that are no text encodings
        return codecs.lookup(value).name.removesuffix("-sig")
    raise ValueError("the name of a text encoding, such as cp1252 or shift_jis")


@dataclass(frozen=True)
class InputOptions:
    input_format: str | None = setting(
        None,
        one_of(*READERS),
        "How to read the files. With document, each file is one row.",
        unset="by each file's name and content",
    )
    encoding: str | None = setting(
        None, Kind(_encoding, str, "NAME"), "Of text files, such as cp1252.", unset="UTF-8, -16 or -32"
    )
    sheet: str | None = setting(None, text("NAME"), "Of a workbook.", unset="the one that has the prompt's column")
