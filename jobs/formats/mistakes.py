"""Files that are easily named by mistake, and that would otherwise be misread or get a puzzling message."""

import codecs
import io
import re
from contextlib import suppress

import orjson

from infer.engine.errors import Refusal
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.json_stream import Damage, Splitter

_NOT_ROWS = {
    rb"PK\x03\x04": "a zip file or a spreadsheet. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    rb"%PDF-": "a PDF file. Put its text in a file of rows",
    rb"ARROW1|\xff{4}....\x10\0\0\0": "an Arrow file. Save it as Parquet",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"\s*(?i:<!doctype html|<html)": "a web page. Use the address that downloads the file, and check your login",
    rb"version https://git-lfs": "only a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_OPENS_BY_COLUMN = re.compile(rb'{\s*"[^"]*"\s*:\s*{\s*"\d+"\s*:')


def refuse_other_kinds(file: InputFile, stored: bytes) -> None:
    """`stored` is how the file begins, unpacked. Text is read as text if the user says so."""
    for mark, what in _NOT_ROWS.items():
        if re.match(mark, stored, re.DOTALL) and (file.format != "text" or b"\0" in stored):
            raise Refusal(f"{file.name} is {what}")


def tell_if_utf8(file: InputFile, stored: bytes) -> None:
    """Text in another encoding is hardly ever valid UTF-8 by chance."""
    if file.encoding not in (None, "utf-8") and not stored.startswith(codecs.BOM_UTF8):
        with suppress(UnicodeDecodeError):
            if not codecs.getincrementaldecoder("utf-8")().decode(stored).isascii():
                file.tell(f"{file.name} looks like UTF-8, but is read as {file.encoding}, as --encoding says")


def refuse_if_by_column(file: InputFile, head: bytes, whole: bool) -> None:
    """A template would make one prompt of the whole table."""
    if not file.format and _OPENS_BY_COLUMN.match(head) and _is_one_object_of_objects(head, whole):
        raise Refusal(
            f"{file.name} has an object for each column, as pandas writes by default, and no rows. Save it with "
            "to_json(orient='records'), or give --input-format json if it is meant as one row"
        )


def _is_one_object_of_objects(head: bytes, whole: bool) -> bool:
    try:
        first = next(Splitter(io.BytesIO(head).read).rows()).data
        return first == head.rstrip() and all(isinstance(column, dict) for column in orjson.loads(first).values())
    except Damage as damage:  # it is too long to see its end, unless it is a torn line with others after it
        return damage.cut_short and not whole and b"\n{" not in head
    except ValueError:
        return False
