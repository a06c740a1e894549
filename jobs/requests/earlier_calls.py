"""Puts the tool calls in a chat's history into the one form that chat templates take, OpenAI's."""

import re
from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.requests import cells

Call = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "args")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_WRAPPER = re.compile(r"(?:^|(?<=[}\]]))(?:\s*(?:</?(?:functioncall|tool_call)>|<\|endoftext\|>))++")
_QUOTED_ARGUMENTS = re.compile(r"""{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*}""", re.DOTALL)  # glaive's


def calls_of(value: Any, number: int) -> list[Call]:
    """`value` is one call or a list of them, in message `number`."""
    calls = cells.structure(value)
    return [_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]


def of_turn(value: Any, number: int) -> dict[str, Any]:
    """The fields of a `function_call` turn, whose whole text is its calls, perhaps after some thinking."""
    if not isinstance(value, str):
        return {"tool_calls": calls_of(value, number)}
    thought = _THOUGHT.match(value)
    text = value[thought.end() if thought else 0 :]
    spelt = [text] if cells.structure(text) is not text else filter(None, map(str.strip, _WRAPPER.split(text)))
    calls = [call for each in list(spelt) or [text] for call in calls_of(_unquoted(each), number)]
    return {"tool_calls": calls} | ({"reasoning": thought[1].strip()} if thought else {})


def _unquoted(text: str) -> Any:
    found = _QUOTED_ARGUMENTS.fullmatch(text.strip())
    is_json = found and isinstance(cells.structure(found[2]), dict)
    return {"name": found[1], "arguments": found[2]} if found and is_json else text


def _call(value: Any, number: int) -> Call:
    call = cells.without_nulls(cells.structure(value))
    function = cells.without_nulls(cells.structure(call.get("function", call)))
    if not isinstance(name := function.get("name"), str):
        wanted = '{"name": ..., "arguments": {...}}'
        raise BadRow("invalid_prompt", f"message {number} has the call {repr(value)[:60]}. Write it as {wanted}")
    # OpenAI gives the arguments as JSON text, which a chat template would quote a second time.
    arguments = cells.structure(next((function[key] for key in _ARGUMENTS if key in function), None) or {})
    if "function" in call:  # a template may print it whole, so its keys keep their order
        return call | {"type": "function", "function": function | {"arguments": arguments}}
    own_id = {"id": call["id"]} if "id" in call else {}
    return own_id | {"type": "function", "function": {"name": name, "arguments": arguments}}
