"""Parses tool calls out of an answer's text, in the syntaxes that model families are trained to write."""

import base64
import hashlib
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from infer.jobs.core.tool_spec import Tool

_NAME = r"[\w.:-]+"
_OPENER = re.compile(
    rf"(?:<tool_call>\s*)?<function=(?P<tagged>{_NAME})>"  # Llama 3, and Qwen's coders
    rf"|\[TOOL_CALLS\](?P<named>{_NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{{))"  # Mistral's later models
    r"|<tool_calls?>|<\|tool_call\|>|<function_call>|<\|python_tag\|>|\[TOOL_CALLS\]|functools(?=\[)"
    r"|<\|action_start\|>\s*<\|plugin\|>"
    r"|(?P<bare>```(?:json)?|^[ \t]*(?=[\[{]))",
    re.MULTILINE,
)
_CLOSER = re.compile(r"(?:\s*(?:</tool_calls?>|<\|/tool_call\|>|</function(?:_call)?>|<\|action_end\|>))*")
_FENCE = re.compile(r"(?:\s*```)?")
_BETWEEN = re.compile(r"\s*[;,]?\s*")
_PARAMETER = re.compile(rf"\s*<parameter=({_NAME})>\n?(.*?)\n?</parameter>", re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)  # models write newlines inside strings


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def calls_in(text: str, functions: dict[str, Tool]) -> tuple[list[Call], str]:
    """The calls, and the text around them. A call that is malformed or cut off stays in the text.

    JSON with no marker before it counts only if it calls one of `functions`.
    """
    calls: list[Call] = []
    rest, kept_from, at = [], 0, 0
    while at < len(text) and (opener := _OPENER.search(text, at)):
        if name := opener["tagged"] or opener["named"]:
            found, end = _named_call(text, opener.end(), name, functions.get(name, {}))
        else:
            found, end = _json_calls(text, opener.end(), is_marked=opener["bare"] is None)
        if found and (opener["bare"] is None or all(call.name in functions for call in found)):
            calls += found
            rest.append(text[kept_from : opener.start()])
            kept_from = at = _end_of(_FENCE if "`" in opener[0] else _CLOSER, text, end)
        else:
            at = max(opener.end(), opener.start() + 1)
    return calls, "".join([*rest, text[kept_from:]]).strip()


def _json_calls(text: str, at: int, *, is_marked: bool) -> tuple[list[Call], int]:
    calls: list[Call] = []
    with suppress(ValueError, RecursionError):
        while True:
            value, end = _DECODER.raw_decode(text, _end_of(_BETWEEN, text, at))
            value = value.get("tool_calls", [value]) if isinstance(value, dict) else value
            if not isinstance(value, list):
                break
            calls, at = calls + [_call(each, is_marked) for each in value], end
    return calls, at


def _call(value: Any, is_marked: bool) -> Call:
    fields = value.get("function") if isinstance(value, dict) and isinstance(value.get("function"), dict) else value
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        raise ValueError
    arguments = fields.get("arguments", fields.get("parameters"))
    if is_marked and arguments in (None, ""):
        arguments = {}
    name = fields["name"].encode().decode()  # raises for a lone surrogate
    return Call(name, _as_json(json.loads(arguments) if isinstance(arguments, str) else arguments))


def _named_call(text: str, at: int, name: str, function: Tool) -> tuple[list[Call], int]:
    """The arguments are a JSON object, or <parameter> tags, whose values only the function's schema can type."""
    declared, arguments = function.get("parameters", {}).get("properties"), {}
    while parameter := _PARAMETER.match(text, at):
        key, arguments[key], at = parameter[1], parameter[2], parameter.end()
        if isinstance(declared, dict) and isinstance(schema := declared.get(key), dict):
            arguments[key] = _typed(parameter[2], schema)
    with suppress(ValueError, RecursionError):
        if _end_of(_CLOSER, text, at) == at:
            arguments, at = _DECODER.raw_decode(text, _end_of(_BETWEEN, text, at))
        return [Call(name, _as_json(arguments))], at
    return [], at


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """Text stays text wherever the schema allows it, as a postcode must."""
    branches = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else [schema]
    types = str([branch.get("type") for branch in branches if isinstance(branch, dict)])
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    if "string" not in types or (spelled == "null" and "null" in types):
        with suppress(ValueError, RecursionError):
            return json.loads(spelled)
    return text


def call_id(*origin: object) -> str:
    """Nine letters and digits, which is all that Mistral's templates take back in a later turn."""
    return base64.b32encode(hashlib.sha256(repr(origin).encode()).digest()).decode()[:9].lower()


def _as_json(arguments: Any) -> str:
    """Raises ValueError for a non-object, NaN or a lone surrogate."""
    if not isinstance(arguments, dict):
        raise ValueError
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
