"""Detects a file's format from its extension and first bytes, and refuses files that hold no rows.

A file that grows may turn from jsonl to json, but only while the two readers give the same rows for what it held.
"""

import codecs
import io
import json
import re
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any
from zipfile import BadZipFile, ZipFile

import orjson

from infer.engine.core.errors import Refusal
from infer.jobs.core.column_names import folded
from infer.jobs.core.json_values import with_nulls
from infer.jobs.formats import AS_DOCUMENTS, DOCUMENT, EXTENSIONS, MARKDOWN, WORKBOOKS, extension_of, streams
from infer.jobs.formats.csv_tsv import Header, find_header
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.json_brackets import NoEnd, end_of_value
from infer.jobs.formats.json_stream import OPENING_LINES, Damage, Splitter, has_commas

_HEAD = 1 << 18  # bytes
_OPENS_AS_JSON = re.compile(rb'{\s*("|$)|\[\s*({\s*("|$)|"|]?\s*$)')
_PLAIN_NAME = re.compile(r"[\w.-]{0,40}")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip file, and the compound file of older Office programs
_ODS_TYPE = b"application/vnd.oasis.opendocument.spreadsheet"
_XLS_STREAM = "Workbook\0".encode("utf-16-le")
_NOT_ROWS = {
    rb"PK\x03\x04": "a zip file or a document, and no whole workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old Office file, and no whole workbook. Save it as CSV",
    rb"(\xef\xbb\xbf)?<\?xml.{,2000}(?:office:spreadsheet|opendocument:xmlns:office)": "XML. Save it as .xlsx",
    rb"%PDF-": "a PDF file. Put its text in a file of rows",
    rb"ARROW1|\xff{4}....\x10\0\0\0": "an Arrow file. Save it as Parquet",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"\s*(?i:<!doctype html|<html)": "a web page. Use the address that downloads the file, and check your login",
    rb"version https://git-lfs": "only a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_OPENS_BY_COLUMN = re.compile(rb'{\s*"[^"]*"\s*:\s*{\s*"\d+"\s*:')


def format_of(file: InputFile) -> str:
    """`file.format` is --input-format, if it was given."""
    if file.format == DOCUMENT:
        return DOCUMENT
    extension = extension_of(file.name)
    declared = file.format or EXTENSIONS.get(extension)
    with streams.decompressed(file) as stream:
        raw = stream.peek(streams.BUFFER)[:_HEAD]
        if workbook := _workbook_format(file, raw, declared):
            return workbook
        _refuse_other_kinds(file, raw)
        if declared == "parquet" or raw.startswith(b"PAR1\x15"):
            return "parquet"
        _warn_if_utf8(file, raw)
        head = streams.as_utf8(stream, file).read(_HEAD)
    whole, head = len(head) < _HEAD, head.removeprefix(codecs.BOM_UTF8).lstrip()
    _refuse_pandas_columns(file, head, whole)
    if declared == "json" or (declared == "jsonl" and not file.format):  # people use either extension for either layout
        return _json_layout(file, head, whole)
    if declared and declared not in WORKBOOKS and (file.format or declared != "text"):
        return declared
    found = _by_content(file, head, whole, named_text=declared == "text")
    if found == "text" and declared in WORKBOOKS:  # many programs give their CSV such a name
        found = "csv"
    if found == "text" and extension in MARKDOWN:
        raise Refusal(f"{file.name} is a document, not a file of rows. {AS_DOCUMENTS}")
    if found == "text" and extension and not declared:
        raise Refusal(
            f"cannot tell the format of {file.name}. Rename it to end in .txt if each line is a prompt, or else in "
            f"one of {', '.join(each for each in EXTENSIONS if each != '.txt')}. "
            f"A new job can instead take --input-format, with `{DOCUMENT}` if the whole file is one row"
        )
    if found != declared and head:
        file.tell(
            f"{file.name} is read as {'a prompt on each line' if found == 'text' else found} (see --input-format)"
        )
    return found


def _workbook_format(file: InputFile, raw: bytes, declared: str | None) -> str | None:
    """One that is named as a workbook is left for its reader to judge, unless it is plainly something else."""
    if not raw.startswith(_CONTAINERS):
        is_begun = any(mark.startswith(raw) for mark in _CONTAINERS)
        return declared if declared in WORKBOOKS and is_begun else None
    if _ODS_TYPE in raw[:200]:
        return "ods"
    if declared in WORKBOOKS:
        return declared
    with streams.seekable(file) as source, suppress(BadZipFile, NotImplementedError, ValueError):
        source.seek(0)
        if raw.startswith(b"PK"):
            parts = {name.lower() for name in ZipFile(source).namelist()}
            return "xlsx" if parts & {"xl/workbook.xml", "xl/workbook.bin"} else None
        return "xlsx" if _XLS_STREAM in source.read() else None
    return None


def _by_content(file: InputFile, head: bytes, whole: bool, *, named_text: bool) -> str:
    opening = head.removesuffix(b"\xff")  # half a character, from a writer of UTF-16
    if _OPENS_AS_JSON.match(opening) and not (named_text and _is_prose(head)):
        return _json_layout(file, head, whole)
    lines = io.StringIO(head.decode(errors="replace"), newline=None).readlines()
    header = find_header(lines, file.prompt_columns, ",")
    if header and _is_table_header(header):
        return "tsv" if header.separator == "\t" else "csv"
    if _has_json_rows_below(file, head):
        return _json_layout(file, head, whole)
    if not named_text and head.startswith(b'"') and all(map(_is_row, _lines(head, whole))):
        return "jsonl"
    if streams.is_binary(head):
        raise Refusal(f"{file.name} is not text, nor any of the formats that rows are read from")
    return "text"


def _has_json_rows_below(file: InputFile, head: bytes) -> bool:
    """Whether the first lines are only a bad start to rows of JSON. An object that is a prompt has other keys."""
    wanted = {*map(folded, file.prompt_columns), "body"}
    below = _lines(head, whole=True)[1:3]
    with suppress(Damage):
        below += [row.data for row in islice(Splitter(io.BytesIO(head).read).rows(), 1, 3)]
    objects = (_loads(data) for data in below if data.startswith(b"{") and _is_row(data))
    return any(wanted.intersection(map(folded, each)) for each in objects)


def _is_prose(head: bytes) -> bool:
    """Whether the first line only opens with JSON and goes on in words, as a prompt may."""
    first = head.partition(b"\n")[0].decode(errors="replace")
    try:
        rest = first[json.JSONDecoder().raw_decode(first)[1] :]
    except (ValueError, RecursionError):
        return False
    return rest.strip(", \t\r")[:1] not in ("", "{")


def _is_table_header(header: Header) -> bool:
    """Tells a real header from the first line of a text file of prompts."""
    # Bare names between separators are no sentence.
    plain = len(header.cells) > 1 and not header.padded and all(map(_PLAIN_NAME.fullmatch, header.cells))
    if plain and header.named and not header.titles:
        return True
    if header.titles or not header.fits:
        return header.is_certain
    if header.named:
        return header.has_rows or not header.padded
    return plain and header.has_rows  # the CSV reader will then say that the prompt's column is missing


def _json_layout(file: InputFile, head: bytes, whole: bool) -> str:
    """jsonl, which is quicker and can seek, wherever its lines are the rows that the json reader would find."""
    if head.startswith(b"["):
        return "jsonl" if _opens_with_a_bad_line(file, head, whole) else "json"
    lines = _lines(head, whole)
    if lines and all(map(_is_row, lines)):
        return "jsonl"
    try:
        rows = list(Splitter(io.BytesIO(head).read).rows())
    except Damage:
        return "json"
    cut_line = head.rpartition(b"\n")[2].strip().removeprefix(codecs.BOM_UTF8)
    by_lines = [(line, False) for line in _lines(head, whole=False)] + [(cut_line, True)] * bool(cut_line)
    return "jsonl" if [(row.data, row.unterminated) for row in rows] == by_lines else "json"


def _opens_with_a_bad_line(file: InputFile, head: bytes, whole: bool) -> bool:
    """Whether the [ that the file begins with is no array's, but that of a bad first line of JSON Lines."""
    first, *below = _lines(head, whole)[:OPENING_LINES] or [head]
    if below and not isinstance(end_of_value(first, 0), NoEnd):
        return True
    has_bare_rows = any(_is_row(line) and _is_row(following) for line, following in pairwise(below))
    return has_bare_rows and not has_commas(below) and not _ends_an_array(file)


def _ends_an_array(file: InputFile) -> bool:
    with streams.utf8(file) as (stream, _):
        tail = b""
        while more := stream.read(streams.BUFFER):
            tail = tail[-streams.BUFFER :] + more
    last = tail.rstrip().rpartition(b"\n")[2].strip()
    return last == b"]" or (last.endswith(b"]") and _is_row(last[:-1]))


def _lines(head: bytes, whole: bool) -> list[bytes]:
    lines = head.split(b"\n")
    return [text for line in (lines if whole else lines[:-1]) if (text := line.removeprefix(codecs.BOM_UTF8).strip())]


def _loads(data: bytes) -> Any:
    return orjson.loads(with_nulls(data))


def _is_row(data: bytes) -> bool:
    try:
        return isinstance(_loads(data), dict | str)
    except ValueError:
        return False


def _refuse_other_kinds(file: InputFile, raw: bytes) -> None:
    """`raw` is the start of the file, not yet decoded. --input-format text lets through whatever is not binary."""
    for mark, what in _NOT_ROWS.items():
        if re.match(mark, raw, re.DOTALL) and (file.format != "text" or b"\0" in raw):
            raise Refusal(f"{file.name} is {what}")


def _warn_if_utf8(file: InputFile, raw: bytes) -> None:
    """Text in another encoding is hardly ever valid UTF-8 by chance."""
    if file.encoding not in (None, "utf-8") and not raw.startswith(codecs.BOM_UTF8):
        with suppress(UnicodeDecodeError):
            if not codecs.getincrementaldecoder("utf-8")().decode(raw).isascii():
                file.tell(f"{file.name} looks like UTF-8, but is read as {file.encoding}, as --encoding says")


def _refuse_pandas_columns(file: InputFile, head: bytes, whole: bool) -> None:
    """Such a file would be a single row, so a template would make one prompt of the whole table."""
    if not file.format and _OPENS_BY_COLUMN.match(head) and _is_one_object_of_objects(head, whole):
        raise Refusal(
            f"{file.name} has an object for each column, as pandas writes by default, and no rows. Save it with "
            "to_json(orient='records'). If it is meant as one row, put it between [ and ]"
        )


def _is_one_object_of_objects(head: bytes, whole: bool) -> bool:
    end = end_of_value(head, 0)
    if isinstance(end, NoEnd):  # it runs past the head, unless it is a truncated line with rows after it
        return end is NoEnd.OPEN and not whole and b"\n{" not in head
    try:
        return not head[end:].strip() and all(isinstance(column, dict) for column in _loads(head).values())
    except ValueError:
        return False
