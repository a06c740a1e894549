"""Walks through JSON schemas, and finds the mistakes that would leave an answer unconstrained."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_HOLD_ONE = ("items", "additionalItems", "additionalProperties", "contains", "not", "if", "then", "else")
_HOLD_A_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS = frozenset(
    [
        *(*_HOLD_ONE, *_HOLD_A_LIST, *_HOLD_BY_NAME, "$ref", "type", "enum", "const", "required", "format", "pattern"),
        *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "propertyNames"),
    ]
)
_NOTES = frozenset(["title", "description", "default", "examples", "$schema", "$id", "$comment"])
_BY_LETTERS = {keyword.lower(): keyword for keyword in _KEYWORDS}


def tidied(schema: Any) -> Any:
    """Without the nulls that Parquet pads an object with. Two keywords can mean null, if that makes sense there."""

    def tidy(node: Schema) -> Schema:
        nulls = {key for key, value in node.items() if value is None}
        if nulls <= {"const", "default"}:
            may_be_null = "null" in str(node.get("type", "null")) and _KEYWORDS.intersection(node) <= {"const", "type"}
            nulls -= {"const", "default"} if may_be_null else {"default"}
        return {key: value for key, value in node.items() if key not in nulls}

    return rebuilt(schema, tidy)


def mistake_in(schema: Schema) -> str | None:
    """The standard ignores keywords that it does not know, and so would allow what they were meant to forbid."""
    for node in nodes(schema):
        for key in (key for key in node if key not in _KEYWORDS | _NOTES):
            if meant := _BY_LETTERS.get(key.lower().replace("_", "").replace("-", "")):
                return f"`{key}` is no keyword. Write `{meant}`"
            is_astray = node.get("type") == "object" and "properties" not in node and not key.startswith("x-")
            if is_astray and isinstance(node[key], dict) and "type" in node[key]:
                return f"`{key[:40]}` is no keyword. Put it under `properties`"
    if (strange := [key for key in schema if key not in _NOTES]) and _KEYWORDS.isdisjoint(schema):
        return f'`{strange[0][:40]}` is no keyword, and it has none. Begin with {{"type": "object", "properties": ...}}'
    return None


def rebuilt(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """With `change` applied to it and to each schema inside it."""
    if not isinstance(schema, dict):
        return schema
    node = dict(change(schema))
    for key, value in node.items():
        if key in _HOLD_A_LIST and isinstance(value, list):
            node[key] = [rebuilt(each, change) for each in value]
        elif key in _HOLD_BY_NAME and isinstance(value, dict):
            node[key] = {name: rebuilt(each, change) for name, each in value.items() if each is not None}
        elif key in _HOLD_ONE:
            node[key] = rebuilt(value, change)
    return node


def nodes(schema: Schema) -> list[Schema]:
    found: list[Schema] = []

    def note(node: Schema) -> Schema:
        found.append(node)
        return node

    rebuilt(schema, note)
    return found
