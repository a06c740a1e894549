"""The columns that a JSON schema gives a flat table, each with the type that the schema declares for it."""

from typing import Any
from urllib.parse import unquote

from infer.engine.core import json_schema
from infer.engine.core.json_schema import Schema
from infer.jobs.formats.table import Column, Temporal

WHOLE_VALUE = "value"  # the one column of a schema that is no object

_EXAMPLES = {"boolean": False, "integer": 0, "number": 0.0, "string": ""}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_TEMPORAL: dict[str, Temporal] = {"date": "date", "time": "time", "date-time": "datetime"}
_MOST_VISITS = 2000  # for one column. Definitions that refer to each other unfold without end


def columns_of(schema: Schema) -> list[Column]:
    """In the schema's order. There are none if it allows an object of any members."""
    branches = _Walk(schema).branches(schema)
    properties = _properties(branches)
    columns = [_Walk(schema).column(name, nodes) for name, nodes in properties.items()]
    if others := [each for each in branches if (kinds := _types(each)) and "object" not in kinds]:
        columns += [] if WHOLE_VALUE in properties else [_Walk(schema).column(WHOLE_VALUE, others)]
    return columns


class _Walk:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._visits = 0

    def column(self, name: str, nodes: list[Any]) -> Column:
        branches = [branch for node in nodes for branch in self.branches(node)]
        formats = {str(each.get("format")) for each in branches}
        return Column(name, _TEMPORAL.get(formats.pop()) if len(formats) == 1 else None, self._example(branches))

    def branches(self, node: Any, depth: int = 0) -> list[Schema]:
        """The plain schemas that a value other than null may fit: none has a reference or alternatives."""
        self._visits += 1
        if not isinstance(node, dict) or self._visits > _MOST_VISITS or depth > 32:
            return [{}]
        own = json_schema.without(node, "$ref", "allOf", "anyOf", "oneOf")
        if json_schema.is_bare_decimal(node) and json_schema.is_by_pydantic(self._root):
            return [{"type": "number"}]
        factors = [[each] for each in _listed(node, "allOf")] + [_listed(node, "anyOf"), _listed(node, "oneOf")]
        factors += [[self._target(node["$ref"])]] if "$ref" in node else []
        found = [own]
        for alternatives in filter(None, factors):
            inner = [branch for each in alternatives for branch in self.branches(each, depth + 1)]
            found = [_merged(one, other) for one in found[:64] for other in inner]
        return [each for each in found if _types(each) != {"null"}]

    def _example(self, branches: list[Schema], depth: int = 0) -> Any:
        """A value of the one type that they allow, or None."""
        each_types = [_types(each) - {"null"} for each in branches]
        types = set[str]().union(*each_types) if all(each_types) else set()
        types -= {"integer"} if "number" in types else set()
        if len(types) != 1 or depth > 8:
            return None

        def inner(nodes: list[Any]) -> Any:
            return self._example([branch for node in nodes for branch in self.branches(node)], depth + 1)

        if types == {"array"}:
            items = [node for each in branches for node in (*_listed(each, "prefixItems"), each.get("items")) if node]
            return [inner(items)]
        if types == {"object"}:
            return {name: inner(nodes) for name, nodes in _properties(branches).items()}
        return _EXAMPLES.get(types.pop())

    def _target(self, reference: Any) -> Any:
        node: Any = self._root
        for step in unquote(str(reference)).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            members = {str(at): item for at, item in enumerate(node)} if isinstance(node, list) else node
            node = members.get(name) if isinstance(members, dict) else None
        return node if reference == "#" or str(reference).startswith("#/") else None


def _types(node: Schema) -> set[str]:
    """Empty if it does not say."""
    if "type" in node:
        return json_schema.types_of(node)
    if values := [node["const"]] if "const" in node else _listed(node, "enum"):
        return {_TYPE_NAMES.get(type(value), "null") for value in values}
    return {"object"} if "properties" in node else {"array"} if "items" in node else set()


def _properties(branches: list[Schema]) -> dict[str, list[Any]]:
    """Each one's schemas, from all the branches that have it."""
    found: dict[str, list[Any]] = {}
    for branch in branches:
        for name, node in _own_properties(branch).items():
            if node is not False:
                found.setdefault(name, []).append(node)
    return found


def _merged(one: Schema, other: Schema) -> Schema:
    properties = _own_properties(one)
    for name, node in _own_properties(other).items():
        properties[name] = {"allOf": [properties[name], node]} if name in properties else node
    return one | other | ({"properties": properties} if properties else {})


def _own_properties(node: Schema) -> dict[str, Any]:
    return dict(node["properties"]) if isinstance(node.get("properties"), dict) else {}


def _listed(node: Schema, keyword: str) -> list[Any]:
    return list(node[keyword]) if isinstance(node.get(keyword), list) else []
