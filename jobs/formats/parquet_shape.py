"""Finds the one Arrow type that holds a stream of JSON values without loss, using JSON text where none does."""

import re
from typing import Any

import pyarrow as pa

from infer.jobs.formats.parquet_types import DEEPEST_TYPE, JSON_TEXT, is_list

WIDEST_OBJECT = 256  # Parquet columns. An object that needs more has keys that are data, not names

_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_UNKNOWN = pa.null()


class TypeInference:
    """What has been seen at one place in the records. `expected` settles whatever the values leave open."""

    def __init__(self, expected: pa.DataType = _UNKNOWN, depth: int = 0, widest: int = WIDEST_OBJECT) -> None:
        self.kinds: set[type] = set()
        self.needs_json = expected == JSON_TEXT
        self.has_surrogates = False  # which UTF-8 cannot hold, and JSON's escapes can
        self._expected = expected
        self._depth = depth
        self._widest = widest
        self._least = self._greatest = 0  # of the integers
        self._members: dict[str, TypeInference] = {}
        self._items: TypeInference | None = None  # of a list or a map

    def observe(self, values: list[Any]) -> None:
        values = [value for value in values if value is not None]
        self.kinds.update(map(type, values))
        if str in self.kinds and any(type(value) is str and not _is_utf8(value) for value in values):
            self.has_surrogates = True
        if values and not self.needs_json and not self._absorb(values):
            self.needs_json, self._members, self._items = True, {}, None

    def arrow_type(self) -> pa.DataType:
        if self.needs_json:
            return JSON_TEXT
        if not self.kinds:
            return self._expected
        if self._items is not None:
            items = self._items.arrow_type()
            return pa.map_(pa.string(), items) if dict in self.kinds else pa.list_(items)
        if dict in self.kinds:
            members = [(name, shape.arrow_type()) for name, shape in self._members.items()]
            return pa.struct(members) if members else JSON_TEXT  # Parquet has no empty struct
        return pa.float64() if self._is_floating() else _SCALARS[next(iter(self.kinds))]

    def _absorb(self, values: list[Any]) -> bool:
        """False once no type holds everything that was seen."""
        if self.kinds <= {int, float}:
            return self._absorb_numbers(values)
        if len(self.kinds) > 1 or self.has_surrogates:
            return False
        if self.kinds <= {bool, str}:
            return True
        if self._depth >= DEEPEST_TYPE:
            return False
        if dict in self.kinds:
            return self._absorb_objects(values)
        expected = self._expected.value_type if is_list(self._expected) else _UNKNOWN
        self._observe_items([item for value in values for item in value], expected)
        return True

    def _absorb_numbers(self, values: list[Any]) -> bool:
        integers = [self._least, self._greatest, *(value for value in values if type(value) is int)]
        self._least, self._greatest = min(integers), max(integers)
        bound = 2**53 if self._is_floating() else 2**63
        return -bound <= self._least and self._greatest < bound

    def _absorb_objects(self, values: list[dict[str, Any]]) -> bool:
        members: dict[str, list[Any]] = {}
        for value in values:
            for name, member in value.items():
                members.setdefault(name, []).append(member)
        if not all(_is_utf8(name) and "\0" not in name for name in members):
            return False
        if pa.types.is_map(self._expected):
            self._observe_items([item for group in members.values() for item in group], self._expected.item_type)
            return True
        if len(members) > self._widest:
            return False
        expected = {field.name: field.type for field in self._expected} if pa.types.is_struct(self._expected) else {}
        for name, group in members.items():
            if name not in self._members:
                self._members[name] = TypeInference(expected.get(name, _UNKNOWN), self._depth + 1)
            self._members[name].observe(group)
        return self._width() <= self._widest

    def _observe_items(self, items: list[Any], expected: pa.DataType) -> None:
        self._items = self._items or TypeInference(expected, self._depth + 1)
        self._items.observe(items)

    def _is_floating(self) -> bool:
        return float in self.kinds or (int in self.kinds and pa.types.is_floating(self._expected))

    def _width(self) -> int:
        return self._items._width() if self._items else sum(shape._width() for shape in self._members.values()) or 1


def _is_utf8(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)
