"""Numbers, flags and lists that came as text, as all of a table's do. Only settings and prompts are read this way."""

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
    """The text itself where it spells nothing else, or could spell two things: 1,000 is also one, in German."""
    typed = text.strip()
    if not typed or typed.lower() in ("true", "false"):
        return typed.lower() == "true" if typed else None
    if not _NUMBER.fullmatch(typed) or (_PERHAPS_THOUSANDS.fullmatch(typed) and (whole or "," in typed)):
        return text
    return int(typed) if typed.lstrip("+-").isdigit() else float(typed.replace(",", "."))


def structure(value: Any) -> Any:
    """A list or an object, from JSON or from the Python that pandas writes. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(BadRow):
        return parse_row(value.encode())
    if len(value) <= _LONGEST_LITERAL:
        literal = value.strip()
        if _NUMPY_TEXTS.fullmatch(literal):  # Python would join them into one
            literal = f"[{', '.join(re.findall(_QUOTED, literal))}]"
        with (
            suppress(BadRow, SyntaxError, ValueError, TypeError, MemoryError, RecursionError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return parse_row(orjson.dumps(ast.literal_eval(literal), option=orjson.OPT_NON_STR_KEYS))
    return value
