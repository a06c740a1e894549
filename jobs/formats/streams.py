"""Opens an input file as a stream of bytes, decompressed and in UTF-8. Its content decides how, never its name."""

import bz2
import codecs
import io
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

from infer.engine.core.errors import Refusal
from infer.jobs.formats import locations
from infer.jobs.formats.interface import InputFile

Stream: TypeAlias = "io.BufferedReader[Any]"

BUFFER = 1 << 20

# The two openings that xopen misjudges.
_PZSTD = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # a skippable zstd frame, which it takes for plain data
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")  # it looks at the three letters alone
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1B)])

# What cannot be decoded becomes a byte that is not UTF-8 either, so that it spoils only its own row.
codecs.register_error("undecodable", lambda error: ("\udcff", getattr(error, "end", 0)))


@contextmanager
def decompressed(file: InputFile) -> Iterator[Stream]:
    with _stored(file) as stored:
        yield _decompressor(file, stored) or _stream(stored.read)


@contextmanager
def seekable(file: InputFile) -> Iterator[BinaryIO]:
    """For a format that is read from its end. A compressed file is first decompressed into a temporary one."""
    with _stored(file) as stored:
        if (decompressor := _decompressor(file, stored)) is None:
            yield stored
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(decompressor, copy)
            yield copy


@contextmanager
def utf8(file: InputFile, offset: int = 0) -> Iterator[tuple[Stream, bool]]:
    """The text, and whether its bytes are the file's own. Only then do offsets hold, and may one be passed."""
    with _stored(file) as stored:
        decompressor = _decompressor(file, stored)
        if offset:
            stored.seek(offset)
        stream = decompressor or _stream(stored.read)
        text = stream if offset else as_utf8(stream, file)
        yield text, text is stream and decompressor is None


def as_utf8(stream: Stream, file: InputFile) -> Stream:
    """--encoding applies only where the first bytes do not tell."""
    head = stream.peek(BUFFER)[: BUFFER // 16]
    encoding = _detected_encoding(head) or file.encoding or "utf-8"
    if encoding == "utf-8" and (b"\n" in head or b"\r" not in head):
        return stream
    # Text mode also turns lone carriage returns into newlines.
    text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "undecodable")

    def read(size: int) -> bytes:
        try:
            return text.read(size // 4).encode(errors="surrogateescape")
        except UnicodeError as error:
            raise Refusal(f"{file.name} is not {encoding} text ({error}). {encoding_advice(file)}") from None

    return _stream(read)


def is_binary(head: bytes) -> bool:
    """`head` is the start of what `as_utf8` gives. A text may have a few stray control characters."""
    return len(head) - len(head.translate(None, _CONTROL_BYTES)) > 4 + len(head) / 20


def encoding_advice(file: InputFile) -> str:
    """A job keeps its --encoding, and only a BOM overrules that."""
    return f"Save it as UTF-8{' with a BOM' if file.encoding else ''}. A new job can instead take its --encoding"


def _detected_encoding(head: bytes) -> str | None:
    encoding = json.detect_encoding(head)
    # With no BOM it presumes, as JSON may, that the text opens in Latin letters. U+4E00 would swap the byte order.
    # Two letters are needed, since a few stray NULs before a line end spell one.
    opening = head[: 8 if "32" in encoding else 4].decode(encoding, "replace")
    if encoding.endswith(("-le", "-be")) and not re.fullmatch("[\x01-\xff]+", opening):
        return None
    return None if encoding == "utf-8" else encoding.removesuffix("-sig")  # offsets count a BOM, so readers strip it


@contextmanager
def _stored(file: InputFile) -> Iterator[BinaryIO]:
    try:
        with locations.opened(file.location) as stored:
            yield stored
    except OSError as error:
        if not error.errno:
            raise
        raise Refusal(f"cannot read {file.name}: {error.strerror}") from None


def _decompressor(file: InputFile, stored: BinaryIO) -> "Stream | None":
    """None if the file is not compressed, and `stored` is then back at its start."""
    from xopen import xopen  # here, because a finished job opens no file

    nameless = io.BufferedReader(_RawStream(stored.read))  # xopen would trust a name over the content
    head = nameless.peek()
    source = xopen(nameless, "rb", threads=0, format="zst" if _PZSTD.match(head) else None)
    if source is nameless or _TEXT_LIKE_BZIP2.match(head):
        stored.seek(0)
        return None
    if isinstance(source, bz2.BZ2File):
        source = _concatenated(nameless, bz2.BZ2Decompressor)
    elif isinstance(source, lzma.LZMAFile):
        source = _concatenated(nameless, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ))

    def read(size: int) -> bytes:
        try:
            return source.read(size)
        except Exception as error:  # each codec has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise Refusal(
                f"cannot read {file.name}: its compressed data is cut short or damaged ({error}). "
                "If it is still being written, wait; otherwise copy it again"
            ) from None

    return _stream(read)


def _concatenated(compressed: Stream, new_decompressor: Callable[[], Any]) -> Stream:
    """Decompresses bzip2 or xz streams that follow one another, with or without null padding.

    BZ2File and LZMAFile take padding, or damage early in a later stream, for trailing garbage, and stop in silence.
    """
    decompressor = new_decompressor()

    def read(size: int) -> bytes:
        nonlocal decompressor
        while True:
            data = b""
            if decompressor.eof:
                data = decompressor.unused_data.lstrip(b"\0")
                while not data and compressed.peek():
                    data = compressed.read1().lstrip(b"\0")
                if not data:
                    return b""
                decompressor = new_decompressor()
            elif decompressor.needs_input and not (data := compressed.read1()):
                raise EOFError("the file ends inside a stream")
            if output := decompressor.decompress(data, size):
                return bytes(output)

    return _stream(read)


def _stream(read: Callable[[int], bytes]) -> Stream:
    return io.BufferedReader(_RawStream(read), BUFFER)


class _RawStream(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
