"""Follows a model through its turn, up to where the answer begins: the thinking, the headers and the markers.

It works on the bytes of tokens. So a marker may be one token or several, and a resumed answer reaches the same state as
an unbroken one.
"""

from enum import Enum, auto

from infer.engine.core.request import Thought, Tokens
from infer.engine.structured.turn_tokens import BLANK, Phase, TurnTokens

LONGEST_GAP = 2  # tokens, between the thinking and an answer that has a grammar

_MOST_BLANKS = 4  # tokens before an opening tag
_LONGEST_HEADER = 24  # tokens, before an answer that has a grammar


class _Block(Enum):
    THOUGHT = auto()
    REMARK = auto()  # to the user, before a call
    CALL = auto()  # or any block that is not known


class Thinking:
    """Follows a turn whose thinking stands between two tags."""

    def __init__(self, turn: TurnTokens, prompt: Tokens, budget: int | None, room: int, has_grammar: bool) -> None:
        """`room` is the most tokens that the thinking and the answer may have together."""
        self.phase, self.closed = turn.state_after(prompt)  # `closed` once a block has ended
        if self.phase is Phase.ANSWER and self.closed and not has_grammar:  # some models think though it is turned off
            self.phase, self.closed = Phase.BETWEEN, False
        self.answer_start = 0  # the first token that is the answer's alone. Final in the last phase
        self.lead = ""  # what the tokens before that one hold of the answer
        self.is_wrapped = False  # the answer has had its opening marker
        self._turn = turn
        self._has_grammar = has_grammar
        self._at_turn_start = turn.is_turn_start(prompt)
        self._buffer = bytearray()  # what has been written since the last marker
        self._thoughts: list[bytes] = []
        self._spent = 0
        self._gap = 0
        self._due: list[int] = []
        room -= len(turn.tokens_of(turn.closing)) + LONGEST_GAP
        room -= 0 if self.phase is Phase.THINKING else len(turn.tokens_of(turn.opener))
        self._budget = budget if budget is None or budget < room else max(0, room) * 3 // 4
        self._enforce_budget()

    @property
    def will_be_closed(self) -> bool:
        return self.phase is Phase.THINKING and self._budget is not None

    @property
    def is_in_marker(self) -> bool:
        return self.phase is Phase.BETWEEN and bool(self._buffer.strip(BLANK))

    @property
    def may_answer(self) -> bool:
        """Whether the answer's first token may come next."""
        return self.phase is Phase.BETWEEN and not (self._due or self.is_in_marker or self._needs_a_marker)

    @property
    def due(self) -> list[int]:
        """The tokens that must come next."""
        return self._due

    def take(self, output: Tokens) -> None:
        """Call it after each token, until the answer has begun."""
        data = self._turn.bytes_of(output[-1])
        self._buffer += data
        self._due = self._due[1:] if self._due and self._due[0] == output[-1] else []
        self._spent += self.will_be_closed
        self._gap += self.phase is Phase.BETWEEN and self.closed
        moved = True
        while moved and self.phase is not Phase.ANSWER:  # one token may hold several markers
            moved = self._close(len(output), len(data)) if self.phase is Phase.THINKING else self._open(len(output))
        if self._budget is not None:
            self._enforce_budget()

    def openings(self) -> list[int] | None:
        """Under a grammar, the tokens of a marker or a gap that may come next. None if any may."""
        begun = bytes(self._buffer.lstrip(BLANK))
        markers = [marker for marker in self._markers if marker.startswith(begun)]
        blanks = [token for token in self._turn.blanks if self.closed and not begun and self.is_gap(token)]
        return [token for marker in markers for token in self._turn.next_of(marker, bytes(self._buffer))] + blanks

    def is_gap(self, token: int) -> bool:
        if self.closed:
            return self._gap < LONGEST_GAP and token in self._turn.blanks
        return token in self._turn.blanks and token in self._turn.next_of(self._turn.opener, bytes(self._buffer))

    def banned(self, output: Tokens) -> list[int]:
        """Under a budget, the tokens that would open the thinking again."""
        if self._budget is None or not self.closed or self.phase is Phase.THINKING:
            return []
        reopenings = self._turn.reopenings
        if self.phase is Phase.BETWEEN and not self.is_in_marker and not self._turn.channel:
            reopenings = [each[:1] if len(self._turn.bytes_of(each[0]).strip()) > 1 else each for each in reopenings]
        return [last for *before, last in reopenings if output[max(0, len(output) - len(before)) :].tolist() == before]

    def ends_the_answer(self, token: int) -> bool:
        return False

    def unanswered(self) -> str | None:
        """The text of a turn that has ended short of its answer. None if what it has so far is that answer."""
        return "" if self.phase is Phase.THINKING or (self._has_grammar and self.is_in_marker) else None

    def thought(self, length: int) -> Thought | None:
        """`length` is that of the output."""
        is_open = self.phase is Phase.THINKING
        bodies = [*self._thoughts, *([bytes(self._buffer)] if is_open else [])]
        texts = [_text(each.lstrip(BLANK).removeprefix(self._turn.opener)).strip() for each in bodies]
        if not texts and not self.answer_start:
            return None
        return Thought("\n\n".join(filter(None, texts)), length if is_open else self.answer_start, self.lead, is_open)

    @property
    def _answer_opener(self) -> bytes:
        if self.closed:
            return self._turn.answer_opener
        return self._turn.direct_opener if self._at_turn_start else b""

    @property
    def _needs_a_marker(self) -> bool:
        return bool(self._turn.direct_opener and self._answer_opener)

    @property
    def _markers(self) -> list[bytes]:
        return list(filter(None, (b"" if self.closed else self._turn.opener, self._answer_opener, *self._skipped)))

    @property
    def _skipped(self) -> list[bytes]:
        """A closer with no block before it, and the turn's header where the prompt lacks it, as Gemma's may."""
        turn = self._turn
        if self._has_grammar:
            return [turn.closer] if not self.closed and turn.format.direct.strip() == turn.format.closer != "" else []
        header = b"" if self._at_turn_start or self.closed else turn.turn_start.lstrip(BLANK)
        return list(filter(None, (turn.closer, header)))

    def _open(self, length: int) -> bool:
        """Leaves the space between blocks, if what has been written shows what comes next."""
        text = self._buffer.lstrip(BLANK)
        if not self.closed and self._turn.opener and text.startswith(self._turn.opener):
            self.phase, self._buffer = Phase.THINKING, text.removeprefix(self._turn.opener)
        elif (opener := self._answer_opener) and text.startswith(opener):
            self.phase, self.is_wrapped = Phase.ANSWER, True
            self.answer_start, self.lead = length, _text(text.removeprefix(opener).lstrip(BLANK))
        elif skipped := next(filter(text.startswith, self._skipped), None):
            self._at_turn_start, self.closed = True, self.closed or skipped == self._turn.closer
            self._buffer, self.answer_start = text.removeprefix(skipped), length
            self.lead = "" if self._has_grammar else _text(self._buffer.lstrip(BLANK))
            return True
        elif not text and (self.closed or self._has_grammar):
            self.answer_start = length
        elif not any(marker.startswith(text) for marker in self._markers) or (not text and length > _MOST_BLANKS):
            self.phase, self.answer_start = Phase.ANSWER, length if self._has_grammar else self.answer_start
        return self.phase is not Phase.BETWEEN

    def _close(self, length: int, new: int) -> bool:
        """Ends the block, if its closer is among the `new` bytes."""
        closer = self._turn.closer
        if (at := self._buffer.find(closer, max(0, len(self._buffer) - new - len(closer)))) < 0:
            return False
        body, self._buffer = bytes(self._buffer[:at]), self._buffer[at + len(closer) :]
        self.phase, self.closed, self.answer_start = Phase.BETWEEN, True, length
        self._keep(body)
        return True

    def _keep(self, body: bytes) -> None:
        self._thoughts.append(body)
        self.lead = "" if self._has_grammar else _text(self._buffer.lstrip(BLANK))

    def _enforce_budget(self) -> None:
        if self.will_be_closed and not self._due and self._spent >= (self._budget or 0):
            self._due = self._turn.rest_of(self._turn.closing, self._buffer)


class ChannelThinking(Thinking):
    """Follows a turn of blocks with headers. A remark or a call is a block before the answer, and is kept in `lead`."""

    _block = _Block.THOUGHT
    _block_header = b""
    _header_tokens = 0

    @property
    def will_be_closed(self) -> bool:
        return super().will_be_closed and self._block is _Block.THOUGHT

    @property
    def due(self) -> list[int]:
        if self._due or not self._has_grammar or self.phase is not Phase.BETWEEN:
            return self._due
        if self.closed and self._turn.next_header.startswith(self._buffer):
            return self._turn.tokens_of(self._turn.next_header.removeprefix(self._buffer))
        return self._turn.rest_of(self._turn.header_end, self._buffer) if self._header_tokens > _LONGEST_HEADER else []

    def openings(self) -> list[int] | None:
        return None if self.is_in_marker else self._turn.tokens_of(self._turn.opener)[:1]

    def ends_the_answer(self, token: int) -> bool:
        return self.is_wrapped and [token] == self._turn.tokens_of(self._turn.closer)

    def unanswered(self) -> str | None:
        if self.phase is Phase.THINKING:
            return self.lead + self._shown(self._buffer)
        is_header = self._turn.channel in self._buffer or (self.closed and self.is_in_marker) or self._has_grammar
        return self.lead if self.phase is Phase.BETWEEN and is_header else None

    def thought(self, length: int) -> Thought | None:
        if self.phase is not Phase.THINKING or self._block is _Block.THOUGHT:
            return super().thought(length)
        texts = filter(None, (_text(each).strip() for each in self._thoughts))
        return Thought("\n\n".join(texts), self.answer_start, self.lead)

    def _open(self, length: int) -> bool:
        turn = self._turn
        self._header_tokens += 1
        header, ended, body = bytes(self._buffer).removeprefix(turn.restart).partition(turn.header_end)
        if not ended:
            if not (self._has_grammar or turn.may_be_a_header(self._buffer)):
                self.phase = Phase.ANSWER
            return False
        self._block_header, self._buffer, self._header_tokens = header + ended, bytearray(body), 0
        is_addressed = turn.recipient in header
        if turn.thinking_channel in header and not is_addressed:
            self.phase, self._block = Phase.THINKING, _Block.THOUGHT
        elif self._has_grammar or (turn.answer_channel in header and not is_addressed):
            self.phase, self.answer_start, self.is_wrapped = Phase.ANSWER, length, True
            self.lead += _text(body)
        else:
            self.phase, self._block = (
                Phase.THINKING,
                _Block.REMARK if header + ended == turn.remark_header else _Block.CALL,
            )
        return True

    def _keep(self, body: bytes) -> None:
        if self._block is _Block.THOUGHT:
            self._thoughts.append(body)
        else:
            self.lead += self._shown(body) + "\n"

    def _shown(self, body: bytes | bytearray) -> str:
        """A call keeps its header, so that it cannot be taken for an answer."""
        return "" if self._block is _Block.THOUGHT else _text(self._block_header * (self._block is _Block.CALL) + body)


def _text(data: bytes | bytearray) -> str:
    return data.decode(errors="replace")
