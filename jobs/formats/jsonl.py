"""JSON Lines, in and out."""

import codecs
import hashlib
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from infer.engine.errors import BadRow, Refusal
from infer.jobs.formats.interface import LONGEST_ROW, RawRow, Records, Sink

PLACE = "line"
APPENDS = True
OPENING = b'{"index":'

_BUFFER = 1 << 20
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"{\0": "utf-16-le",
    b"\0{": "utf-16-be",
}
_OTHER_FORMATS = {
    b"\x1f\x8b": "gzip data",
    b"\x28\xb5\x2f\xfd": "zstd data",
    b"PK\3\4": "a zip file",
    b"PAR1": "Parquet",
}
_TOO_LONG = BadRow("row_too_long", f"it is longer than {LONGEST_ROW >> 20} MiB. Put one row on each line")


def read(path: Path, skip: int, text_columns: frozenset[str]) -> Iterator[RawRow]:
    return islice(_rows(path), skip, None)


def column_types(path: Path, text_columns: frozenset[str]) -> None:
    return None


def write(sink: Sink, records: Records, column_types: list[str | None]) -> None:
    for record in records():
        sink.write(record + b"\n")


def _rows(path: Path) -> Iterator[RawRow]:
    try:
        with path.open("rb", _BUFFER) as stored:
            file, number = _as_utf8(stored, path), 0
            while line := file.readline(LONGEST_ROW + 1):
                number += 1
                ended = line.endswith(b"\n")
                if not ended and len(line) > LONGEST_ROW:
                    yield RawRow(number, _digest_of_line(line, file), _TOO_LONG)
                # Files that were joined end to end have a BOM in the middle.
                elif data := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield RawRow(number, data, None, not ended)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None


def _digest_of_line(start: bytes, file: BinaryIO) -> bytes:
    digest = hashlib.sha256(start)
    while not start.endswith(b"\n") and (start := file.readline(_BUFFER)):
        digest.update(start)
    return digest.hexdigest().encode()


def _as_utf8(file: BinaryIO, path: Path) -> BinaryIO:
    head = file.read(_BUFFER // 16)
    file.seek(0)
    for opening, name in _OTHER_FORMATS.items():
        if head.startswith(opening):
            raise Refusal(f"{path} holds {name}, not JSON Lines. Unpack it, or give it the right extension")
    encoding = next((name for opening, name in _WIDE_ENCODINGS.items() if head.startswith(opening)), None)
    if encoding is None and (b"\n" in head or b"\r" not in head):
        return file
    # Text mode also takes a lone carriage return for the end of a line.
    text = io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape" if encoding is None else "undecodable")
    return io.BufferedReader(_Recoded(text), _BUFFER)


class _Recoded(io.RawIOBase):
    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4).encode(errors="surrogateescape")
        buffer[: len(data)] = data
        return len(data)


# What cannot be decoded becomes a byte that is not UTF-8 either, and so spoils its own row alone.
codecs.register_error("undecodable", lambda error: ("\udcff", getattr(error, "end", 0)))
