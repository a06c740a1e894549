"""Parses numbers, flags and lists that arrive as text, as CSV cells do. Only settings and prompts are parsed."""

import re
from contextlib import suppress
from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.core.json_values import dumps, parse_strictly
from infer.jobs.requests import printed

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?")
_PERHAPS_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def scalar(text: str, *, whole: bool) -> Any:
    """A number, a flag or None. Other text comes back as it is, and so does 1,000, which is 1.0 in German."""
    typed = text.strip()
    if not typed or typed.lower() in ("true", "false"):
        return typed.lower() == "true" if typed else None
    if not _NUMBER.fullmatch(typed) or (_PERHAPS_THOUSANDS.fullmatch(typed) and (whole or "," in typed)):
        return text
    return int(typed) if typed.lstrip("+-").isdigit() else float(typed.replace(",", "."))


def structure(value: Any) -> Any:
    """A list or an object, from JSON or from what Python and numpy print. Other values are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(BadRow):
        return parse_strictly(value.encode())
    with suppress(BadRow, ValueError):
        return parse_strictly(dumps(printed.parse(value)))
    return value


def from_json(value: Any) -> Any:
    """What it spells, if it is JSON text. Other values are unchanged."""
    if isinstance(value, str):
        with suppress(BadRow):
            return parse_strictly(value.encode())
    return value


def without_nulls(value: Any) -> dict[str, Any]:
    """Null means absent, since Parquet pads each object with the keys of all the others. Empty for a non-object."""
    return {key: member for key, member in value.items() if member is not None} if isinstance(value, dict) else {}
