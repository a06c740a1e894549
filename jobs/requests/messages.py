"""Normalises chats, in OpenAI's form or in ShareGPT's, into the messages that chat templates take."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.formats.padding import unpadded_throughout
from infer.jobs.requests import cells, content_parts, earlier_calls

Message = dict[str, Any]

_SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_CALL, _RESULT = "function_call", "observation"
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "bing", "bard", "ai", "model"),
    "tool": ("tool",),
    _CALL: ("functioncall", "toolcall"),
    _RESULT: ("observation", "function", "functionresponse", "functionresult", "toolresponse", "toolresult"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"))
_IN_PLACE_OF_CONTENT = ("tool_calls", "function_call", "reasoning", "reasoning_content", "thinking", "refusal")
_PLAIN_KEYS = (("role", "content"), ("from", "value"))
_PLAIN_ROLES = {speaker: role for speaker, role in _ROLES.items() if role in ("system", "user", "assistant")}
_NOT_LETTERS = re.compile(r"[\s_-]")


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def decoded_turns(value: Any) -> Any:
    """A list of objects may have each as JSON text, which is how `datasets` keeps turns whose keys differ."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return turns if is_chat(turns := list(map(cells.from_json, value))) else value
    return value


def has_turns(value: Any) -> bool:
    """Whether each item has the keys of a message or of an exchange, whoever speaks."""
    return is_chat(value) and all(any(item.keys() >= {*keys} for keys in (*_PLAIN_KEYS, *_PAIRS)) for item in value)


def is_plainly_a_chat(value: Any) -> bool:
    """Whether it is no other list of objects, such as a prompt may spell."""
    if not is_chat(value) or not any(map(_role_of, value)):
        return False
    said = (*_CONTENT_KEYS, *_IN_PLACE_OF_CONTENT)
    return not any(item.keys().isdisjoint(keys) for item in value for keys in (_SPEAKER_KEYS, said))


def messages_of(items: list[Message], *, separator: str = "", without_answer: bool = False) -> list[Message]:
    """`separator` goes between text parts. `without_answer` leaves out a last turn that is the assistant's."""
    if (plain := _plain(items)) and not (without_answer and plain[-1]["role"] == "assistant"):
        return plain
    if _is_padded(items):
        items = unpadded_throughout(items)
    turns = [(number, turn) for number, item in enumerate(items, 1) for turn in _turns_of(item)]
    while without_answer and turns and _role_of(turns[-1][1]) in ("assistant", _CALL):
        turns.pop()
    if not turns:
        raise BadRow("empty_prompt", "it has no message but the answer. Add a user's turn, or drop the row")
    chat = _Chat()
    for number, turn in turns:
        chat.add(turn, number, separator)
    return chat.messages


def _plain(items: list[Message]) -> list[Message] | None:
    """Most chats have only a known speaker and a text in each turn, and are spared the rest."""
    messages = []
    for item in items:
        is_standard = "role" in item
        speaker, content = map(item.get, _PLAIN_KEYS[0 if is_standard else 1])
        if len(item) != 2 or type(content) is not str or type(speaker) is not str or speaker not in _PLAIN_ROLES:
            return None
        role = _PLAIN_ROLES[speaker]
        messages.append(item | {"role": role} if is_standard else {"role": role, "content": content})
    return messages


def _is_padded(items: list[Message]) -> bool:
    """Arrow gives every turn the same keys, and so a user's `tool_calls`, as in the JSON that `datasets` writes."""
    if not any(item.get("tool_calls", ()) is None and _role_of(item) == "user" for item in items):
        return False
    return all(item.keys() == items[0].keys() for item in items)


def _turns_of(item: Message) -> Iterator[Message]:
    """Some data sets have an exchange in each item, as {"human": ..., "assistant": ...}."""
    fields = cells.without_nulls(item)
    pair = fields.keys().isdisjoint(_SPEAKER_KEYS) and next((pair for pair in _PAIRS if fields.keys() >= {*pair}), None)
    if not pair:
        yield fields
        return
    if fields.get("system"):
        yield {"role": "system", "content": fields["system"]}
    yield from ({"role": role, "content": fields[key]} for role, key in zip(("user", "assistant"), pair, strict=True))


def _role_of(turn: Message) -> str | None:
    speaker = next((turn[key] for key in _SPEAKER_KEYS if turn.get(key) is not None), "")
    return _ROLES.get(_NOT_LETTERS.sub("", speaker.lower())) if isinstance(speaker, str) else None


def _taken(fields: Message, keys: tuple[str, ...]) -> Any:
    """The first of `keys` is the standard one, and keeps its place."""
    key = next((key for key in keys if key in fields), keys[0])
    return fields.get(key) if key == keys[0] else fields.pop(key)


class _Chat:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._unanswered = deque[earlier_calls.Call]()  # of those that were given their ids here
        self._ids = 0

    def add(self, fields: Message, number: int, separator: str) -> None:
        role, has_role = _role_of(fields), "role" in fields
        speaker, content = _taken(fields, _SPEAKER_KEYS), _taken(fields, _CONTENT_KEYS)
        if role == _CALL:
            self._add_calls(earlier_calls.of_turn(content, number))
            return
        # A chat template may have roles of its own, but none knows ShareGPT's speakers.
        if role == _RESULT:
            role = "tool" if not has_role or self._ids or self._follows_a_call() else None
        if role is None and not has_role and isinstance(speaker, str):
            known = "human, gpt, system, function_call or observation"
            raise BadRow("invalid_prompt", f"message {number} is from {speaker[:40]!r}. It must be {known}")
        if role == "tool":
            content = content_parts.of_result(content)
        elif content is None and not fields.keys().isdisjoint(_IN_PLACE_OF_CONTENT):
            content = fields.get("refusal", "")
        if isinstance(content, list | dict):
            content, reasoning = content_parts.split(content, number, separator)
            fields |= {"reasoning": reasoning} if reasoning else {}
        if not isinstance(speaker, str) or not isinstance(content, str):
            raise BadRow("invalid_prompt", f"message {number} needs a `role` and a `content`, both text")
        for key in ("images", "audio"):
            if fields.get(key):
                raise content_parts.not_text(number, key)
        self._append(fields | {"role": role or speaker, "content": content}, number)

    def _append(self, message: Message, number: int) -> None:
        if "tool_calls" in message:
            message["tool_calls"] = earlier_calls.calls_of(message["tool_calls"] or [], number)
        if message["role"] != "tool":
            self._unanswered.clear()
        elif self._unanswered:
            call = self._unanswered.popleft()
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
        self.messages.append(message)
        if (legacy := message.pop("function_call", None)) and not message.get("tool_calls"):
            self._add_calls({"tool_calls": earlier_calls.calls_of(legacy, number)})

    def _add_calls(self, fields: Message) -> None:
        """They join what the assistant has just said. Each gets an id, by which templates find its result."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._unanswered.clear()
            self.messages.append({"role": "assistant", "content": ""})
        turn = self.messages[-1]
        for call in fields["tool_calls"]:
            self._ids += 1
            call.setdefault("id", f"call{self._ids:05}")  # Mistral's templates want nine letters and digits
            self._unanswered.append(call)
        turn |= fields | {"tool_calls": [*turn.get("tool_calls", ()), *fields["tool_calls"]]}

    def _follows_a_call(self) -> bool:
        return any(message.get("tool_calls") or message["role"] == "tool" for message in self.messages[-1:])
