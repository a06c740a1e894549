"""Finds where a JSON value ends by matching its brackets, without building it."""

import re
from enum import Enum, auto

import orjson

from infer.jobs.core.json_values import has_too_many_values, with_nulls

STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_CLOSERS = {ord("{"): ord("}"), ord("["): ord("]")}
_LONGEST_TOKEN = 12  # a surrogate pair's escapes, which a parser faults at their start if they are cut


def _balanced(depth: int, barred: bytes = b"") -> bytes:
    """Text whose brackets are matched and nest no deeper than this, with no `barred` byte outside its strings."""
    nested = rb"|{%s}|\[%s\]" % ((_balanced(depth - 1, barred),) * 2) if depth else b""
    return rb'(?:[^"{}\[\]%s]++|%s%s)*+' % (barred, STRING, nested)


SHALLOW_OBJECT = rb"{%s}" % _balanced(4)
# Small values are passed over inside the pattern, unless one begins its line: that may be the next row.
_UP_TO_A_BRACKET = re.compile(rb"%s(?:\n\s*+(?![{\[])%s)*+\s*+" % ((_balanced(3, rb"\n"),) * 2))
_SCALAR = re.compile(rb'%s|[^\n,"{}\[\]]++' % STRING)


class NoEnd(Enum):
    BROKEN = auto()  # no later bytes can make it a value
    OPEN = auto()  # it runs to the end of the data


def end_of_value(data: bytes, at: int) -> int | NoEnd:
    if data[at] not in b"{}[]" and (scalar := _SCALAR.match(data, at)):
        return scalar.end() if scalar.end() < len(data) or data[at] == ord('"') else NoEnd.OPEN
    start, closers = at, list[int]()
    while at < len(data):
        if data[at] in _CLOSERS:
            if closers and not _may_open_a_value(data, start, at, in_array=closers[-1] == ord("]")):
                return NoEnd.BROKEN
            closers.append(_CLOSERS[data[at]])
        elif data[at] == ord('"'):
            return NoEnd.OPEN if data.find(b"\n", at) < 0 else NoEnd.BROKEN
        elif not closers or closers.pop() != data[at]:
            return NoEnd.BROKEN
        if not closers:
            return at + 1
        at = end_of_match(_UP_TO_A_BRACKET, data, at + 1)
    return NoEnd.OPEN


def _may_open_a_value(data: bytes, start: int, at: int, *, in_array: bool) -> bool:
    """Only a bracket that begins its line is judged, so that a row which was cut short does not take in the next."""
    before = at - 1
    while before > start and data[before] in b" \t\r\n":
        before -= 1
    return data.find(b"\n", before, at) < 0 or data[before] in (b"[," if in_array else b":")


def is_valid(value: bytes) -> bool:
    """A value that is too large to parse is given the benefit of the doubt, and fails later as one row."""
    try:
        if not has_too_many_values(value):
            orjson.loads(with_nulls(value))
    except ValueError:
        return False
    return True


def may_become_valid(start: bytes) -> bool:
    """Whether nothing is wrong with it, but that it stops."""
    if has_too_many_values(start):
        return True
    whole_lines = start[: start.rfind(b"\n") + 1]
    for text, slack in ((whole_lines, 0), (start, _LONGEST_TOKEN)):
        decoded = with_nulls(text).decode(errors="replace").rstrip()
        try:
            orjson.loads(decoded)
        except orjson.JSONDecodeError as error:
            if "end of data" not in error.msg and error.pos < len(decoded) - slack:
                return False
    return True


def end_of_match(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    found = pattern.match(data, at)
    return found.end() if found else at
