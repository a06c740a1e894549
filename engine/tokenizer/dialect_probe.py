"""Learns which form of messages a chat template reads, by rendering known chats through it.

A dialect departs from transformers' form only where that form fails or loses something, and the other does not.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from infer.engine.core.errors import BadRow
from infer.engine.tokenizer.message_dialect import REASONING_KEYS, Dialect, Message, Messages, Tools

Render = Callable[[Messages, dict[str, Any], bool], str]  # messages, variables, add_generation_prompt

_SYSTEM = {"role": "system", "content": "zqsystem"}
_USER = {"role": "user", "content": "zquser"}
_ANSWER = {"role": "assistant", "content": "zqanswer"}
_THOUGHT = "zqthought"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
KNOWN_TOOLS: Tools = [
    {"type": "function", "function": {"name": "zqtool", "description": "A tool", "parameters": _PARAMETERS}}
]
_DUMPED = re.compile(r"""['"]type['"]: ['"](text|thinking|thoughts)['"]""")  # parts, printed as the data that they are
_CALL_TAG = re.compile(r"<\|?((?:tool|function)_?calls?)\|?>", re.IGNORECASE)


def known_calls(count: int, ids: str | None = "zqcall00{}", **fields: Any) -> Messages:
    """A question, a turn with `count` calls and these fields, and their results. `ids` formats a call's number."""
    calls: Messages = []
    results: Messages = []
    for number in range(count):
        function = {"name": f"zqname{number}", "arguments": {"key": f"zqvalue{number}"}}
        calls.append({"type": "function", "function": function})
        results.append({"role": "tool", "content": f"zqresult{number}", "name": function["name"]})
        if ids:
            calls[-1]["id"] = results[-1]["tool_call_id"] = ids.format(number)
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


def learn_dialect(render: Render) -> Dialect:
    probe = _Probe(render)
    probe.learn_content()
    if probe.learn_calls():
        probe.learn_links()
    probe.learn_reasoning()
    return probe.dialect


class _Probe:
    def __init__(self, render: Render) -> None:
        self.dialect = Dialect()
        self._render = render

    def learn_content(self) -> None:
        def printed() -> int:
            chats = [[_USER], [_SYSTEM, _USER], [_USER, _ANSWER, _USER]]
            texts = [self._text(chat) for chat in chats]
            return sum(each["content"] in text for chat, text in zip(chats, texts, strict=True) for each in chat)

        choices = [("system", "user", "assistant", "tool"), ("user", "assistant"), ("user",)]
        self._choose(printed, *({"roles_with_parts": roles} for roles in choices))
        joined = re.search(r"zqsystem(\s*)zquser", self._text([_SYSTEM, _USER]))
        if joined:
            self._choose(lambda: "zqsystem" in self._text([_SYSTEM, _USER, _ANSWER]), {"system_joiner": joined[1]})

    def learn_calls(self) -> bool:
        """Returns whether the template prints calls itself."""

        def printed() -> int:
            text = self._text(known_calls(1))
            return ("zqvalue0" in text) * (1 + ("{'key': 'zqvalue0'}" not in text))  # Python's repr is not JSON

        as_text, null = {"arguments_as_text": True}, {"null_content": True}
        if self._choose(printed, as_text, null, as_text | null):
            with_text = known_calls(1, content="zqanswer")
            self._choose(lambda: "zqvalue0" in self._text(with_text), {"text_beside_calls": False})
            return True
        # Its instructions may still show the model how to write a call.
        instructions = self._text([_USER], tools=True)
        if "zqtool" in instructions and (tag := _CALL_TAG.search(instructions)):
            closer = f"</{tag[1]}>" if f"</{tag[1]}>" in instructions else ""
            self.dialect = replace(self.dialect, call_tags=(tag[0], closer))
        return False

    def learn_links(self) -> None:
        """How several calls and their results are told apart."""
        self._choose(lambda: "zqvalue1" in self._text(known_calls(2)), {"several_calls": False})
        self._choose(lambda: "zqname0" in self._text(known_calls(1)[:2]), {"ids": "name and number"})
        self._choose(lambda: bool(self._text(known_calls(1, "call_of_any_length_{}"))), {"ids": "nine characters"})
        with_ids, without = self._text(known_calls(2)), self._text(known_calls(2, None))
        matches_by_id = without != with_ids and "zqcall" not in with_ids
        if self.dialect.ids == "as given" and (not without or matches_by_id):
            self.dialect = replace(self.dialect, ids="needed")

        *asked, result = known_calls(1)
        named, nameless = (self._text([*asked, result | {"name": name}]) for name in ("zqlabel", None))
        if not nameless or ("zqlabel" in named and nameless in (named.replace("zqlabel", x) for x in ("", "None"))):
            self.dialect = replace(self.dialect, named_results=True)

    def learn_reasoning(self) -> None:
        def printed() -> int:
            answered = self._text([_USER, _ANSWER | {"reasoning": _THOUGHT}], asking=False)
            called = self._text(known_calls(1, reasoning=_THOUGHT))
            return (_THOUGHT in answered and "zqanswer" in answered) + (_THOUGHT in called)

        if not printed():
            other_keys = ({"reasoning_keys": (*REASONING_KEYS, key)} for key in ("thought", "thoughts", "tool_plan"))
            self._choose(printed, *other_keys, {"reasoning_in": "parts"}, {"reasoning_in": "blocks"})
        both = known_calls(1, reasoning=_THOUGHT, content="zqanswer")
        self._choose(lambda: bool(self._text(both)), {"text_beside_reasoning": False})

    def _choose(self, score: Callable[[], int], *changes: Message) -> int:
        """Makes the change that scores best, if any beats the dialect as it is. Returns the score."""
        candidates = [self.dialect, *(replace(self.dialect, **change) for change in changes)]
        scores = []
        for candidate in candidates:
            self.dialect = candidate
            scores.append(score())
        self.dialect = candidates[scores.index(max(scores))]
        return max(scores)

    def _text(self, chat: Messages, *, asking: bool = True, tools: bool = False) -> str:
        """The chat in the present dialect, or "" if the template cannot take it."""
        offers: list[dict[str, Any]] = [{}, {"tools": KNOWN_TOOLS}]
        if tools or any("tool_calls" in each for each in chat):
            offers.reverse()  # a model may have another template for tools
        for variables in offers:
            try:
                text = self._render(self.dialect.translate(chat), variables, asking)
            except BadRow:
                continue
            return "" if _DUMPED.search(text) else text
        return ""
