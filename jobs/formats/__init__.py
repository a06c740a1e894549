"""The file formats that rows come from and records go to. Each is imported when it is needed."""

from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import cast

from infer.engine.core.errors import Refusal
from infer.jobs.formats.interface import Reader, Writer
from infer.jobs.formats.locations import base_name

READERS = {
    "jsonl": "jsonl",
    "json": "json_stream",
    "parquet": "parquet_reader",
    "csv": "csv_tsv",
    "tsv": "csv_tsv",
    "text": "text",
}
# What an extension says of a file. `detect` has the last word.
EXTENSIONS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "text",
}
PACKED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
WRITERS = {".jsonl": "jsonl", ".parquet": "parquet_writer"}


def reader_for(format: str) -> Reader:
    return cast(Reader, import_module(f"{__name__}.{READERS[format]}"))


def writer_for(path: Path) -> Writer:
    require_writable_format(path)
    return cast(Writer, import_module(f"{__name__}.{WRITERS[path.suffix.lower()]}"))


def require_writable_format(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise Refusal(f"cannot write {path}: the extension chooses the format, and must be one of {', '.join(WRITERS)}")


def unpacked_name(name: str) -> PurePosixPath:
    """a.jsonl, for data/a.jsonl.gz."""
    path = PurePosixPath(base_name(name))
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def extension_of(name: str) -> str:
    return unpacked_name(name).suffix.lower()
