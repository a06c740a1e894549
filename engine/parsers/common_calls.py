"""Reads tool calls in the syntaxes that many models share.

A model may write one of these in place of its own, as Llama does when a prompt asks for Python. And they are all that
there is to go by where a template lists tools but shows no call.
"""

import json
import re
from contextlib import suppress
from typing import Any

from infer.engine.parsers.call_format import (
    Call,
    CallFormat,
    Found,
    Functions,
    Pairs,
    Reading,
    Value,
    are_offered,
    scanned,
)
from infer.engine.parsers.literals import DECODER, as_json, end_of

_NAME = r"[\w.:-]+"
_MARKED = (
    r"<tool_calls?>|<\|tool_call\|>|<function_call>|<\|python_tag\|>|\[TOOL_CALLS\]|functools(?=\[)"
    r"|<\|action_start\|>\s*<\|plugin\|>"
)
_OPENER = re.compile(
    rf"<function=(?P<tagged>{_NAME})>"  # Llama 3
    rf"|\[TOOL_CALLS\](?P<named>{_NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{{))"  # Mistral's later models
    rf"|{_MARKED}|(?P<bare>```(?:json)?|(?:^[ \t]*|<[\w|]+>\s*)(?=(?:\[\s*)?\{{\s*\"))",
    re.MULTILINE,
)
_CLOSER = re.compile(r"(?:\s*(?:<\|?/[\w|]+>|<\|action_end\|>))*")
_FENCE = re.compile(r"(?:\s*```)?")
_BETWEEN = re.compile(r"\s*[;,]?\s*")

_PARAMETER = Value(">\n", "\n</parameter>")
_TAGGED = CallFormat(
    "<function=", ">", "</function>", None, Pairs("<parameter=", "<parameter=", _PARAMETER, _PARAMETER)
)
_PYTHON = CallFormat("[", "(", ")]", "), ", Pairs("", ", ", None, Value("=", "")))
_FORMATS = [
    _TAGGED,
    _TAGGED._replace(head="<tool_call><function=", tail="</function></tool_call>"),
    *(
        _PYTHON._replace(head=f"<|{opener}|>[", tail=f")]<|{closer}|>")
        for opener, closer in (("python_tag", "eom_id"), ("python_start", "python_end"))
    ),
    _PYTHON._replace(head="<|tool_call_start|>[", tail=")]<|tool_call_end|>"),
]
CALL_MARKER = re.compile("|".join([_MARKED, *(re.escape(each.head) for each in _FORMATS)]))


def readings(text: str, functions: Functions) -> list[Reading]:
    """Python with no marker must end the answer and stand in no fence, or it is a sample of code."""
    formats = [*_FORMATS, _PYTHON] if text.rstrip().endswith(")]") and "```" not in text else _FORMATS
    return [_json_reading(text, functions), *(each.read(text, functions) for each in formats)]


def is_begun_in(text: str, functions: Functions) -> bool:
    return bool(CALL_MARKER.search(text)) or any(text.lstrip().startswith(f"[{name}(") for name in functions)


def _json_reading(text: str, functions: Functions) -> Reading:
    """JSON with no known marker before it counts only if it calls one of `functions`."""

    def calls_at(opener: re.Match[str]) -> Found:
        if name := opener["tagged"] or opener["named"]:
            calls, end = _named_call(text, opener.end(), name)
        else:
            calls, end = _json_calls(text, opener.end(), is_marked=opener["bare"] is None)
        if calls and (opener["bare"] is None or are_offered(calls, functions)):
            return calls, end_of(_FENCE if "`" in opener[0] else _CLOSER, text, end)
        return [], end

    return scanned(text, _OPENER, calls_at)


def _json_calls(text: str, at: int, *, is_marked: bool) -> Found:
    calls: list[Call] = []
    with suppress(ValueError, RecursionError):
        while True:
            value, end = DECODER.raw_decode(text, end_of(_BETWEEN, text, at))
            value = value.get("tool_calls", [value]) if isinstance(value, dict) else value
            if not isinstance(value, list):
                break
            calls, at = calls + [call_in(each, is_marked) for each in value], end
    return calls, at


def call_in(value: Any, is_marked: bool = True) -> Call:
    """From an object as OpenAI or a template has it. Raises ValueError."""
    fields = value.get("function") if isinstance(value, dict) and isinstance(value.get("function"), dict) else value
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        raise ValueError
    arguments = fields.get("arguments", fields.get("parameters"))
    if is_marked and arguments in (None, ""):
        arguments = {}
    name = fields["name"].encode().decode()  # raises for a lone surrogate
    return Call(name, as_json(json.loads(arguments) if isinstance(arguments, str) else arguments))


def _named_call(text: str, at: int, name: str) -> Found:
    with suppress(ValueError, RecursionError):
        arguments, end = DECODER.raw_decode(text, end_of(_BETWEEN, text, at))
        return [Call(name, as_json(arguments))], end
    return [], at
