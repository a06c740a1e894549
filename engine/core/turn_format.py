"""How a model lays out its turn: the markers around its thinking and its answer. `engine/parsers` learns them."""

from typing import NamedTuple


class Channels(NamedTuple):
    """A turn that is a series of blocks, each under a header that names its channel. The examples are gpt-oss's."""

    marker: str  # <|channel|>, which every header has
    header_end: str  # <|message|>
    restart: str  # <|start|>assistant, between one block and the next one's header
    recipient: str = "to="  # in the header of a call
    remark: str = "commentary"  # the channel for what the user is told before a call


class TurnFormat(NamedTuple):
    """With channels, the openers are headers, and `closer` ends any block."""

    opener: str = ""  # of the thinking. Empty for a model that does not think
    closer: str = ""
    before_closer: str = ""  # blanks
    gap: str | None = None  # the blanks after the closer, if the model's files show them
    answer_opener: str = ""  # after the gap
    answer_closer: str = ""
    direct: str = ""  # all that stands between the generation prompt and an answer that has no thinking
    turn_start: str = ""  # how the generation prompt ends, short of any thinking tag
    channels: Channels | None = None
    before_opener: str = ""  # blanks
    may_call: bool = False  # so what follows the thinking is not bound to be the answer

    @property
    def direct_opener(self) -> str:
        """What opens an answer that has no thinking, not even an empty block."""
        return "" if self.closer and self.closer in self.direct else self.direct.lstrip()

    @property
    def is_plain(self) -> bool:
        """Whether the turn is its answer and nothing else."""
        return not self.opener and not self.answer_opener

    def for_calls(self) -> "TurnFormat":
        """For an answer that must be a call. Its grammar begins where the thinking ends, and has its own markers."""
        closer = self.closer + (self.channels.restart if self.channels else "")
        return TurnFormat(self.opener, closer, self.before_closer, self.gap)._replace(
            before_opener=self.before_opener, turn_start=self.turn_start
        )
