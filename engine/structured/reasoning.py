"""Follows a reasoning model through its block of thinking, and knows the tags that models put around it.

It works on the bytes of tokens. So a tag may be one token or several, and a resumed answer reaches the same state as an
unbroken one.
"""

import re
from enum import Enum, auto
from functools import cache

from tokenizers import Tokenizer

from infer.engine.core.request import Thought, Tokens
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.engine.tokenizer.token_bytes import TokenBytes

LONGEST_GAP = 2  # tokens, between the thinking and an answer that has a grammar

_LONGEST_ROLE = rb"\w{0,16}"
_BRACKETED = re.compile(r"<.+>|\[.+]")
_BLANK = b" \t\r\n"
_MOST_BLANKS = 4  # tokens before an opening tag


class Phase(Enum):
    MAY_OPEN = auto()
    THINKING = auto()
    GAP = auto()  # the blank between the closing tag and the answer
    ANSWER = auto()


class Tags:
    """An opening and a closing tag, as one tokenizer spells them."""

    def __init__(self, opener: str, closer: str, detokenizer: Detokenizer, token_bytes: TokenBytes) -> None:
        self.opener, self.closer = opener.encode(), closer.encode()
        self.detokenizer = detokenizer
        self.bytes_of = token_bytes.bytes_of
        self.tokens_of = cache(lambda data: token_bytes.tokens_of(data.decode(errors="ignore")))
        added = detokenizer.tokenizer.get_added_tokens_decoder().items()
        markers = {number: each.content for number, each in added if each.special or _BRACKETED.fullmatch(each.content)}
        self._turn_markers = {number for number, text in markers.items() if text not in f"{opener} {closer}"}
        self._opens_a_turn = re.compile(_LONGEST_ROLE + rb"\s*" + re.escape(self.opener))

    def phase_after(self, prompt: Tokens) -> Phase:
        """A tag counts at the prompt's end or at the start of its last turn, and not where a user mentions it."""
        start = next((at + 1 for at in reversed(range(len(prompt))) if prompt[at] in self._turn_markers), 0)
        turn = b"".join(map(self.bytes_of, prompt[start:])).rstrip(_BLANK)
        if turn.endswith(self.opener):
            return Phase.THINKING
        if turn.endswith(self.closer):
            return Phase.ANSWER
        if self._opens_a_turn.match(turn):
            return Phase.ANSWER if self.closer in turn else Phase.THINKING
        return Phase.MAY_OPEN


class Thinking:
    def __init__(self, tags: Tags, prompt: Tokens, budget: int | None, room: int) -> None:
        """`room` is the most tokens that the thinking and the answer may have together."""
        self.phase = tags.phase_after(prompt)
        self.answer_start = 0  # the first token that is the answer's alone. Final in the last phase
        self.lead = ""  # what the closing tag's last token holds of the answer
        self.has_thought = self.phase is Phase.THINKING
        self._tags = tags
        self._prompt = prompt
        self._spent = 0
        self._tail = b""  # all that was written, until a block opens. Then as much as a closing tag could begin in
        room -= len(tags.tokens_of(tags.closer)) + LONGEST_GAP
        room -= 0 if self.has_thought else len(tags.tokens_of(tags.opener))
        self._budget = budget if budget is None or budget < room else max(0, room) * 3 // 4

    @property
    def will_be_closed(self) -> bool:
        return self.phase is Phase.THINKING and self._budget is not None

    def take(self, output: Tokens) -> None:
        """Call it after each token, until the answer has begun."""
        tags, data = self._tags, self._tags.bytes_of(output[-1])
        if self.phase is Phase.MAY_OPEN:
            self._tail = (self._tail + data).lstrip(_BLANK)
            if self._tail.startswith(tags.opener):
                self.phase, self.has_thought, self._tail = Phase.THINKING, True, self._tail.removeprefix(tags.opener)
            elif not tags.opener.startswith(self._tail) or (not self._tail and len(output) > _MOST_BLANKS):
                self.phase = Phase.ANSWER
        elif self.phase is Phase.THINKING:
            self._spent += 1
            _, closed, lead = (seen := self._tail + data).partition(tags.closer)
            self._tail = seen[-len(tags.closer) :]
            if closed:
                self.lead, self.answer_start = lead.lstrip(_BLANK).decode(errors="ignore"), len(output)
                self.phase = Phase.ANSWER if self.lead else Phase.GAP
        elif data.strip(_BLANK):
            self.phase = Phase.ANSWER
        else:
            self.answer_start = len(output)

    def rest_of_opener(self) -> list[int]:
        return self._tags.tokens_of(self._tags.opener.removeprefix(self._tail))

    def is_opening(self) -> bool:
        return self.phase is Phase.MAY_OPEN and bool(self._tail)

    def due_closer(self) -> list[int]:
        """Once the budget is spent, what is left to write of the closing tag, in its usual tokens."""
        if self.phase is not Phase.THINKING or self._budget is None or self._spent < self._budget:
            return []
        closer = self._tags.tokens_of(self._tags.closer)
        beginnings = (b"".join(map(self._tags.bytes_of, closer[:count])) for count in range(len(closer)))
        written = max((count for count, each in enumerate(beginnings) if self._tail.endswith(each)), default=0)
        return closer[written:]

    def thought(self, output: Tokens) -> Thought | None:
        if not self.has_thought:
            return None
        tags, tokens = self._tags, len(output) if self.phase is Phase.THINKING else self.answer_start
        text = tags.detokenizer.text_with_control_tokens(self._prompt, output[:tokens])
        opener, closer = tags.opener.decode(), tags.closer.decode()
        return Thought(text.partition(closer)[0].strip().removeprefix(opener).strip(), tokens)


USUAL_TAGS = "<think> </think>"

# By the sign that a model uses them: a token of its own, or text in its chat template.
_TAGS = {
    "</think>": USUAL_TAGS,
    "<think>": USUAL_TAGS,
    "[/THINK]": "[THINK] [/THINK]",  # Mistral
    "</seed:think>": "<seed:think> </seed:think>",
    "<channel|>": "<|channel>thought <channel|>",  # Gemma 4
    "<|channel|>": "<|channel|>analysis<|message|> <|end|><|start|>assistant<|channel|>final<|message|>",  # gpt-oss
}


def tags_of(tokenizer: Tokenizer, chat_template: str | None) -> str | None:
    """The opener and the closer, with a space between them. None for a model that shows no sign of thinking."""
    named = (tags for sign, tags in _TAGS.items() if sign in (chat_template or ""))
    spelled = (tags for sign, tags in _TAGS.items() if tokenizer.token_to_id(sign) is not None)
    return next(named, None) or next(spelled, None)
