"""Puts what a row asks for into the model's words, whole or cut to fit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from infer.engine.errors import BadRow
from infer.engine.request import tokens_of
from infer.engine.text import truncation
from infer.engine.text.prompter import Form, Prompt
from infer.engine.text.truncation import Shortened
from infer.jobs.model import Language
from infer.jobs.rows.ask import Chat, Content, Filled, Verbatim

Text = str | Chat | Verbatim | Filled
Parts = tuple[list[str], Callable[[list[str]], Prompt]]
"""The texts that may be cut, and what makes the prompt of them."""


class Prompts:
    def __init__(self, language: Language, system: str | None) -> None:
        self._language = language
        self._prompter = language.prompter
        self._system = system

    def render(self, content: Text) -> Prompt:
        if isinstance(content, Filled):
            content = content.template.render(content.values)
            if not content.strip():
                raise BadRow("empty_prompt", "--template makes an empty prompt of it. Fill it in, or drop the row")
        if isinstance(content, Verbatim):
            return (
                self._prompter.raw(content.text) if content.add_special_tokens else Prompt(content.text, Form.RENDERED)
            )
        if isinstance(content, str) and self._stays_as_typed(content):
            return self._prompter.raw(content)
        return self._chat(Chat([{"role": "user", "content": content}]) if isinstance(content, str) else content)

    def shorten(self, content: Content, budgets: Sequence[int], side: str) -> Shortened | None:
        """To the first of `budgets` that leaves any of the content, or None."""
        if not isinstance(content, list):
            return truncation.shorten(self._prompter, *self._parts(content), budgets, side)
        bos = int(content[0] == self._language.vocabulary.bos)
        budget = next((budget for budget in budgets if budget > bos), None)
        if budget is None:
            return None
        rest = tokens_of(content[bos:])
        tokens = tokens_of(content[:bos]) + truncation.cut(rest, range(len(rest)), budget - bos, side)
        return Shortened(tokens, len(content) - len(tokens))

    def echo(self, content: Content) -> str:
        """The text that an answer goes on from."""
        if isinstance(content, list):
            return str(self._language.vocabulary.tokenizer.decode(content))
        if isinstance(content, Chat) and content.ending != "new turn":
            return str(content.messages[-1]["content"])
        return content.text if isinstance(content, Verbatim) else ""

    def _stays_as_typed(self, text: str) -> bool:
        return not self._language.applies_template or self._prompter.turns.is_rendered(text)

    def _chat(self, chat: Chat) -> Prompt:
        messages = chat.messages
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return self._prompter.chat(messages, chat.ending, chat.variables)

    def _parts(self, content: Text) -> Parts:
        if isinstance(content, Filled):
            template, values = content
            return list(_texts_in(values)), lambda cut: self.render(Filled(template, _with_texts(values, iter(cut))))
        if isinstance(content, str) and not self._stays_as_typed(content):
            return self._parts_of_chat(Chat([{"role": "user", "content": content}]))
        if isinstance(content, Chat):
            return self._parts_of_chat(content)
        verbatim = Verbatim(content) if isinstance(content, str) else content
        texts, markers = self._prompter.turns.split(verbatim.text)
        return texts, lambda cut: self.render(verbatim._replace(text="".join(map(str.__add__, cut, markers))))

    def _parts_of_chat(self, chat: Chat) -> Parts:
        """The start of an answer stays whole, and so do the instructions, unless they are the longest part."""
        messages = chat.messages
        longest = max(len(message["content"]) for message in messages)
        places = [
            at
            for at, message in enumerate(messages)
            if len(message["content"]) == longest
            or not (message["role"] == "system" or (message["role"] == "assistant" and at == len(messages) - 1))
        ]

        def build(cut: list[str]) -> Prompt:
            changes = {at: {"content": text} for at, text in zip(places, cut, strict=True)}
            return self._chat(chat._replace(messages=[each | changes.get(at, {}) for at, each in enumerate(messages)]))

        return [messages[at]["content"] for at in places], build


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(member)


def _with_texts(value: Any, texts: Iterator[str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(member, texts) for key, member in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, texts) for item in value]
    return next(texts) if isinstance(value, str) else value
