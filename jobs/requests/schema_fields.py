"""Restores the JSON schemas in a row's settings and tools, after Arrow has stored them."""

from typing import Any

from infer.engine.core import json_schema
from infer.jobs.core.column_names import Columns, folded
from infer.jobs.formats.padding import Structs, unpadded
from infer.jobs.requests import cells

_FIELDS = frozenset(map(folded, ["guided_json", "response_format", "structured_outputs", "guided_decoding", "tools"]))
_FIELDS |= {"format"}  # of a Responses request's `text`
_AROUND_FIELDS = frozenset(map(folded, ["sampling_params", "body", "extra_body", "text", "params", "modelInput"]))
# The members that lead to a schema or are one, and the keywords that hold one of several kinds of value.
_NEVER_JSON_TEXT = (
    *("function", "parameters", "input_schema", "json_schema", "schema", "json", *json_schema.HOLD_BY_NAME),
    *("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf", "type"),
)


def unpadded_around(fields: Columns, structs: dict[str, Structs]) -> Columns:
    """Without padding, but for the schemas. They can mean null, and `json_schema.tidied` tells where."""

    def member(name: str, value: Any, inner: Structs) -> Any:
        if inner and folded(name) in _FIELDS:
            return _without_padded_defaults(value, inner)
        if isinstance(inner, dict) and folded(name) in _AROUND_FIELDS:
            return unpadded_around(value, inner)
        return unpadded(value, inner)

    return {name: member(name, value, structs.get(name)) for name, value in fields.items() if value is not None}


def _without_padded_defaults(value: Any, structs: Structs) -> Any:
    """`tidied` keeps any null default, as JSON may have one. In a struct it is padding, unless its type allows null."""
    if isinstance(structs, list) and isinstance(value, list):
        return [_without_padded_defaults(item, structs[0]) for item in value]
    if not (isinstance(structs, dict) and isinstance(value, dict)):
        return value
    members = {key: _without_padded_defaults(each, structs.get(key)) for key, each in value.items()}
    choices = members["anyOf"] if isinstance(members.get("anyOf"), list) else []
    allows_null = any(isinstance(each, dict) and "null" in str(each.get("type")) for each in (members, *choices))
    return members if allows_null or members.get("default") is not None else json_schema.without(members, "default")


def decoded(value: Any) -> Any:
    """`datasets` keeps an object whose keys vary as JSON text, at any depth, and writes it so in a CSV cell."""
    if isinstance(value, str):
        return value if value == "null" else cells.from_json(value)  # which is the name of a type
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    members = dict(value)
    for key in members.keys() & _NEVER_JSON_TEXT:
        if key in json_schema.HOLD_BY_NAME and isinstance(members[key], dict):
            members[key] = {name: decoded(each) for name, each in members[key].items()}
        else:
            members[key] = decoded(members[key])
    return members
