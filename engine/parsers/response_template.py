"""Reads an answer with a tokenizer's `response_template`, through transformers' parser for it."""

from typing import Any, NamedTuple

from infer.engine.parsers.call_format import Call, Functions
from infer.engine.parsers.common_calls import call_in
from infer.engine.tokenizer.message_dialect import REASONING_KEYS, reasoning_of


class Message(NamedTuple):
    reasoning: str | None
    text: str
    calls: list[Call]


class ResponseTemplate:
    """Making one raises ValueError if transformers cannot read it."""

    def __init__(self, description: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._template = load_response_template(description)
        self._thinking: dict[str, Any] = next(filter(None, map(description["fields"].get, REASONING_KEYS)), {})
        self.has_calls = "tool_calls" in description["fields"]

    @property
    def tags(self) -> tuple[str, str] | None:
        """Those around the thinking, if they are plain text and no patterns."""
        opener, closer = (self._thinking.get(key) or "" for key in ("open", "close"))
        opener, closer = (each.strip() if isinstance(each, str) else each[0].strip() for each in (opener, closer))
        return (opener, closer) if opener and closer else None

    def read(self, prompt: str, answer: str, functions: Functions) -> Message | None:
        """None if the parser fails or finds nothing, or if the prompt has already begun the message."""
        from transformers.utils.chat_parsing import parse_response

        tools: Any = list(functions.values())
        try:
            begun, whole = (parse_response(each, self._template, prefix=prompt, tools=tools) for each in ("", answer))
            listed = whole.get("tool_calls") or []
            calls = list(map(call_in, listed if isinstance(listed, list) else [listed]))
        except Exception:  # a template's parsers and transforms may raise anything
            return None
        text, reasoning = whole.get("content") or "", reasoning_of(whole)
        if begun.get("content") or reasoning_of(begun) or not isinstance(text, str) or not (text or calls or reasoning):
            return None
        return Message(reasoning, text, calls)
