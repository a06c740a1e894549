"""Narrows a JSON schema to what llguidance enforces, so that whatever fits the grammar fits the schema as given.

Each step may take answers away but never adds one. It leaves every answer that was plainly meant, or else it refuses.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import Any

from infer.engine.core.json_schema import (
    Schema,
    both,
    is_by_pydantic,
    is_number,
    mapped,
    nodes,
    rebuilt,
    types_of,
    without,
)
from infer.engine.structured.schema_numbers import with_firm_bounds, with_plain_decimals
from infer.engine.structured.schema_refs import bundled, name_of
from infer.engine.structured.schema_strings import with_plain_patterns
from infer.engine.structured.schema_unions import values_of, ways_to_fit, without_one_of

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_COMBINES = ("$ref", "allOf", "anyOf", "oneOf")
# The keywords that are kept, with what each must hold.
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys([*_COUNTS, *_BOUNDS, *_BOUNDS.values(), "multipleOf"], (int, float)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems", "enum", "required"], (list,)),
    **dict.fromkeys(["properties", "patternProperties", "$defs"], (dict,)),
    **dict.fromkeys(["items", "additionalProperties", "propertyNames"], (dict, bool)),
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    "type": (str, list),
    "uniqueItems": (bool,),
    "const": (object,),
    "discriminator": (object,),
}
_REFUSED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "contentSchema"),
    *("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
)
_IDLE = [("uniqueItems", False), *(("propertyNames", each) for each in ({"type": "string"}, {}, True))]
_OPENS_AN_OBJECT = ("additionalProperties", "patternProperties", "minProperties")
_MOST_ORDERS = 360  # llguidance follows them all at once
_MOST_ARRAYS = 10_000


def narrowed(schema: Schema) -> Schema:
    """Raises ValueError for what cannot be enforced."""
    plain_decimals = partial(with_plain_decimals, by_pydantic=is_by_pydantic(schema))
    schema = rebuilt(bundled(schema), partial(_in_one_dialect, heeds_nullable="$schema" not in schema))
    schema = without_one_of(schema)
    for change in (_with_listed_keys, _with_unique_items):
        schema = rebuilt(schema, partial(change, defs=schema["$defs"]))
    schema = rebuilt(_closed(schema), plain_decimals)
    for step in (_with_countable_properties, with_firm_bounds, with_plain_patterns):
        schema = dict(_from_within(schema, step))
    return schema


def _from_within(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """As `rebuilt`, but `change` is not applied again to the parts that it adds."""
    return change(mapped(schema, lambda each: _from_within(each, change))) if isinstance(schema, dict) else schema


def _in_one_dialect(given: Schema, heeds_nullable: bool) -> Schema:
    """Older drafts and OpenAPI as draft 2020-12 says them, without notes and keywords that ask for nothing."""
    if given.get("not") in ({}, True):  # zod's `never`, and its `undefined`
        return {"enum": [], "$defs": {}}
    node = {key: value for key, value in given.items() if (key, value) not in _IDLE}
    if refused := [key for key in _REFUSED if key in node]:
        raise ValueError(f"no grammar can hold an answer to `{refused[0]}`")
    if isinstance(node.get("items"), list):
        node |= {"prefixItems": node["items"], "items": node.get("additionalItems", True)}
    for exclusive, inclusive in _BOUNDS.items():
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if heeds_nullable and node.get("nullable") is True and isinstance(node.get("type"), str):
        node["type"] = [node["type"], "null"]
    if node.get("contentEncoding") == "base64":
        node.setdefault("format", "base64")
    if isinstance(node.get("required"), bool) and "object" not in types_of(node):  # draft 3's
        del node["required"]
    node = {key: value for key, value in node.items() if key in _KINDS}
    for key, value in node.items():
        is_whole = key not in _COUNTS or (is_number(value) and value == int(value))  # 30.0 is a count too
        are_names = key != "required" or (isinstance(value, list) and all(isinstance(name, str) for name in value))
        if not (isinstance(value, _KINDS[key]) and is_whole and are_names):
            raise ValueError(f"`{key}` cannot be {str(value)[:40]!r}")
    return node | {key: int(node[key]) for key in _COUNTS if key in node}


def _with_listed_keys(node: Schema, defs: Schema) -> Schema:
    """`propertyNames` as `properties` if it lists the keys, or else as `patternProperties`."""
    keys, rest = node.get("propertyNames"), without(node, "propertyNames")
    if keys is None or "object" not in types_of(node):
        return rest
    value, own = node.get("additionalProperties", True), node.get("properties", {})
    if "patternProperties" not in node and (listed := _listed(keys, defs)):
        if all(isinstance(key, str) for key in listed):
            return rest | {"properties": {key: own.get(key, value) for key in listed}, "additionalProperties": False}
    elif "patternProperties" not in node and isinstance(keys, dict):
        keys = defs[name_of(keys)] if list(keys) == ["$ref"] and isinstance(defs[name_of(keys)], dict) else keys
        plain = without(with_plain_patterns(keys), "type") if "string" in types_of(keys) else {}
        if plain and plain.keys() <= {"minLength", "maxLength"}:
            plain = {"pattern": f"^(?s:.{{{plain.get('minLength', 0)},{plain.get('maxLength', '')}}})$"}
        if list(plain) == ["pattern"] and not own:
            return rest | {"patternProperties": {plain["pattern"]: value}, "additionalProperties": False}
    raise ValueError("`propertyNames` must be just a list of strings, a pattern, a format or a length")


def _with_unique_items(node: Schema, defs: Schema) -> Schema:
    """A set of listed values is any beginning of any order of them. One fixed order would cost items in silence."""
    rest = without(node, "uniqueItems")
    if "uniqueItems" not in node or "array" not in types_of(node) or node.get("maxItems", 2) <= 1:
        return rest
    if "prefixItems" in node or (values := _listed(node.get("items", True), defs)) is None:
        raise ValueError("`uniqueItems` needs items that an `enum` lists")
    if not (longest := min(len(values), node.get("maxItems", len(values)))):
        return rest | {"maxItems": 0}
    if math.perm(len(values), longest - 1) > _MOST_ORDERS or math.perm(len(values), longest) > _MOST_ARRAYS:
        raise ValueError(f"`uniqueItems` of {len(values)} values has too many orders, unless `maxItems` is lower")
    orders = []
    for first in permutations(range(len(values)), longest - 1):
        last = [value for at, value in enumerate(values) if at not in first]
        items = [*({"const": values[at]} for at in first), {"enum": last}]
        orders.append({"type": "array", "prefixItems": items, "items": False})
    empty = {"type": sorted(types_of(node)), "maxItems": 0}  # and whatever is no array
    return both(without(rest, "items"), {"anyOf": [*orders, empty]})


def _listed(schema: Any, defs: Schema) -> list[Any] | None:
    """The values that fit it, if it does nothing but list them."""
    keywords = {key for way in ways_to_fit(schema, defs) for part in way for key in part}
    values = values_of(schema, defs) if keywords <= {"type", "enum", "const", "$ref", "anyOf", "allOf"} else None
    return None if values is None else list(values.values())


def _closed(schema: Schema) -> Schema:
    """An object that lists its properties gets no others, unless it allows them in so many words.

    Where an object's properties are spread over several schemas, that would leave nothing, so then all stays open.
    """
    if any(map(_is_spread, nodes(schema))):
        return schema

    def close(node: Schema) -> Schema:
        listed = [name for name, each in node.get("properties", {}).items() if each is not False]
        if "additionalProperties" in node or not set(listed).issuperset(node.get("required", [])):
            return node
        is_whole = node.get("patternProperties") or (listed and "minProperties" not in node)
        return node | {"additionalProperties": False} if is_whole else node

    return dict(rebuilt(schema, close))


def _is_spread(node: Schema) -> bool:
    ways = sum(key in node for key in _COMBINES)
    has_its_own = any(key in node for key in ("properties", "required", "enum", "const", *_OPENS_AN_OBJECT))
    may_hold_an_object = not types_of(node).isdisjoint(("object", "array"))
    return may_hold_an_object and (len(node.get("allOf", [])) > 1 or ways + has_its_own > 1)


def _with_countable_properties(node: Schema) -> Schema:
    if node.get("minProperties", 0) > len(set(node.get("required", []))) + 1:
        raise ValueError("`minProperties` could be met by writing one key twice, unless the keys are `required`")
    return node
