"""A turn's format as one tokenizer spells it, and what a prompt has already written of it."""

import re
from enum import Enum, auto
from functools import cache
from itertools import accumulate, product
from typing import NamedTuple

from tokenizers import Tokenizer

from infer.engine.core.request import Tokens
from infer.engine.core.turn_format import Channels, TurnFormat
from infer.engine.tokenizer.token_bytes import TokenBytes

BLANK = b" \t\r\n"

_LONGEST_ROLE = rb"\w{0,16}:?"
_BRACKETED = re.compile(r"<.+>|\[.+]")
_LIKELY_GAPS = (b"\n\n", b"\n", b"")


class Phase(Enum):
    BETWEEN = auto()  # before a block: at the turn's start, or after the thinking
    THINKING = auto()
    ANSWER = auto()


class Lead(NamedTuple):
    """One way from a prompt to where the answer begins."""

    tokens: tuple[int, ...]
    written: range  # the places in it whose tokens we write for the model. The model weighs the others


NO_LEAD = Lead((), range(0))


class TurnTokens:
    def __init__(self, form: TurnFormat, tokenizer: Tokenizer, token_bytes: TokenBytes) -> None:
        self.format = form
        self.bytes_of = token_bytes.bytes_of
        self.tokens_of = cache(lambda data: token_bytes.tokens_of(data.decode(errors="ignore")) if data else [])
        self.opener, self.closer = form.opener.encode(), form.closer.encode()
        self.answer_opener, self.direct_opener = form.answer_opener.encode(), form.direct_opener.encode()
        self.channel, self.header_end, self.restart, self.recipient, remark = (
            each.encode() for each in form.channels or Channels("", "", "", "", "")
        )
        self.next_header = self.restart + self.channel
        self.remark_header = self.channel + remark + self.header_end
        self.thinking_channel = self.opener.removesuffix(self.header_end)
        self.answer_channel = self.answer_opener.removesuffix(self.header_end)
        self._gap = (form.gap or "").encode()
        self._end_of_thought = form.before_closer.encode() + self.closer
        self.closing = self._end_of_thought + self._gap + self.restart + (b"" if form.may_call else self.answer_opener)
        self.turn_start = form.turn_start.encode() if form.turn_start.strip() else b""
        self._befores = {b"", form.before_opener.encode(), form.direct.removesuffix(form.direct.lstrip()).encode()}
        self.spellings = cache(self._spellings)
        blanks = () if form.gap == "" and not form.before_opener else (b" ", b"\n", b"\n\n")
        self.blanks = [tokens[0] for blank in blanks if len(tokens := self.tokens_of(blank)) == 1]

        added = tokenizer.get_added_tokens_decoder()
        markers = {at: each.content for at, each in added.items() if each.special or _BRACKETED.fullmatch(each.content)}
        own = f"{form.opener} {form.closer} {form.answer_opener} {form.direct}"
        self._turn_markers = {number for number, text in markers.items() if text not in own}
        self._opens_a_turn = re.compile(_LONGEST_ROLE + rb"\s*" + re.escape(self.opener))
        opening = self.tokens_of(self.thinking_channel)
        is_a_token = opening and opening[0] in markers and not form.channels
        self.reopenings = [opening[:1]] if is_a_token else self.spellings(self.thinking_channel)

    def state_after(self, prompt: Tokens) -> tuple[Phase, bool]:
        """The phase, and whether the prompt ends with a closed block of thinking.

        A tag counts at the prompt's end or at the start of its last turn, and not where a user mentions it.
        """
        if self.format.channels:
            return self._channel_state_after(prompt)
        if not self.opener:
            return Phase.BETWEEN, False
        start = next((at + 1 for at in reversed(range(len(prompt))) if prompt[at] in self._turn_markers), 0)
        turn = b"".join(map(self.bytes_of, prompt[start:]))
        bare = turn.rstrip(BLANK)
        if bare.endswith(self.opener):
            return Phase.THINKING, False
        if self.is_turn_start(prompt):
            return Phase.BETWEEN, False
        if bare.endswith(self.closer):
            has_its_gap = turn.endswith(self._gap) if self.format.gap is not None else turn != bare
            has_its_gap |= bool(self.format.direct) and turn.endswith(self.format.direct.encode())
            return Phase.ANSWER if has_its_gap and not self.answer_opener else Phase.BETWEEN, True
        if self._opens_a_turn.match(turn):
            return Phase.ANSWER if self.closer in turn else Phase.THINKING, False
        return Phase.BETWEEN, False

    def _channel_state_after(self, prompt: Tokens) -> tuple[Phase, bool]:
        ends, closers = self.tokens_of(self.header_end)[-1:], self.tokens_of(self.closer)[:1]
        body = next((at + 1 for at in reversed(range(len(prompt))) if prompt[at] in ends), 0)
        if not body or any(token in closers for token in prompt[body:]):
            return Phase.BETWEEN, self._ends_with(prompt, self.closer)
        return (Phase.THINKING, False) if self._ends_with(prompt[:body], self.opener) else (Phase.ANSWER, False)

    def is_turn_start(self, prompt: Tokens) -> bool:
        """Whether it ends as the generation prompt does, so that the model has its whole turn to write."""
        return bool(self.turn_start) and self._ends_with(prompt, self.turn_start)

    def may_be_a_header(self, written: bytes | bytearray) -> bool:
        text = bytes(written).removeprefix(self.restart).lstrip(BLANK)
        beginnings = self.channel, self.recipient
        return text.startswith(beginnings) or any(each.startswith(text) for each in (self.restart, *beginnings))

    def next_of(self, marker: bytes, written: bytes) -> list[int]:
        """The tokens that go on with a marker of which so much has been written, blanks before it included."""
        following = [
            tokens[count]
            for tokens in self.spellings(marker)
            for count in range(len(tokens))
            if b"".join(map(self.bytes_of, tokens[:count])) in (written, written.lstrip(BLANK))
        ]
        return following or self.tokens_of(marker.removeprefix(written.lstrip(BLANK)))[:1]

    def _spellings(self, marker: bytes) -> list[list[int]]:
        """A marker that is no token may share one with the blanks beside it, as in `>\\n`."""
        around = product(self._befores, (b"", b"\n", b"\n\n"))
        found = (self._through(self.tokens_of(before + marker + after), marker) for before, after in around)
        return [list(each) for each in sorted(set(map(tuple, found)))] if marker else []

    def _through(self, tokens: list[int], marker: bytes) -> list[int]:
        """Those up to the marker's end."""
        spelled = accumulate(map(self.bytes_of, tokens))
        return tokens[: next((count for count, text in enumerate(spelled, 1) if marker in text), len(tokens))]

    def rest_of(self, marker: bytes, written: bytes | bytearray) -> list[int]:
        """The marker in its usual tokens, less those that `written` ends with."""
        tokens = self.tokens_of(marker)
        beginnings = (b"".join(map(self.bytes_of, tokens[:count])) for count in range(len(tokens)))
        return tokens[max((count for count, each in enumerate(beginnings) if written.endswith(each)), default=0) :]

    def leads(self, prompt: Tokens, may_retokenize: bool) -> tuple[int, list[Lead]]:
        """How many of the prompt's tokens to keep, and the ways from there to the answer, the likeliest first.

        Where the model's files do not show whether it will think, or which gap it leaves, there are several.
        """
        phase, closed = self.state_after(prompt)
        last = self.bytes_of(prompt[-1])
        redone = last if may_retokenize and len(prompt) > 1 and not last.strip(BLANK) else b""
        if phase is Phase.ANSWER:
            return len(prompt), [NO_LEAD]
        if phase is Phase.THINKING:
            return len(prompt) - bool(redone), self._closed(redone + self._end_of_thought, 0)
        if closed:
            return len(prompt) - bool(redone), self._closed(b"", 0)
        direct = self.format.direct.encode() if self.is_turn_start(prompt) else b""
        tokens = self.tokens_of(direct)
        if not self.opener or self.format.channels or (self.closer in direct and self.opener not in direct):
            return len(prompt), [Lead(tuple(tokens), range(len(tokens)))]
        if self.closer in direct:  # some templates write the empty block for a model that never does
            return len(prompt), [
                Lead(tuple(tokens), range(len(self._through(tokens, self.opener)), len(tokens))),
                NO_LEAD,
            ]
        empty = (
            self.format.before_opener + self.format.opener + self.format.before_closer
        ).encode() + self._end_of_thought
        opening = len(self._through(self.tokens_of(empty), self.opener))
        return len(prompt), [Lead(tuple(tokens), range(1, len(tokens))), *self._closed(empty, opening)]

    def _closed(self, block: bytes, weighed: int) -> list[Lead]:
        """`block` ends the thinking. The model weighs its first few tokens."""
        if self.format.gap is not None or self.answer_opener:
            tokens = self.tokens_of(block + self._gap + self.restart + self.answer_opener)
            return [Lead(tuple(tokens), range(weighed, len(tokens)))]
        tokens = self.tokens_of(block)
        return [Lead((*tokens, *self.tokens_of(gap)), range(weighed, len(tokens))) for gap in _LIKELY_GAPS]

    def _ends_with(self, tokens: Tokens, ending: bytes) -> bool:
        return b"".join(map(self.bytes_of, tokens[-len(ending) :])).endswith(ending)
