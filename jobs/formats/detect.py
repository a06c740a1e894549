"""Tells a file's format from its name and its first bytes. The manifest keeps the answer."""

import codecs
import io
import re

import orjson

from infer.engine.errors import Refusal
from infer.jobs.formats import EXTENSIONS, extension_of, streams
from infer.jobs.formats.interface import InputFile
from infer.jobs.formats.json_stream import Damage, Splitter
from infer.jobs.formats.table_header import Header, find_header

_HEAD = 1 << 18  # bytes
_NOT_ROWS = {
    b"PK\3\4": "a zip file or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"%PDF-": "a PDF file. Put its text in a file of rows",
    b"ARROW1": "an Arrow file. Save it as Parquet",
}
_OPENS_AS_JSON = re.compile(rb'{\s*"|\[\s*({\s*"|"|]\s*$)')
_PLAIN_NAME = re.compile(r"[\w.-]{0,40}")
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")


def format_of(file: InputFile) -> str:
    """`file.format` is what the user has said, if anything."""
    extension = extension_of(file.name)
    said = file.format or EXTENSIONS.get(extension)
    with streams.unpacked(file) as stream:
        opening = stream.peek(streams.BUFFER)[:512]
        if said == "parquet" or opening.startswith(b"PAR1\x15"):
            return "parquet"
        _refuse_other_kinds(file, opening)
        head = streams.as_utf8(stream, file.encoding).read(_HEAD)
    whole, head = len(head) < _HEAD, head.removeprefix(codecs.BOM_UTF8).lstrip()
    if said == "json":
        return _json_layout(head, whole)
    if said and (file.format or said != "text"):
        return said
    found = _by_content(file, head, whole, bare_strings=not said)
    if found == "text" and extension and not said:
        raise Refusal(
            f"cannot tell the format of {file.name}. Name it with --input-format, or use one of these extensions: "
            + ", ".join(EXTENSIONS)
        )
    if found != said and head:
        file.tell(
            f"{file.name} is read as {'a prompt on each line' if found == 'text' else found} (see --input-format)"
        )
    return found


def _refuse_other_kinds(file: InputFile, opening: bytes) -> None:
    for mark, what in _NOT_ROWS.items():
        if opening.startswith(mark):
            raise Refusal(f"{file.name} is {what}")
    if opening[257:263] in (b"ustar\0", b"ustar "):
        raise Refusal(f"{file.name} is a tar archive. Unpack it")


def _by_content(file: InputFile, head: bytes, whole: bool, *, bare_strings: bool) -> str:
    if _OPENS_AS_JSON.match(head):
        return _json_layout(head, whole)
    lines = io.StringIO(head.decode(errors="replace"), newline=None).readlines()
    header = find_header(lines, file.prompt_columns, ",")
    if header and _heads_a_table(header):
        return "tsv" if header.separator == "\t" else "csv"
    if bare_strings and head.startswith(b'"') and all(map(_is_row, _lines(head, whole))):
        return "jsonl"
    if len(_CONTROL_BYTE.findall(head)) > 4 + len(head) / 20:
        raise Refusal(f"{file.name} is not text, nor any of the formats that rows are read from")
    return "text"


def _heads_a_table(header: Header) -> bool:
    """Or is it merely the first of some prompts?"""
    if header.titles or not header.fits:
        return header.is_beyond_doubt
    if header.named:
        return header.has_rows or not header.padded
    # Plain names with nothing between them but separators are no sentence. The reader will say what they lack.
    plain = len(header.cells) > 1 and not header.padded and all(map(_PLAIN_NAME.fullmatch, header.cells))
    return plain and header.has_rows


def _json_layout(head: bytes, whole: bool) -> str:
    """Lines, unless going by the brackets makes more sense of it: only lines can outlast a torn row."""
    lines = _lines(head, whole)
    bad_lines = sum(not _is_row(line) for line in lines)
    if lines and not bad_lines:
        return "jsonl"
    bad_values = 0
    try:
        for row in Splitter(io.BytesIO(head).read).rows():
            bad_values += not _is_row(row.data)
    except Damage as damage:
        if whole or not damage.cut_short:
            spread_out = head.startswith(b"[") or lines[:1] == [b"{"]
            return "json" if spread_out and not any(line[:1] == b"{" and _is_row(line) for line in lines) else "jsonl"
    return "json" if head.startswith(b"[") or bad_values < bad_lines else "jsonl"


def _lines(head: bytes, whole: bool) -> list[bytes]:
    lines = head.split(b"\n")
    return list(filter(None, map(bytes.strip, lines if whole else lines[:-1])))


def _is_row(data: bytes) -> bool:
    try:
        return isinstance(orjson.loads(data.removeprefix(codecs.BOM_UTF8)), dict | str)
    except ValueError:
        return False
