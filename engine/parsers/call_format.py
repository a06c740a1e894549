"""The syntax of a model's tool calls, as pieces of literal text around names and values, and the reader for it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from infer.engine.core.turn_format import Channels
from infer.engine.parsers.known_turns import IDS, NAMES
from infer.engine.parsers.literals import as_json, end_of, literal_at, typed
from infer.engine.parsers.markers import MARKER, fine_atoms, leading_blanks

Functions = Mapping[str, dict[str, Any]]  # by name

KEY = "\ue000"  # stands for an argument's key, in a piece that repeats it
_JSON_START = re.compile(r"[\[\s]*(\{.*)?$", re.DOTALL)
_VARYING = dict.fromkeys(IDS, r"[\w.:-]*") | dict.fromkeys(NAMES, r"[\w.:/-]+")
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_NAME = r"[\w.:/-]+?"
KEY_PATTERN = r"[\w$@#][\w.$@#/ \[\]-]*?"


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Reading(NamedTuple):
    calls: list[Call]
    rest: str  # the text around them


Found = tuple[list[Call], int]  # the calls that begin at some place, and where the reading of them has ended


def scanned(text: str, opening: re.Pattern[str], calls_at: Callable[[re.Match[str]], Found]) -> Reading:
    """Takes out the calls that follow each match of `opening`. What gives none stays in the text."""
    calls: list[Call] = []
    rest, kept_from, at = [], 0, 0
    while at < len(text) and (opener := opening.search(text, at)):
        found, end = calls_at(opener)
        if found:
            calls += found
            rest.append(text[kept_from : opener.start()])
            kept_from = end
        at = max(end, opener.start() + 1)
    return Reading(calls, "".join([*rest, text[kept_from:]]).strip())


def are_offered(calls: list[Call], functions: Functions) -> bool:
    return all(call.name in functions for call in calls)


class Value(NamedTuple):
    """What stands between an argument's key and its value, and after the value."""

    opener: str
    closer: str


class Pairs(NamedTuple):
    """Arguments that are written one by one, as in Python's f(a=1, b="x") or <parameter=a>1</parameter>."""

    first: str  # before the first key
    next: str  # before any other
    text: Value | None  # set if strings stand bare. If `other` is the same, only the schema tells the types
    other: Value
    quote: str = ""  # a marker around strings, in place of quotation marks


class CallFormat(NamedTuple):
    """Calls are written as: head NAME middle ARGUMENTS, then more of: between NAME middle ARGUMENTS, and then tail."""

    head: str
    middle: str
    tail: str
    between: str | None = None  # None if a turn has one call
    pairs: Pairs | None = None  # None if the arguments are one object
    later_head: str = ""  # after text, if that differs
    channels: Channels | None = None  # set if the name is in a header, whose parts come in any order

    @property
    def marker(self) -> str:
        """What shows that a call begins. Without one, only a call of an offered function counts."""
        if self.channels:
            return self.channels.recipient
        return found[0] if (found := MARKER.search(self.head)) else _JSON_START.sub("", self.head).strip()

    def is_begun_in(self, text: str, functions: Functions) -> bool:
        """Whether the text holds a part of a call, whole or not."""
        if self.channels:
            return bool(_opening(self).search(text))
        own = [self.marker, *MARKER.findall(self.middle + (self.between or ""))]
        if any(marker in text for marker in own if marker):
            return True
        return any(found["name"] in functions for found in _opening(self).finditer(text))

    def read(self, text: str, functions: Functions) -> Reading:
        """A call that is malformed or cut off stays in the text."""

        def calls_at(opener: re.Match[str]) -> Found:
            calls, end = self._series(text, opener, functions)
            return calls if self.marker or are_offered(calls, functions) else [], end

        return scanned(text, _opening(self), calls_at)

    def _series(self, text: str, opener: re.Match[str], functions: Functions) -> Found:
        calls: list[Call] = []
        at = opener.end()
        named: re.Match[str] | None = opener
        with suppress(ValueError, RecursionError):
            while named:
                arguments, end = self._arguments(text, named.end(), functions.get(named["name"], {}))
                calls, at = [*calls, Call(named["name"], as_json(arguments))], end
                named = None if self.between is None else _named(self, self.between).match(text, at)
        return calls, end_of(_as_much_of(self.tail), text, at)

    def _arguments(self, text: str, at: int, function: dict[str, Any]) -> tuple[Any, int]:
        if self.pairs is None:
            value, at = literal_at(text, at)
            return literal_at(value, 0)[0] if isinstance(value, str) else value, at
        parameters, arguments = function.get("parameters", {}), dict[str, Any]()
        while found := _pair(self.pairs, not arguments).match(text, at):
            arguments[found["key"]], at = self._value(self.pairs, text, found, _schema_of(found["key"], parameters))
        ends = (_first_atom(each).match(text, at) for each in (self.tail, self.between) if each is not None)
        if not any(ends):  # so that a call which was cut off between two arguments does not pass for a whole one
            raise ValueError
        return arguments, at

    @staticmethod
    def _value(pairs: Pairs, text: str, found: re.Match[str], schema: Any) -> tuple[Any, int]:
        at, key = found.end(), found["key"]
        if pairs.text is None or found["text"] is None:
            value, at = literal_at(text, at, pairs.quote)
            if not (closed := re.compile(_loose(pairs.other.closer.replace(KEY, key))).match(text, at)):
                raise ValueError
            return value, closed.end()
        opener, closer = pairs.text.opener, pairs.text.closer.replace(KEY, key)
        end = text.index(closer.strip(), at)
        bare = text[at:end].removeprefix(opener[len(opener.rstrip()) :])
        bare = bare.removesuffix(leading_blanks(closer))
        bare = wrapped[1] if (wrapped := _CDATA.fullmatch(bare)) else bare
        return typed(bare, schema) if pairs.text == pairs.other else bare, end + len(closer.strip())


def _schema_of(key: str, parameters: dict[str, Any]) -> Any:
    declared = parameters.get("properties")
    return resolved(declared.get(key), parameters) if isinstance(declared, dict) else None


def resolved(schema: Any, parameters: dict[str, Any], depth: int = 4) -> Any:
    """With its references to the function's definitions followed, at the top and in its branches."""
    if not isinstance(schema, dict) or not depth:
        return schema
    if found := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref"))):
        defined = parameters.get(found[1])
        if isinstance(defined, dict) and isinstance(target := defined.get(found[2]), dict):
            return resolved(
                target | {key: each for key, each in schema.items() if key != "$ref"}, parameters, depth - 1
            )
    lists = {key: schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)}
    return schema | {key: [resolved(each, parameters, depth - 1) for each in lists[key]] for key in lists}


def _pieces(literal: str) -> list[str]:
    """A pattern for each atom that is no blank. Any id, name or number may stand where the known turn had one."""
    return [
        _VARYING.get(atom) or (r"\d+" if atom.isdecimal() else re.escape(atom))
        for atom in fine_atoms(literal)
        if atom.strip()
    ]


def _loose(literal: str) -> str:
    """A pattern that allows any blanks before each atom."""
    return "".join(rf"\s*+{piece}" for piece in _pieces(literal))


@cache
def _as_much_of(literal: str) -> re.Pattern[str]:
    pieces = _pieces(literal)
    return re.compile("".join(rf"(?:\s*{piece}" for piece in pieces) + ")?" * len(pieces))


@cache
def _first_atom(literal: str) -> re.Pattern[str]:
    return re.compile(rf"\s*{next(iter(_pieces(literal)), '$')}")


def _name_and_middle(form: CallFormat) -> str:
    if form.channels:
        return rf"(?P<name>{_NAME})(?![\w.:/-]).{{0,80}}?{re.escape(form.channels.header_end)}"
    middle = _loose(form.middle)
    return rf"[ \n]?(?P<name>{_NAME}){middle}" if middle else rf"[ \n]?(?P<name>{_NAME})(?![\w.:/-])"


@cache
def _named(form: CallFormat, before: str) -> re.Pattern[str]:
    return re.compile(_loose(before) + _name_and_middle(form))


@cache
def _opening(form: CallFormat) -> re.Pattern[str]:
    if channels := form.channels:
        namespace = re.escape(form.head.partition(channels.recipient)[2])
        before = rf"(?:{re.escape(channels.restart)})?(?:{re.escape(channels.marker)}\w+)? ?"
        return re.compile(rf"{before}{re.escape(channels.recipient)}(?:{namespace})?{_name_and_middle(form)}")
    head, later = (_loose(each).removeprefix(r"\s*+") for each in (form.head, form.later_head))
    heads = [head if form.marker else rf"^[ \t]*{head}" if head else r"\A\s*", *filter(None, [later])]
    return re.compile(f"(?:{'|'.join(heads)}){_name_and_middle(form)}", re.MULTILINE)


@cache
def _pair(pairs: Pairs, is_first: bool) -> re.Pattern[str]:
    """Matches up to an argument's value."""
    text = _loose(pairs.text.opener) if pairs.text else "(?!)"
    before = _loose(pairs.first if is_first else pairs.next)
    return re.compile(rf"{before}\s*+(?P<key>{KEY_PATTERN})(?:(?P<text>{text})|{_loose(pairs.other.opener)})")
