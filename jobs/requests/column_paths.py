"""Finds a value that is nested in a column, by a dotted name such as `request.messages` or `turns.0`."""

from functools import lru_cache
from typing import Any

from infer.jobs.core.column_names import Names
from infer.jobs.requests import cells

ABSENT = object()


def beginnings(path: str) -> tuple[str, ...]:
    """The names that its outermost column may have, longest first, since a name may have dots of its own."""
    parts = path.split(".")
    return tuple(filter(None, (".".join(parts[:count]) for count in range(len(parts), 0, -1))))


def value_at(holder: Any, path: str) -> Any:
    """ABSENT if there is none. A cell's text is looked into as well, if it spells a list or an object."""
    holder = cells.structure(holder)
    if isinstance(holder, list):
        holder = {str(number): item for number, item in enumerate(holder)}
    members = _names(path).view(holder) if isinstance(holder, dict) else {}
    for name in beginnings(path):
        if name in members:
            value = members[name] if name == path else value_at(members[name], path[len(name) + 1 :])
            if value is not ABSENT:
                return value
    return ABSENT


def values_at(holder: Any, path: str) -> Any:
    """As `value_at`. But where `a` is a list of objects, `a.b` is the list of their members `b`."""
    if (value := value_at(holder, path)) is not ABSENT:
        return value
    outer, _, member = path.rpartition(".")
    items = cells.structure(value_at(holder, outer))
    if isinstance(items, list) and items and all(isinstance(item, dict) and member in item for item in items):
        return [item[member] for item in items]
    return ABSENT


@lru_cache(64)
def _names(path: str) -> Names:
    return Names(beginnings(path))
