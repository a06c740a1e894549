"""A file's last line, if it has no line end: its writer may be halfway through it."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator

from infer.engine.core.errors import BadRow
from infer.jobs.checkpoint.manifest import Source
from infer.jobs.core.json_values import parse_row
from infer.jobs.formats import locations
from infer.jobs.formats.interface import ROW_DIGEST_BYTES, WHOLE_FILE, RawRow

STILL_WRITTEN_FOR = 60  # seconds after a file's last change


def until_awaited(rows: Iterator[RawRow], source: Source, on_awaited: Callable[[RawRow], None]) -> Iterator[RawRow]:
    """A last line that is no row yet is waited for, while its file is being written. After that it is a bad row."""
    for raw in rows:
        if raw.unterminated and raw.place != WHOLE_FILE and not _parses(raw) and _is_being_written(source):
            on_awaited(raw)
            return
        yield raw


def shows_its_end(format: str) -> bool:
    """Whether a row of that format that can be read is whole, even with no line end."""
    return "json" in format


def stem_of(raw: RawRow, format: str) -> str | None:
    """Stands for what the row will begin with, however its line is completed. None if it may become anything."""
    return _stem(_content(raw, format)) if raw.place != WHOLE_FILE and _parses(raw) else None


def has_stem(raw: RawRow, format: str, stem: str) -> bool:
    return _stem(_content(raw, format)[: int(stem.partition(":")[0])]) == stem


def was_cut_short(source: Source) -> bool:
    """Format 3 did not note an unfinished last line, but the file's size then tells where it ended."""
    if not source.whole or not source.stamp or len(source.stamp) > 2 or locations.is_url(source.path):
        return False
    with open(source.path, "rb") as file:
        file.seek(max(0, source.stamp[0] - 1))
        return len(ending := file.read(2)) == 2 and ending[0] not in b"\r\n\0"


def _content(raw: RawRow, format: str) -> bytes:
    """Near enough to the line's own text that more of the line only adds to it."""
    if raw.problem or shows_its_end(format):
        return raw.data
    row = json.loads(raw.data)
    cells = row.values() if isinstance(row, dict) else [row]
    return "\0".join(cell or "" for cell in cells).rstrip("\0").encode()


def _stem(content: bytes) -> str:
    return f"{len(content)}:{hashlib.blake2b(content, digest_size=ROW_DIGEST_BYTES).hexdigest()}"


def _parses(raw: RawRow) -> bool:
    try:
        parse_row(b"" if raw.problem else raw.data)
    except BadRow as error:
        return error.code != "invalid_json"
    return True


def _is_being_written(source: Source) -> bool:
    is_local = not source.piped and not locations.is_url(source.path)
    return is_local and abs(time.time() - os.stat(source.path).st_mtime) < STILL_WRITTEN_FOR
