"""Renders turns of known content through a chat template, so that the rest of the result is the model's format."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from infer.engine.core.errors import BadRow
from infer.engine.parsers.markers import MARKER
from infer.engine.tokenizer.chat_template import ChatTemplate
from infer.engine.tokenizer.message_dialect import Message

# Plain words that no template holds, and that no filter changes.
QUESTION, THOUGHT, ANSWER, RESULT = "xqquestion", "xqthought", "xqanswer", "xqresult"
NAMES = "xqfirst", "xqsecond"
IDS = "xqcallid1", "xqcallid2"  # nine characters, as Mistral's templates demand
SWITCHES = ("enable_thinking", "thinking", "reasoning")  # the variables with which templates turn thinking on and off
ON, OFF = dict.fromkeys(SWITCHES, True), dict.fromkeys(SWITCHES, False)

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object"}
_SCHEMAS: dict[type, dict[str, Any]] = {kind: {"type": name} for kind, name in _KINDS.items()}
_SCHEMAS[list] = {"type": "array", "items": {"type": "string"}}


def answering(**more: Any) -> Message:
    return {"role": "assistant", "content": ANSWER} | more


def calling(*arguments: dict[str, Any], **more: Any) -> Message:
    """A turn with a call for each set of arguments."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": each}}
        for id_, name, each in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def functions_for(names: tuple[str, ...], arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, functions that take such arguments."""
    properties = {key: {"description": "A value"} | _SCHEMAS[type(value)] for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {name: {"name": name, "description": "A function", "parameters": parameters} for name in names}


class KnownTurns:
    """Each method gives what follows the user's question, or "" if the template refuses."""

    def __init__(self, template: ChatTemplate | None) -> None:
        self._template = template

    def asking(self, **variables: Any) -> str:
        """The end of the user's turn, and the generation prompt."""
        return self._after_question([], variables, asking=True)

    def whole_prompt(self, **variables: Any) -> str:
        return self._render([_user(QUESTION)], variables, asking=True)

    def turns(self, *messages: Message, **variables: Any) -> str:
        return self._after_question(list(messages), variables, asking=False)

    def with_tools(self, *messages: Message, **variables: Any) -> str:
        return self.turns(*messages, tools=self._tools, **variables)

    @cached_property
    def plain(self) -> tuple[str, str]:
        """What stands before and after an answer that has no thinking."""
        before, _, after = self.turns(answering()).partition(ANSWER)
        return before, after

    @cached_property
    def turn_markers(self) -> set[str]:
        """Those that end an answer and open the next turn."""
        later = self._render([_user(QUESTION), answering(), _user(RESULT)], {}, asking=False)
        return set(MARKER.findall(self.plain[1] + later.partition(ANSWER)[2].partition(RESULT)[0]))

    @cached_property
    def _tools(self) -> list[Message]:
        return [{"type": "function", "function": each} for each in functions_for(NAMES, {"xqkey": ""}).values()]

    def _after_question(self, messages: list[Message], variables: dict[str, Any], asking: bool) -> str:
        _, found, after = self._render([_user(QUESTION), *messages], variables, asking).rpartition(QUESTION)
        return after if found else ""

    def _render(self, messages: list[Message], variables: dict[str, Any], asking: bool) -> str:
        """Some templates insist on a system message, and some on tools."""
        if self._template is None:
            return ""
        system = [{"role": "system", "content": "Be brief."}]
        for before, more in (([], {}), (system, {}), ([], {"tools": self._tools})):
            with suppress(BadRow):
                return self._template.render([*before, *messages], more | variables, add_generation_prompt=asking)
        return ""


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
