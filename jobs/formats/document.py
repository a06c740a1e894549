"""Reads a whole file as one row, with the columns `path` and `text`.

The row's `data`, and so its digest, is the text alone, so that a document is still the same under another name.
"""

import re
from collections.abc import Iterator

from infer.engine.core.errors import BadRow
from infer.jobs.core.json_values import as_row, not_utf8
from infer.jobs.formats import streams
from infer.jobs.formats.interface import LONGEST_ROW, TOO_LONG, WHOLE_FILE, InputFile, RawRow, Reader, bad_row

_HEAD = 1 << 16  # bytes
_NOT_TEXT = {
    rb"%PDF-\d": "a PDF file",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|{\\rtf\d": "an Office file or an archive",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,4}\0|II\*\0|MM\0\*|RIFF....WEBP": "an image",
    rb"version https://git-lfs": "only a Git LFS pointer, which `git lfs pull` fills in",
}
_EMPTY = BadRow("empty_prompt", "it is empty. Fill it in, or remove the file")


def read(file: InputFile, skip: int) -> Iterator[RawRow]:
    """The row is unterminated, since whatever is added to the file changes it."""
    if not skip:
        # A folder's documents come from many places, and text in another encoding is hardly ever UTF-8 by chance.
        content, text = _read(file._replace(encoding=None))
        if file.encoding and (isinstance(text, BadRow) or text.isascii()):
            content, text = _read(file)
        if isinstance(text, BadRow):
            yield bad_row(WHOLE_FILE, content, text, True)._replace(value=columns(file.name))
        else:
            yield RawRow(WHOLE_FILE, as_row(text), unterminated=True, value=columns(file.name, text))


def columns(path: str, text: str | None = None) -> dict[str, str | None]:
    return {"path": path, "text": text}


def _read(file: InputFile) -> tuple[bytes, str | BadRow]:
    """As much of the file as was read, and its text or what is wrong with it."""
    with streams.decompressed(file) as stream:
        head = stream.peek(_HEAD)[:_HEAD]
        for mark, what in _NOT_TEXT.items():
            if re.match(mark, head, re.DOTALL):
                return head, _not_text(what)
        text = streams.as_utf8(stream, file)
        if streams.is_binary(content := text.read(_HEAD)):
            return head, _not_text("not text")
        if len(content) == _HEAD:
            content += text.read(LONGEST_ROW + 1 - _HEAD)
    return content, TOO_LONG if len(content) > LONGEST_ROW else _decoded(content)


def _decoded(content: bytes) -> str | BadRow:
    try:
        text = content.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return text.replace("\r\n", "\n").replace("\r", "\n") if text.strip() else _EMPTY


def _not_text(what: str) -> BadRow:
    return BadRow("not_text", f"it is {what}. Put its text in its place, as a .txt or .md file, or remove it")


READER = Reader(read, place="")
