"""Rewrites a JSON schema for llguidance, so that whatever fits the grammar fits the schema as given."""

import math
from typing import Any, TypeGuard

from infer.engine.core.json_schema import Schema, nodes, rebuilt

_OPENS_AN_OBJECT = ("additionalProperties", "patternProperties", "minProperties")
_COMBINES = ("$ref", "allOf", "anyOf", "oneOf")
_IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")  # 30.0 is one too
_EXACT_UP_TO = 2**53  # llguidance holds each number as a float
_NUDGE = 1e-12


def enforceable(schema: Schema) -> Schema:
    """Raises ValueError for what llguidance would take, and then not hold an answer to."""
    for change in (_without_idle_keywords, _with_exact_numbers, _with_firm_bounds, _with_countable_properties):
        schema = rebuilt(schema, change)
    return schema


def closed(schema: Schema) -> Schema:
    """An object that lists its properties gets no others, unless it allows them in so many words.

    Where an object's properties are spread over several schemas, that would leave nothing, so then all stays open.
    """
    if any(map(_is_spread, nodes(schema))):
        return schema

    def close(node: Schema) -> Schema:
        listed = node.get("properties")
        if not listed or not isinstance(listed, dict) or any(key in node for key in _OPENS_AN_OBJECT):
            return node
        is_whole = all(str(name) in listed for name in _list(node, "required"))
        return node | {"additionalProperties": False} if is_whole else node

    return dict(rebuilt(schema, close))


def _without_idle_keywords(node: Schema) -> Schema:
    """llguidance refuses these even where they ask for nothing, as in zod's records and optional values."""
    node = {key: value for key, value in node.items() if (key, value) not in _IDLE}
    if {"not": {}} in (branches := _list(node, "anyOf")):
        node["anyOf"] = [branch for branch in branches if branch != {"not": {}}]
    return node


def _with_exact_numbers(node: Schema) -> Schema:
    for value in (node.get("const"), *_list(node, "enum")):
        if _is_number(value) and abs(value) > _EXACT_UP_TO:
            raise ValueError(f"the number {value} has too many digits to be kept exact, unless it is a string")
    huge = {key: node[key] for key in _INWARD if type(node.get(key)) is int and _EXACT_UP_TO < abs(node[key]) < 2**64}
    counts = {key: int(node[key]) for key in _COUNTS if type(node.get(key)) is float and node[key].is_integer()}
    return node | counts | {key: math.nextafter(value, _INWARD[key]) for key, value in huge.items()}


def _with_firm_bounds(node: Schema) -> Schema:
    """llguidance lets 0 into (0, 0.5], and -1 into [-1.5, -1). A bound that is a hair further in keeps them out."""
    for exclusive, inclusive, sign in (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)):
        bound, other = node.get(exclusive), node.get(inclusive, -sign * math.inf)
        if node.get("type") != "integer" and _is_number(bound) and _is_number(other) and 0 <= sign * bound < 1e11:
            step = _NUDGE * 10 ** (len(str(int(abs(bound)))) - 1)
            if bound == int(bound) and sign * other <= sign * bound:
                node = node | {inclusive: round(bound + sign * step, 12)}
    return node


def _with_countable_properties(node: Schema) -> Schema:
    if _is_number(least := node.get("minProperties")) and least > len(_list(node, "required")) + 1:
        raise ValueError("`minProperties` could be met by writing one key twice, unless the keys are `required`")
    return node


def _is_spread(node: Schema) -> bool:
    ways = sum(key in node for key in _COMBINES)
    has_its_own = any(key in node for key in ("properties", "required", "enum", "const", *_OPENS_AN_OBJECT))
    return len(_list(node, "allOf")) > 1 or ways + has_its_own > 1


def _list(node: Schema, key: str) -> list[Any]:
    """llguidance tells of a keyword that is malformed, but it never looks at a definition that nothing uses."""
    return value if isinstance(value := node.get(key), list) else []


def _is_number(value: Any) -> TypeGuard[int | float]:
    return type(value) in (int, float)
