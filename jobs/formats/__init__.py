"""The file formats that rows come from and records go to, by extension. Each is imported when it is needed."""

from importlib import import_module
from pathlib import Path
from typing import cast

from infer.engine.errors import Refusal
from infer.jobs.formats.interface import Reader, Writer

READERS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet_reader"}
WRITERS = {".jsonl": "jsonl", ".parquet": "parquet_writer"}


def reader_for(path: Path) -> Reader:
    return cast(Reader, import_module(_module(path, READERS, "read")))


def writer_for(path: Path) -> Writer:
    return cast(Writer, import_module(_module(path, WRITERS, "write")))


def require_writable_format(path: Path) -> None:
    _module(path, WRITERS, "write")


def _module(path: Path, table: dict[str, str], verb: str) -> str:
    if (name := table.get(path.suffix.lower())) is None:
        raise Refusal(f"cannot {verb} {path}: the extension chooses the format, and must be one of {', '.join(table)}")
    return f"{__name__}.{name}"
