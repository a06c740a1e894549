"""Removes Arrow's padding: a struct has the keys of every object in its column, with null for those that it lacked."""

from typing import Any, TypeAlias

Structs: TypeAlias = "dict[str, Structs] | list[Structs] | None"
"""Where a value has structs. A struct lists its members, and a list or a map has one entry for all its items.

Elsewhere a null is meant: as an item, or in a value of the JSON type.
"""


def unpadded(value: Any, structs: Structs) -> Any:
    if isinstance(structs, dict) and isinstance(value, dict):
        return {key: unpadded(member, structs.get(key)) for key, member in value.items() if member is not None}
    if isinstance(structs, list) and isinstance(value, dict):
        return {key: unpadded(item, structs[0]) for key, item in value.items()}
    if isinstance(structs, list) and isinstance(value, list):
        return [unpadded(item, structs[0]) for item in value]
    return value


def unpadded_throughout(value: Any) -> Any:
    """For a value that has been through Arrow, and whose type is no longer known."""
    if isinstance(value, dict):
        return {key: unpadded_throughout(member) for key, member in value.items() if member is not None}
    return list(map(unpadded_throughout, value)) if isinstance(value, list) else value
