"""Strict, lossless JSON: orjson for speed, and the standard library for values that orjson would change or refuse."""

import json
import re
from typing import Any

import orjson

from infer.engine.core.errors import BadRow

DEEPEST_NESTING = 100

# orjson silently reads an integer beyond 64 bits as a float.
_LONG_NUMBER = re.compile(rb"[:\[,]\s*-?\d{19}")


def loads(data: bytes) -> Any:
    value = orjson.loads(data)
    return json.loads(data) if _LONG_NUMBER.search(data) else value


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def as_row(value: Any) -> bytes:
    """Copied, because orjson's result keeps a buffer of several times its size, and rows are held by the thousand."""
    return bytes(memoryview(orjson.dumps(value)))


def parse_row(data: bytes) -> Any:
    try:
        value = loads(data)
    except (ValueError, RecursionError) as error:
        raise BadRow("invalid_json", _explain(data, error)) from None
    if data.count(b"[") + data.count(b"{") > DEEPEST_NESTING and _too_deep(value):
        raise BadRow("row_too_deep", f"it is nested more than {DEEPEST_NESTING} levels deep. Flatten it")
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
    return bool(level)


def _explain(data: bytes, error: Exception) -> str:
    try:
        text = data.decode()
    except UnicodeDecodeError as bad:
        return not_utf8(bad).message
    if not isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error})"
    if text[error.pos :].lstrip("-").startswith(("NaN", "Infinity")):
        return f"NaN and Infinity are not JSON (column {error.pos + 1}). Write null in their place"
    if text.startswith(("//", "/*", "#", "```")):
        return f"it is a {'code fence' if text[0] == '`' else 'comment'}, which JSON does not have. Remove it"
    if error.lineno > 1:
        return f"the row that begins here is not valid JSON ({error.msg}, in its line {error.lineno})"
    return f"it is not valid JSON ({error.msg}, column {error.pos + 1}). Put one whole JSON value on each line"


def not_utf8(error: UnicodeDecodeError) -> BadRow:
    advice = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252"
    return BadRow("invalid_utf8", f"it is not UTF-8 (byte {error.start + 1}). {advice}")
