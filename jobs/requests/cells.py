"""Parses numbers, flags and lists that arrive as text, as CSV cells do. Only settings and prompts are parsed."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

import orjson

from infer.engine.core.errors import BadRow
from infer.jobs.core.json_values import parse_row

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?")
_PERHAPS_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_TEXTS = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")
_LONGEST_LITERAL = 2**20  # characters


def scalar(text: str, *, whole: bool) -> Any:
    """A number, a flag or None. Other text comes back as it is, and so does 1,000, which is 1.0 in German."""
    typed = text.strip()
    if not typed or typed.lower() in ("true", "false"):
        return typed.lower() == "true" if typed else None
    if not _NUMBER.fullmatch(typed) or (_PERHAPS_THOUSANDS.fullmatch(typed) and (whole or "," in typed)):
        return text
    return int(typed) if typed.lstrip("+-").isdigit() else float(typed.replace(",", "."))


def structure(value: Any) -> Any:
    """A list or an object, from JSON or from the Python repr that pandas writes. Other values are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(BadRow):
        return parse_row(value.encode())
    if len(value) <= _LONGEST_LITERAL:
        literal = value.strip()
        if _NUMPY_TEXTS.fullmatch(literal):  # numpy writes no commas, so Python would join the strings
            literal = f"[{', '.join(re.findall(_QUOTED, literal))}]"
        with (
            suppress(BadRow, SyntaxError, ValueError, TypeError, MemoryError, RecursionError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return parse_row(orjson.dumps(ast.literal_eval(literal), option=orjson.OPT_NON_STR_KEYS))
    return value


def without_nulls(value: Any) -> dict[str, Any]:
    """Null means absent, since Parquet pads each object with the keys of all the others. Empty for a non-object."""
    return {key: member for key, member in value.items() if member is not None} if isinstance(value, dict) else {}
