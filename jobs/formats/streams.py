"""A file's bytes, unpacked and in UTF-8. Its first bytes say how it is stored, whatever its name."""

import codecs
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, BinaryIO, TypeAlias

from infer.engine.core.errors import Refusal
from infer.jobs.formats import locations
from infer.jobs.formats.interface import InputFile

Stream: TypeAlias = "io.BufferedReader[Any]"

BUFFER = 1 << 20

_PACKINGS: dict[str, tuple[bytes, Callable[[BinaryIO], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda stored: import_module("gzip").open(stored)),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda stored: import_module("pyarrow").CompressedInputStream(stored, "zstd"),
    ),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", lambda stored: import_module("bz2").open(stored)),
    "xz": (rb"\xfd7zXZ\0", lambda stored: import_module("lzma").open(stored)),
}
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"\xef\xbb\xbf": "utf-8",
    # With no mark, the zeros beside the first characters tell.
    rb"[^\0]\0\0\0[^\0]": "utf-32-le",
    rb"\0\0\0[^\0]": "utf-32-be",
    rb"{\0|[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0{|\0[^\0]\0[^\0]": "utf-16-be",
}


@contextmanager
def unpacked(file: InputFile) -> Iterator[Stream]:
    with _stored(file) as (stored, packing):
        yield _unpacking(file, stored, packing)


@contextmanager
def seekable(file: InputFile) -> Iterator[BinaryIO]:
    """For a format that is read from its end. If it is packed, that takes a copy."""
    with _stored(file) as (stored, packing):
        if packing is None:
            yield stored
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(_unpacking(file, stored, packing), copy)
            yield copy


def as_utf8(stream: Stream, encoding: str | None) -> Stream:
    """A mark at the file's start beats `encoding`. What cannot be decoded spoils its own line alone."""
    head = stream.peek(BUFFER)[: BUFFER // 16]
    encoding = next((name for opening, name in _ENCODINGS.items() if re.match(opening, head)), encoding or "utf-8")
    if encoding == "utf-8" and (b"\n" in head or b"\r" not in head):
        return stream
    # Text mode also takes a lone carriage return for the end of a line.
    text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "undecodable")

    def read(size: int) -> bytes:
        try:
            return text.read(size // 4).encode(errors="surrogateescape")
        except UnicodeError as error:
            raise Refusal(f"the input is not {encoding} text ({error}). Check --encoding") from None

    return io.BufferedReader(_Chunks(read), BUFFER)


@contextmanager
def utf8(file: InputFile) -> Iterator[Stream]:
    with unpacked(file) as stream:
        yield as_utf8(stream, file.encoding)


@contextmanager
def utf8_from(file: InputFile, offset: int) -> Iterator[tuple[Stream, bool]]:
    """Also whether its bytes are those that are stored. Only such a file has offsets, and so may be given one."""
    with _stored(file) as (stored, packing):
        stored.seek(offset)
        stream = _unpacking(file, stored, packing)
        text = stream if offset else as_utf8(stream, file.encoding)
        yield text, text is stream and not packing


@contextmanager
def _stored(file: InputFile) -> Iterator[tuple[BinaryIO, str | None]]:
    try:
        with locations.opened(file.location) as stored:
            opening = stored.read(16)
            stored.seek(0)
            yield stored, next((name for name, (mark, _) in _PACKINGS.items() if re.match(mark, opening)), None)
    except OSError as error:
        if not error.errno:
            raise
        raise Refusal(f"cannot read {file.name}: {error.strerror}") from None


def _unpacking(file: InputFile, stored: BinaryIO, packing: str | None) -> Stream:
    source = _PACKINGS[packing][1](stored) if packing else stored

    def read(size: int) -> bytes:
        try:
            return bytes(source.read(size))
        except Exception as error:  # each library has errors of its own
            if not packing or (isinstance(error, OSError) and error.errno):
                raise
            if "too much memory" in str(error):
                raise Refusal(
                    f"{file.name} was packed with a window of over 128 MiB. Unpack it: zstd -d --long=31"
                ) from None
            raise Refusal(
                f"cannot read {file.name}: its {packing} data is cut short or damaged ({error}). "
                "If it is still being written, wait; otherwise copy it again"
            ) from None

    return io.BufferedReader(_Chunks(read), BUFFER)


class _Chunks(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


# What cannot be decoded becomes a byte that is not UTF-8 either.
codecs.register_error("undecodable", lambda error: ("\udcff", getattr(error, "end", 0)))
