"""Reads values as models write them in calls: JSON, Python's literals, or either with bare keys and other quotes."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

DECODER = json.JSONDecoder(strict=False)  # models write newlines inside strings
_BLANKS = re.compile(r"\s*")
_QUOTED = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", re.DOTALL)
_BARE_KEY = re.compile(r"[^\s:,{}\[\]][^:,{}\[\]\n]*")
_WORD = re.compile(r"(?:True|False|None)\b")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}


def literal_at(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """The value and its end. `quote` is a marker that stands on both sides of a string. Raises ValueError."""
    at = end_of(_BLANKS, text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    with suppress(ValueError):
        return DECODER.raw_decode(text, at)
    if found := _QUOTED.match(text, at) or _WORD.match(text, at):
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(found[0].replace("\n", "\\n")), found.end()
    if closer := _BRACKETS.get(text[at : at + 1]):
        return _members(text, at + 1, closer, quote)
    raise ValueError


def typed(text: str, schema: Any) -> Any:
    """A value that was written bare. Text stays text wherever the schema allows it, as a postcode must."""
    kinds = kinds_of(schema)
    if "string" in kinds or not isinstance(schema, dict):
        return None if "null" in kinds and text in ("null", "None") else text
    with suppress(ValueError, RecursionError):
        value, end = literal_at(text, 0)
        if not text[end:].strip():
            return value
    return text


def as_json(arguments: Any) -> str:
    """Raises ValueError for a non-object, NaN or a lone surrogate."""
    if not isinstance(arguments, dict):
        raise ValueError
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


def end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    """Skips what the pattern matches there."""
    found = pattern.match(text, at)
    return found.end() if found else at


def _members(text: str, at: int, closer: str, quote: str) -> tuple[Any, int]:
    items: list[Any] = []
    while not text.startswith(closer, at := end_of(_BLANKS, text, at)):
        if closer == "}":
            key, at = _key(text, at, quote)
            value, at = literal_at(text, at, quote)
            items.append((key, value))
        else:
            value, at = literal_at(text, at, quote)
            items.append(value)
        if text.startswith(",", at := end_of(_BLANKS, text, at)):
            at += 1
        elif not text.startswith(closer, at):
            raise ValueError
    return dict(items) if closer == "}" else items, at + 1


def _key(text: str, at: int, quote: str) -> tuple[str, int]:
    if text.startswith(("'", '"', quote or "'"), at):
        key, at = literal_at(text, at, quote)
    elif found := _BARE_KEY.match(text, at):
        key, at = found[0].strip(), found.end()
    else:
        raise ValueError
    if not text.startswith(":", at := end_of(_BLANKS, text, at)):
        raise ValueError
    return key, at + 1


def kinds_of(schema: Any) -> set[str]:
    """The JSON types that a schema names."""
    if not isinstance(schema, dict):
        return set()
    own = schema.get("type", [])
    kinds = set(map(str, own)) if isinstance(own, list) else {str(own)}
    values = [*(schema["enum"] if isinstance(schema.get("enum"), list) else []), schema.get("const", 0)]
    kinds |= {"string"} if any(isinstance(each, str) for each in values) else set()
    branches = (
        each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]
    )
    return kinds.union(*map(kinds_of, branches))
