"""Turns each `oneOf` into an `anyOf` whose branches are narrowed until each excludes all of the others as given.

This comes before any other narrowing: under `oneOf`, a narrower branch would let the others admit more.
"""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from infer.engine.core.json_schema import TYPES, Schema, both, is_number, rebuilt, types_of, without
from infer.engine.structured.schema_refs import DEFS, name_of

Way = list[Schema]  # one way to fit a schema: by fitting the own keywords of each of these

_UNIONS = ("oneOf", "anyOf")
_MOST_WAYS = 4096
_DEEPEST_TAG = 3
_SIZES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


def without_one_of(schema: Schema) -> Schema:
    """Of a bundled schema. Raises ValueError if an answer could still fit two branches."""
    unions = _Unions(dict(schema["$defs"]))
    root = rebuilt(without(schema, "$defs"), unions.separated)
    done: Schema = {}
    while pending := [name for name in unions.defs if name not in done]:
        done |= {name: rebuilt(unions.defs[name], unions.separated) for name in pending}
    return dict(root, **{"$defs": done})


def ways_to_fit(schema: Any, defs: Schema) -> list[Way]:
    """Whatever fits the schema fits one of these, though not the reverse."""
    if not isinstance(schema, dict):
        return [[]] if schema else []
    ways = [[schema]]
    factors = [schema[key] for key in _UNIONS if key in schema] + [[each] for each in schema.get("allOf", [])]
    for branches in factors + ([[defs[name_of(schema)]]] if "$ref" in schema else []):
        options = [way for branch in branches for way in ways_to_fit(branch, defs)]
        if len(ways) == 1 or len(ways) * len(options) <= _MOST_WAYS:
            ways = [way + option for way in ways for option in options]
    return ways


def values_of(schema: Any, defs: Schema) -> dict[Hashable, Any] | None:
    """All that could fit it, if `enum`, `const` or `type` list that. Values that JSON holds equal share a key."""
    found: dict[Hashable, Any] = {}
    for way in ways_to_fit(schema, defs):
        if (values := _values(way)) is None:
            return None
        found |= values
    return found


class _Unions:
    """Its definitions stay as they were given, and gain a narrowed copy where a branch needs one."""

    def __init__(self, defs: Schema) -> None:
        self.defs = defs
        self._copies: dict[tuple[str, str], str] = {}

    def separated(self, node: Schema) -> Schema:
        given, node = node.get("discriminator"), without(node, "discriminator")
        tag = given.get("propertyName") if isinstance(given, dict) else given
        for key in _UNIONS:
            if key in node and isinstance(tag, str):  # pydantic needs the tag, even one that has a default
                ways_to_fit(node, self.defs)  # a RecursionError if it is its own branch, and not copies without end
                node[key] = [self._with(branch, {"required": [tag]}) for branch in node[key]]
        if "oneOf" not in node:
            return node
        branches, around = node["oneOf"], without(node, "oneOf")
        if not self._are_plainly_apart(branches):
            branches = [self._apart(at, branches, around) for at in range(len(branches))]
        if "anyOf" in node:
            return both(around, {"anyOf": branches})
        return {"anyOf" if key == "oneOf" else key: branches if key == "oneOf" else each for key, each in node.items()}

    def _are_plainly_apart(self, branches: list[Any]) -> bool:
        """Each has values of its own, or requires a tag of its own. This spares a long union the check by pairs."""
        ways = [ways_to_fit(branch, self.defs) for branch in branches]
        every = [way for each in ways for way in each]
        tags = set.intersection(*(_required(way) if _types(way) == {"object"} else set() for way in every or [[]]))
        columns = [[{"anyOf": [_property(way, tag) for way in each]} for each in ways] for tag in sorted(tags)]
        for column in (branches, *columns):
            values = [values_of(each, self.defs) for each in column]
            listed = [value for each in values for value in each or ()]
            if None not in values and len(set(listed)) == len(listed):
                return True
        return False

    def _apart(self, at: int, branches: list[Any], around: Schema) -> Any:
        branch = branches[at]
        for number, other in enumerate(branches):
            if number == at or self._nothing_fits(around, branch, other):
                continue
            for more in self._narrowings(branch, other, around):
                if self._nothing_fits(around, branch, more, other) and not self._nothing_fits(around, branch, more):
                    branch = self._with(branch, more)
                    break
            else:
                pair = " and ".join(str(each + 1) for each in sorted((at, number)))
                raise ValueError(f"an answer could fit branches {pair} of a `oneOf`, as `anyOf` would allow")
        return branch

    def _narrowings(self, branch: Any, other: Any, around: Schema) -> Iterator[Schema]:
        """Those that cost no answer that was meant: it is an object, it names its tag, it lacks the other's key."""
        ways = ways_to_fit(branch, self.defs)
        if not all(any(key in part for part in way for key in ("properties", "required")) for way in ways):
            return
        yield {"type": "object"}
        listed = dict.fromkeys(key for way in ways for part in way for key in part.get("properties", {}))
        for key in listed:
            if values_of({"anyOf": [_property([around, *way], key) for way in ways]}, self.defs):
                yield {"type": "object", "required": [key]}
        needed = [sorted(_required(way) - listed.keys())[:1] for way in ways_to_fit(other, self.defs)]
        yield {"type": "object", "properties": {key: False for keys in needed for key in keys}}

    def _with(self, branch: Any, more: Schema) -> Any:
        """llguidance cannot follow a `$ref` that has other keywords beside it back into itself."""
        if not isinstance(branch, dict):
            return branch and more
        own = list(without(branch, "discriminator"))
        if own == ["$ref"]:
            if (key := (name_of(branch), str(more))) not in self._copies:
                self._copies[key] = name = f"narrowed{len(self._copies)}"
                self.defs[name] = self._with(self.defs[key[0]], more)
            return {"$ref": DEFS + self._copies[key]}
        if own in (["oneOf"], ["anyOf"]):
            return branch | {own[0]: [self._with(each, more) for each in branch[own[0]]]}
        if "type" in more and "object" not in types_of(branch):
            return False
        merged = branch | more
        if "required" in more:
            merged["required"] = list(dict.fromkeys([*branch.get("required", []), *more["required"]]))
        if "properties" in more:
            merged["properties"] = branch.get("properties", {}) | more["properties"]
        return merged

    def _nothing_fits(self, *schemas: Any, depth: int = _DEEPEST_TAG) -> bool:
        """True only where that is certain."""
        ways = ways_to_fit({"allOf": list(schemas)}, self.defs)
        return all(self._has_none(kind, way, depth) for way in ways for kind in _types(way))

    def _has_none(self, kind: str, way: Way, depth: int) -> bool:
        if (values := _values(way)) is not None and all(_type_of(value) != kind for value in values.values()):
            return True
        if kind in ("integer", "number"):
            listed = [value for value in (values or {}).values() if is_number(value)]
            return all(_is_out_of_range([*way, {"minimum": each, "maximum": each}]) for each in listed) and (
                bool(listed) or _is_out_of_range(way)
            )
        least = 0
        if kind in _SIZES:
            least = max(part.get(_SIZES[kind][0], 0) for part in way)
            if least > min(part.get(_SIZES[kind][1], math.inf) for part in way):
                return True
        inside = [_property(way, key) for key in _required(way)] if kind == "object" else []
        if kind == "array" and least:
            inside = [{"allOf": [(part.get("prefixItems") or [part.get("items", True)])[0] for part in way]}]
        return depth > 0 and any(self._nothing_fits(each, depth=depth - 1) for each in inside)


def _types(way: Way) -> set[str]:
    """Here `number` is one that is not whole."""
    return set(TYPES).intersection(*(each | {"integer"} if "number" in each else each for each in map(types_of, way)))


def _type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("integer" if value.is_integer() else "number")


def _values(way: Way) -> dict[Hashable, Any] | None:
    lists = [part["enum"] for part in way if "enum" in part] + [[part["const"]] for part in way if "const" in part]
    types = _types(way)
    if not lists and not types <= {"null", "boolean"}:
        return None
    first, *others = ({_key(value): value for value in each} for each in lists or [[True, False, None]])
    shared = {key: value for key, value in first.items() if all(key in each for each in others)}
    return {key: value for key, value in shared.items() if _type_of(value) in types}


def _key(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _key(each)) for name, each in value.items())
    return ("array", *map(_key, value)) if isinstance(value, list) else (_type_of(value), value)


def _required(way: Way) -> set[str]:
    return {key for part in way for key in part.get("required", [])}


def _property(way: Way, key: str) -> Schema:
    others = [True if "patternProperties" in part else part.get("additionalProperties", True) for part in way]
    return {"allOf": [part.get("properties", {}).get(key, other) for part, other in zip(way, others, strict=True)]}


def _is_out_of_range(way: Way) -> bool:
    lows = [(part[key], key != "minimum") for part in way for key in ("minimum", "exclusiveMinimum") if key in part]
    highs = [(part[key], key != "maximum") for part in way for key in ("maximum", "exclusiveMaximum") if key in part]
    return any(low > high or (low == high and (one or other)) for low, one in lows for high, other in highs)
