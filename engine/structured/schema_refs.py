"""Bundles a schema: whatever a `$ref` names moves to one flat `$defs`, so that a rewrite breaks no reference."""

from typing import Any
from urllib.parse import unquote, urljoin

from infer.engine.core.json_schema import Schema, mapped, without

DEFS = "#/$defs/"


def bundled(schema: Schema) -> Schema:
    """Definitions that nothing uses are left out. Raises ValueError for a reference that leads nowhere."""
    places = _Places(schema)
    names: dict[int, str] = {}
    pending: list[tuple[Any, str]] = []

    def moved(node: Any, base: str) -> Any:
        if not isinstance(node, dict):
            return node
        base = places.bases.get(id(node), base)
        copy = mapped(without(node, "$defs", "definitions"), lambda each: moved(each, base))
        if "$ref" in node:
            target, home = places.find(node["$ref"], base)
            if id(target) not in names:
                names[id(target)] = str(len(pending))
                pending.append((target, home))
            copy["$ref"] = DEFS + names[id(target)]
        return copy

    root = moved(schema, "")
    return dict(root, **{"$defs": {str(number): moved(*each) for number, each in enumerate(pending)}})  # it grows


def name_of(node: Schema) -> str:
    """Of the definition that a bundled node refers to."""
    return str(node["$ref"]).removeprefix(DEFS)


class _Places:
    """The parts of a schema by their `$id` or `$anchor`, and the address that each one's references count from."""

    def __init__(self, schema: Schema) -> None:
        self.bases: dict[int, str] = {}
        self._named: dict[str, Any] = {"": schema}
        self._id = "id" if "draft-04" in str(schema.get("$schema")) else "$id"
        self._note(schema, "")

    def find(self, reference: Any, base: str) -> tuple[Any, str]:
        address, _, fragment = str(reference).partition("#")
        address, fragment = urljoin(base, address), unquote(fragment)
        try:
            if fragment[:1] not in ("", "/"):
                return self._named[f"{address}#{fragment}"], address
            target = self._named[address]
            for step in fragment.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the `$ref` {str(reference)[:100]!r} names no part of this schema") from None
        return target, address

    def _note(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            address, _, anchor = own.partition("#") if isinstance(own := node.get(self._id), str) else ("", "", "")
            self.bases[id(node)] = base = urljoin(base, address)
            self._named.setdefault(base, node)
            if anchor := node.get("$anchor", anchor):
                self._named.setdefault(f"{base}#{anchor}", node)
            mapped(node, lambda each: self._note(each, base))
