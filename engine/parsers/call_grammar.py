"""The grammar of an answer that must be a call: in the model's own syntax, or else as plain JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from infer.engine.core import json_schema
from infer.engine.core.json_schema import Schema
from infer.engine.parsers.call_format import KEY, KEY_PATTERN, CallFormat, Functions, Pairs, Value, resolved
from infer.engine.parsers.known_turns import IDS, NAMES
from infer.engine.parsers.literals import kinds_of
from infer.engine.parsers.markers import fine_atoms
from infer.engine.tokenizer.turn_markers import any_of

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_NOTES = {"title", "description", "default", "examples", "$schema"}
_OF_A_PLAIN_OBJECT = _NOTES | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_PLACE = "#/$defs/parameters"
_ANY_TEXT = "(?s:.*)"


class Inexpressible(Exception):
    """The syntax cannot hold these arguments to their schema."""


def calls_as_json(functions: Functions, several: bool) -> Schema:
    def call(name: str, key: str) -> Schema:
        properties = {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    keys = {name: f"tool{number}" for number, name in enumerate(functions)}
    schema: Schema = {"anyOf": [call(*each) for each in keys.items()]}
    if several:
        schema = {"type": "array", "items": schema, "minItems": 1}
    return schema | {"$defs": {key: _nested(functions[name], f"#/$defs/{key}") for name, key in keys.items()}}


class CallGrammar:
    """Writes a Lark grammar for llguidance. `tokens` has the ids of the markers that are tokens of their own."""

    def __init__(self, form: CallFormat, tokens: Mapping[str, int]) -> None:
        self._form = form
        self._tokens = tokens
        self._any_token = re.compile(f"({any_of(tokens)})")
        self._rules: list[str] = []

    def of(self, functions: Functions, several: bool) -> str:
        """Raises Inexpressible, or BadSetting for a schema that cannot be enforced at all."""
        form, self._rules = self._form, []
        if not all(re.fullmatch(r"[\w.:/-]+", name) for name in functions) or any(name in form.tail for name in NAMES):
            raise Inexpressible
        call = self._rule(" | ".join(self._call(*each) for each in functions.items()))
        more = f"({self._literal(form.between)} {call})*" if several and form.between is not None else ""
        head = f"/[ \\n]{{1,2}}/? {self._literal(form.head.lstrip())}"  # the blanks depend on what came before
        head = self._literal(form.head) if re.match(r" \w", form.head) else head
        return "\n".join([f"start: {head} {call} {more} {self._literal(form.tail)}", *self._rules])

    def _call(self, name: str, function: dict[str, Any]) -> str:
        parameters, pairs = _nested(function, _PLACE), self._form.pairs
        arguments = self._json(_PLACE, parameters) if pairs is None else self._pairs(pairs, function, parameters)
        middle = self._literal(self._form.middle.replace(NAMES[0], name))
        return f"{json.dumps(name, ensure_ascii=False)} {middle} {arguments}"

    def _pairs(self, pairs: Pairs, function: dict[str, Any], parameters: Schema) -> str:
        """The properties in order. Each has a rule for when it comes first, and one for when it follows another."""
        properties, required = parameters.get("properties", {}), parameters.get("required", [])
        is_open = not properties and parameters.get("additionalProperties") is not False
        if is_open or not parameters.keys() <= _OF_A_PLAIN_OBJECT or not all(key in properties for key in required):
            raise Inexpressible
        first = later = '""'
        for key in reversed(properties):
            if not re.fullmatch(KEY_PATTERN, key) or "/" in key or key != key.strip():
                raise Inexpressible
            schema = resolved(function["parameters"]["properties"][key], function["parameters"])
            pair = self._rule(f"{json.dumps(key, ensure_ascii=False)} {self._value(pairs, key, schema, parameters)}")
            first, later = [
                self._rule(f"{self._literal(before)} {pair} {later}" + ("" if key in required else f" | {otherwise}"))
                for before, otherwise in ((pairs.first, first), (pairs.next, later))
            ]
        return first

    def _value(self, pairs: Pairs, key: str, schema: Any, parameters: Schema) -> str:
        text = pairs.text or (Value(pairs.other.opener + pairs.quote, pairs.quote + pairs.other.closer))
        if (pairs.text or pairs.quote) and (bare := self._bare(schema, text.closer.replace(KEY, key))):
            return f"{self._literal(text.opener)} {bare}"
        if pairs.text == pairs.other and (kinds_of(schema) & {"string"} or not isinstance(schema, dict)):
            raise Inexpressible  # its quotation marks would be read as a part of it
        value = self._json(f"{_PLACE}/properties/{key}", parameters)
        return f"{self._literal(pairs.other.opener)} {value} {self._literal(pairs.other.closer.replace(KEY, key))}"

    def _bare(self, schema: Any, closer: str) -> str | None:
        """A string without quotation marks, and its closer. None unless it may be any text, or is one of a list."""
        if not isinstance(schema, dict) or kinds_of(schema) != {"string"}:
            return None
        rules = {key: value for key, value in schema.items() if key not in _NOTES | {"type"}}
        if rules.keys() == {"enum"} and all(
            isinstance(each, str) and closer.strip() not in each for each in rules["enum"]
        ):
            choices = " | ".join(json.dumps(each, ensure_ascii=False) for each in rules["enum"])
            return f"({choices}) {self._literal(closer)}"
        if rules:
            return None
        ending = closer.strip()
        lead, *tokens = self._any_token.split(ending, 1)
        text = f"/{_ANY_TEXT}{_escaped(lead)}/"
        if not tokens:
            return self._rule(text, "[lazy]")
        self._rules.append(
            f"{(name := f'TEXT{len(self._rules)}')}: {text} & ~/{_ANY_TEXT}{_escaped(ending)}{_ANY_TEXT}/"
        )
        return f"{name} {self._literal(ending.removeprefix(lead))}"

    def _json(self, place: str, parameters: Schema) -> str:
        from infer.engine.structured.grammars import for_lark

        return self._rule(f"%json {json.dumps(for_lark({'$ref': place, '$defs': {'parameters': parameters}}))}")

    def _literal(self, text: str) -> str:
        """The model chooses ids and numbers, where the known turn had them."""
        parts = []
        for piece in filter(None, self._any_token.split(text)):
            if piece in self._tokens:
                parts.append(f"<[{self._tokens[piece]}]>")
                continue
            plain = ""
            for atom in [*fine_atoms(piece), ""]:
                if atom and atom not in IDS and not atom.isdecimal():
                    plain += atom
                    continue
                parts += [json.dumps(plain, ensure_ascii=False)] * bool(plain)
                parts += ["/[a-zA-Z0-9]{9}/" if atom in IDS else "/[0-9]{1,2}/"] * bool(atom)
                plain = ""
        return " ".join(parts)

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {body}")
        return name


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _nested(function: dict[str, Any], place: str) -> Any:
    """Its parameters' schema as it must read at `place` inside another, with its references to itself rewritten."""

    def follow(node: Schema) -> Schema:
        target = node.get("$ref")
        is_pointer = isinstance(target, str) and target.partition("/")[0] == "#"
        return node | {"$ref": place + str(target)[1:]} if is_pointer else node

    parameters = function.get("parameters")
    if not parameters or parameters.items() <= {"type": "object", "properties": {}, "required": []}.items():
        return _NO_PARAMETERS
    own = {key: value for key, value in parameters.items() if key != "$id"}  # it would be the references' base
    return json_schema.rebuilt(own | {"type": "object"}, follow)
