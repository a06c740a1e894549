"""Reads a list or an object as Python and numpy print it, which is how pandas and `datasets` write one in a CSV cell.

numpy writes no commas between an array's items, so this is not Python's syntax. Nothing in it is ever evaluated.
"""

import ast
import re
import warnings
from itertools import islice
from typing import Any

from infer.jobs.core.json_values import DEEPEST_NESTING, MOST_CONTAINERS
from infer.jobs.formats.padding import unpadded_throughout

_TOKEN = re.compile(
    r"""\s*+(?:(?P<text>b?(?:'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"))"""
    r"|(?P<number>[+-]?(?:[0-9]{1,99}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?(?![\w.-]))"
    r"|(?P<keyword>\w++=)|(?P<call>[A-Za-z_][\w.]*+\()|(?P<word>[A-Za-z_][\w.]*+|<[\w:'/+. -]*+>)|(?P<mark>\.\.\.|\S))"
)
_WORDS = dict.fromkeys(["True", "true", "np.True_"], True) | dict.fromkeys(["False", "false", "np.False_"], False)
_NULLS = ("None", "null", "nan", "NaN", "NaT", "<NA>")
_WRAPPERS = ("array(", "list(", "np.", "numpy.", "Decimal(", "Timestamp(", "UUID(")  # around the value itself


class _Incomplete(ValueError):
    pass


def parse(text: str) -> Any:
    """Raises ValueError."""
    parser = _Parser(text.strip())
    value = parser.value(0)
    if parser.next:
        raise ValueError("more follows the value")
    return unpadded_throughout(value) if parser.has_arrays else value


def is_incomplete(text: str) -> bool:
    """Whether it is sound as far as it goes, but stops short, or has `...` for some of its items."""
    try:
        parse(text)
    except ValueError as error:
        return isinstance(error, _Incomplete)
    return False


class _Parser:
    def __init__(self, text: str) -> None:
        self.has_arrays = False  # which is what Arrow's lists become in a data frame
        self._tokens = islice(_TOKEN.finditer(text), 2 * MOST_CONTAINERS)
        self.next: re.Match[str] | None = next(self._tokens, None)

    def value(self, depth: int, *, is_argument: bool = False) -> Any:
        token = self._take()
        kind, spelt = token.lastgroup, token[0].strip()
        if depth > DEEPEST_NESTING:
            raise ValueError("it is nested too deeply")
        if kind == "text":
            return _text(spelt)
        if kind == "number":
            return int(spelt) if spelt.lstrip("+-").isdigit() else float(spelt)
        if kind == "word" and (is_argument or spelt in _WORDS or spelt in _NULLS):
            return _WORDS.get(spelt)
        if kind == "keyword" and is_argument:
            return self.value(depth + 1, is_argument=True)
        if kind == "call" and (is_argument or spelt.startswith((*_WRAPPERS, "datetime."))):
            self.has_arrays |= spelt == "array("
            arguments = self._items(")", depth, are_arguments=True)
            end = self.next.start() if self.next else None
            return (
                arguments[0] if arguments and spelt.startswith(_WRAPPERS) else token.string[token.start() : end].strip()
            )
        if spelt in ("[", "("):
            return self._items("]" if spelt == "[" else ")", depth)
        if spelt == "{":
            return self._members(depth)
        is_cut = spelt == "..." or (spelt in ("'", '"') and "\n" not in token.string[token.end() :])
        raise (_Incomplete if is_cut else ValueError)(f"unexpected {spelt}")

    def _items(self, closer: str, depth: int, *, are_arguments: bool = False) -> list[Any]:
        items = []
        while not self._skip(closer):
            items.append(self.value(depth + 1, is_argument=are_arguments))
            if not self._skip(",") and self.next and self.next[0].strip() != closer:
                if not self.next[0][0].isspace():
                    raise ValueError("two items run together")
                self.has_arrays = True
        return items

    def _members(self, depth: int) -> dict[str, Any]:
        members = {}
        while not self._skip("}"):
            key = self.value(depth + 1)
            self._require(":")
            members[str(key)] = self.value(depth + 1)
            if self._skip("}"):
                break
            self._require(",")
        return members

    def _take(self) -> re.Match[str]:
        if (token := self.next) is None:
            raise _Incomplete("it stops short")
        self.next = next(self._tokens, None)
        return token

    def _skip(self, mark: str) -> bool:
        return bool(self.next and self.next["mark"] == mark and self._take())

    def _require(self, mark: str) -> None:
        if (found := self._take()["mark"]) != mark:
            raise (_Incomplete if found == "..." else ValueError)(f"it lacks a {mark}")


def _text(literal: str) -> str:
    if "\\" not in literal and literal[0] != "b":
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape
            value = ast.literal_eval(literal)
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    return value.decode() if isinstance(value, bytes) else str(value)
