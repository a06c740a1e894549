"""Walks through JSON schemas, and finds the mistakes that would leave an answer unconstrained."""

from collections.abc import Callable
from typing import Any, TypeGuard

Schema = dict[str, Any]

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])

_HOLD_ONE = (
    *("items", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_HOLD_A_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS = frozenset(
    [
        *(*_HOLD_ONE, *_HOLD_A_LIST, *HOLD_BY_NAME, "$ref", "type", "enum", "const", "required", "format", "pattern"),
        *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    ]
)
_NOTES = frozenset(["title", "description", "default", "examples", "$schema", "$id", "$comment"])
_OWN = ("_", "x-", "$", "@")  # a key that begins so is meant to be no keyword
_GIVES_CONTENT = ("properties", "patternProperties", "additionalProperties", "$ref", "allOf", "anyOf", "oneOf")
# The keywords that are long enough for a typo to be told from another word, and what each holds.
_LONG: dict[str, type | tuple[type, ...]] = {
    **{keyword: (int, float) for keyword in _KEYWORDS if keyword.startswith(("min", "max", "exclusive", "multiple"))},
    "properties": dict,
    "patternProperties": dict,
    "additionalProperties": (bool, dict),
    "uniqueItems": bool,
    "required": list,
    "prefixItems": list,
    "pattern": str,
    "format": str,
}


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
        for key in _strange_keys(node):
            if (meant := _nearly(key, node[key])) and meant not in node:
                return f"`{key[:40]}` is no keyword. Write `{meant}`"
            is_empty = node.get("type") == "object" and node.keys().isdisjoint(_GIVES_CONTENT)
            if is_empty and isinstance(node[key], dict) and "type" in node[key] and types_of(node[key]) & TYPES:
                return f"`{key[:40]}` is no keyword. Put it under `properties`"
    if (strange := [key for key in schema if key not in _NOTES]) and _KEYWORDS.isdisjoint(schema):
        return f'`{strange[0][:40]}` is no keyword, and it has none. Begin with {{"type": "object", "properties": ...}}'
    return None


def is_by_pydantic(schema: Schema) -> bool:
    """It gives the field `unit_price` the title `Unit Price`."""
    listed = (node["properties"] for node in nodes(schema) if isinstance(node.get("properties"), dict))
    fields = ((name, each) for properties in listed for name, each in properties.items() if isinstance(each, dict))
    return any(each.get("title") == name.title().replace("_", " ") for name, each in fields)


def is_bare_decimal(node: Schema) -> bool:
    """Whether it is what pydantic, since 2.14, gives for a Decimal. It gives the same for `float | str`."""
    branches = node["anyOf"] if isinstance(node.get("anyOf"), list) else []
    match [each for each in branches if each != {"type": "null"}]:
        case [{"type": "number", **bounds}, {"type": "string", **rules}]:
            return not rules and all(type(value) is float for value in bounds.values())
    return False


def rebuilt(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """With `change` applied to it and to each schema inside it."""
    return mapped(change(schema), lambda each: rebuilt(each, change)) if isinstance(schema, dict) else schema


def mapped(node: Schema, change: Callable[[Any], Any]) -> Schema:
    """With `change` applied to the schemas that it holds directly."""
    node = dict(node)
    for key, value in node.items():
        if key in _HOLD_A_LIST and isinstance(value, list):
            node[key] = [change(each) for each in value]
        elif key in HOLD_BY_NAME and isinstance(value, dict):
            node[key] = {name: change(each) for name, each in value.items() if each is not None}
        elif key in _HOLD_ONE:
            node[key] = change(value)
    return node


def nodes(schema: Schema) -> list[Schema]:
    found: list[Schema] = []

    def note(node: Schema) -> Schema:
        found.append(node)
        return node

    rebuilt(schema, note)
    return found


def without(node: Schema, *keys: str) -> Schema:
    return {key: value for key, value in node.items() if key not in keys}


def both(node: Schema, more: Schema) -> Schema:
    """What fits the two. `more` must not rely on other keywords, as `additionalProperties` does."""
    return node | more if node.keys().isdisjoint(more) else node | {"allOf": [*node.get("allOf", []), more]}


def types_of(node: Schema) -> set[str]:
    named = node.get("type", list(TYPES))
    return set(map(str, named if isinstance(named, list) else [named]))


def is_number(value: Any) -> TypeGuard[int | float]:
    return type(value) in (int, float)


def _strange_keys(node: Schema) -> list[str]:
    return [key for key in node if key not in _KEYWORDS and key not in _NOTES and not key.startswith(_OWN)]


def _nearly(key: str, value: Any) -> str | None:
    """The keyword that it is in another letter case or with separators, or but for one typo."""
    letters = key.lower().replace("_", "").replace("-", "").replace(" ", "")
    for keyword in sorted(_KEYWORDS):
        if letters == keyword.lower():
            return keyword
    fitting = (keyword for keyword, kind in sorted(_LONG.items()) if isinstance(value, kind))
    return next((keyword for keyword in fitting if _is_a_typo(letters, keyword.lower())), None)


def _is_a_typo(word: str, of: str) -> bool:
    """One letter was added, left out or changed, or two were swapped."""
    same = next((at for at, (one, other) in enumerate(zip(word, of, strict=False)) if one != other), None)
    if same is None:
        return len(of) - len(word) == 1  # a longer one, such as `formats`, is a word of its own
    word, of = word[same:], of[same:]
    return word[1:] in (of, of[1:]) or word == of[1:] or word == of[1::-1] + of[2:]
