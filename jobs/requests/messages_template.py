"""Renders `--messages` over a row's columns: a chat in which each message's content is a template."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from infer.engine.core.errors import BadRow, Refusal
from infer.jobs.core.options import PromptOptions
from infer.jobs.requests import placeholders
from infer.jobs.requests.last_turn import chat_of, is_in_doubt
from infer.jobs.requests.parsed_row import Chat
from infer.jobs.requests.template import RowTemplate

AS_TEXT = "write the shots as plain text in a --template"
_ROLES = ("system", "user", "assistant", "tool")


class MessagesTemplate:
    """It stands in for a RowTemplate. Messages that use no column, such as the shots, are rendered only once."""

    def __init__(self, items: list[dict[str, Any]], last_turn: str | None) -> None:
        try:
            self.chat = chat_of(items, last_turn)  # with the templates' sources for its contents
            self.parts = [
                RowTemplate(message["content"], name=f"message {number} of --messages", option="--messages FILE")
                for number, message in enumerate(self.chat.messages, 1)
            ]
            self._fixed = {at: self._message(at, {}) for at, part in enumerate(self.parts) if part.is_constant}
        except BadRow as error:
            raise Refusal(f"--messages cannot be used: {error.message}") from None
        self.columns = tuple(dict.fromkeys(name for part in self.parts for name in part.columns))
        self.uses_whole_row = any(part.uses_whole_row for part in self.parts)
        varying = [at for at in range(len(self.parts)) if at not in self._fixed]
        # What holds the row's question: the user's last turn that uses a column, or else all that use one.
        self._asking = [at for at in varying if self.chat.messages[at]["role"] == "user"][-1:] or varying

    def render(self, values: dict[str, Any], *, may_be_empty: bool = True) -> Chat:
        messages = [self._fixed.get(at) or self._message(at, values) for at in range(len(self.parts))]
        if not may_be_empty and not any(messages[at]["content"].strip() for at in self._asking):
            raise self.parts[self._asking[-1]].empty()
        return self.chat._replace(messages=messages)

    def likely_mistakes(self, *, is_scoring: bool) -> Iterator[str]:
        for part, message in zip(self.parts, self.chat.messages, strict=True):
            if message["role"] not in _ROLES:
                known = f"Most chat templates know only {', '.join(_ROLES)}"
                yield f"{part.name} has the role {message['role'][:40]!r}. {known}"
        last = self.parts[-1]
        if is_in_doubt(self.chat) and not (is_scoring or last.is_constant):
            problem = f"{last.name} is the assistant's and uses a column, so the model goes on from that value"
            yield f"{problem}. If it is the reference answer, remove the message. If not, add --last-turn continue"

    def _message(self, at: int, values: dict[str, Any]) -> dict[str, Any]:
        return self.chat.messages[at] | {"content": self.parts[at].render(values)}


def template_of(options: PromptOptions, tag: Callable[[str], str]) -> RowTemplate | MessagesTemplate:
    """Of --template or --messages. It refuses one that uses no column, and options that do not go with it."""
    if options.template and options.prompt_field:
        raise Refusal("--template and --prompt-field both say what the prompt is. Give one of them")
    template = _chat_of(options) if options.messages else RowTemplate(options.template or "", tag)
    if not template.columns and not template.uses_whole_row:
        found = next(filter(None, (placeholders.first_in_braces(part.source) for part in template.parts[::-1])), None)
        advice = f"Write {found[0]} as {placeholders.in_jinja(found)}" if found else "Write one as {{ name }}"
        option = "--messages" if options.messages else "--template"
        raise Refusal(f"{option} uses no column, so every prompt would be the same. {advice}")
    return template


def _chat_of(options: PromptOptions) -> MessagesTemplate:
    if source := options.template or (options.prompt_field and placeholders.for_column(options.prompt_field)):
        other = "--template" if options.template else "--prompt-field"
        last = json.dumps({"role": "user", "content": source}, ensure_ascii=False)
        advice = f"Drop {other}, and end the messages with {last}"
        raise Refusal(f"--messages and {other} both say what the prompt is. {advice}")
    if options.raw:
        raise Refusal(f"--messages makes a chat, and --raw leaves out the chat template. Drop --raw, or {AS_TEXT}")
    template = MessagesTemplate(options.messages or [], options.last_turn)
    if options.system and template.chat.messages[0]["role"] == "system":
        raise Refusal("--messages has a system message, which leaves no place for --system. Give one of them")
    return template
