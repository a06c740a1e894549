"""Turns prompts and chats into the token ids that the model was trained to see."""

import re
import secrets
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from infer.engine.errors import BadRow
from infer.engine.request import Tokens, tokens_of
from infer.engine.text.chat import ChatTemplate, Messages
from infer.engine.text.tokenizer import Vocabulary


class Prompt(NamedTuple):
    text: str
    templated: bool  # a template writes its own BOS
    aliased: bool = False  # its real control tokens are spelled by their aliases


class Prompter:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate | None) -> None:
        self._vocabulary = vocabulary
        self._template = template
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        self._controls: dict[str, tuple[int, AddedToken]] = {t.content: (i, t) for i, t in added.items() if t.special}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = secrets.token_hex(8)
        self._openings = self._find_openings()
        bos = vocabulary.special_tokens.get("bos_token", "")
        self._template_bos = bos if self._probe([{"role": "user", "content": "Hi"}]).startswith(bos) else ""

    def raw(self, text: str) -> Prompt:
        if not self.is_rendered(text):
            return Prompt(text, False)
        return Prompt(text if text.startswith(self._template_bos) else self._template_bos + text, True)

    def is_rendered(self, text: str) -> bool:
        """Whether the text already opens with the template's own markers."""
        return text.startswith(self._openings)

    def chat(self, messages: Messages) -> Prompt:
        """A control token that a message spells stays plain text: a row must not be able to end its own turn."""
        if self._template is None:
            raise BadRow("no_chat_template", "the model has no chat template. Give --chat-template, or use `prompt`")
        hidden: dict[str, str] = {}

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._control_pattern.sub(lambda m: hidden.setdefault(m[0], self._mark("h", m[0])), value)
            if isinstance(value, dict):
                return {key: hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list) else value

        text = self._render(self._template, hide(messages))
        if hidden:
            text = self._control_pattern.sub(lambda match: self._mark("a", match[0]), text)
            for spelling, mark in hidden.items():
                text = text.replace(mark, spelling)
        return Prompt(text, True, bool(hidden))

    def encode(self, prompts: list[Prompt]) -> list[Tokens]:
        """All at once, which uses every core and lets other threads run."""
        results = [tokens_of()] * len(prompts)
        for templated, aliased in {prompt[1:] for prompt in prompts}:
            tokenizer, real_ids = self._aliasing_tokenizer if aliased else (self._vocabulary.tokenizer, {})
            places = [place for place, prompt in enumerate(prompts) if prompt[1:] == (templated, aliased)]
            encodings = tokenizer.encode_batch_fast([prompts[p].text for p in places], add_special_tokens=not templated)
            for place, encoding in zip(places, encodings, strict=True):
                ids = [real_ids.get(token, token) for token in encoding.ids] if aliased else encoding.ids
                if not templated and ids[:2] == [self._vocabulary.bos] * 2 and not encoding.special_tokens_mask[1]:
                    del ids[0]  # the text spelled the BOS that the tokenizer adds
                results[place] = tokens_of(ids)
        return results

    def end_of_turn(self) -> int | None:
        """The token with which the template closes an assistant's turn. Fine-tunes often fail to list it as EOS."""
        answer = self._secret
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]
        after = self._probe(chat).partition(answer)[2].lstrip()
        added = self._vocabulary.tokenizer.get_added_tokens_decoder()
        closers = [(len(token.content), i) for i, token in added.items() if after.startswith(token.content)]
        if not closers:
            return None
        return int(max(closers)[1])

    def _render(self, template: ChatTemplate, messages: Messages) -> str:
        """A last turn of the assistant's is left open, for the model to continue."""
        *earlier, last = messages
        if last["role"] != "assistant":
            return template.render(messages)
        mark = f"{self._secret}end"
        marked = [*earlier, {**last, "content": last["content"] + mark}]
        text, found, _ = template.render(marked, add_generation_prompt=False).partition(mark)
        if not found:
            raise BadRow("template_error", "the chat template drops the last message. End the chat with a user's turn")
        return text

    def _find_openings(self) -> tuple[str, ...]:
        """What a rendered chat begins with, with or without its BOS. A BOS alone does not make a text a chat."""
        bos = self._vocabulary.special_tokens.get("bos_token", "")
        openings: set[str] = set()
        for roles in (["user"], ["system", "user"]):
            lead = self._probe([{"role": role, "content": self._secret} for role in roles]).partition(self._secret)[0]
            is_turn_marker = bool(bos) and self._vocabulary.bos not in self._vocabulary.tokenizer.encode("").ids
            body = lead.removeprefix(bos).lstrip()
            if marker := self._control_pattern.match(body) or re.match(r"\[[^\]\n]+\]|<[^>\n]+>", body):
                openings |= {marker[0], lead[: len(lead) - len(body)] + marker[0]}
            elif is_turn_marker and lead.startswith(bos):
                openings.add(bos)
            elif first_line := lead.strip().partition("\n")[0]:
                openings |= {first_line} - {bos}
        return tuple(openings)

    def _probe(self, messages: Messages) -> str:
        try:
            return self._template.render(messages, add_generation_prompt=False) if self._template else ""
        except BadRow:
            return ""

    def _mark(self, kind: str, spelling: str) -> str:
        return f"{self._secret}{kind}{self._controls[spelling][0]}z"

    @cached_property
    def _aliasing_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that reads control tokens as plain text and their aliases as tokens, with each alias's real id."""
        copy = Tokenizer.from_str(self._vocabulary.tokenizer.to_str())
        copy.encode_special_tokens = True
        aliases = {self._mark("a", spelling): entry for spelling, entry in self._controls.items()}
        copy.add_tokens(
            [AddedToken(a, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized) for a, (_, t) in aliases.items()]
        )
        return copy, {
            i: aliases[t.content][0] for i, t in copy.get_added_tokens_decoder().items() if t.content in aliases
        }
