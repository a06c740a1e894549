"""Logprobs, packed. With 20 alternatives a token's take 168 bytes, where Python's tuples and floats would take 2,400.

They are computed in float32, so packing changes none of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from struct import Struct
from typing import Self

Top = Sequence[tuple[int, float]]
"""(token, logprob), likeliest first."""

_PAIR = Struct("<if")


@cache
def _layout(pairs: int) -> Struct:
    return Struct("<" + "if" * pairs)


class Score(bytes):
    """A token's logprob, before temperature and penalties: the pair (rank, logprob), and then the pairs of `top`."""

    __slots__ = ()

    @classmethod
    def of(cls, logprob: float, top: Top, rank: int = 0) -> Self:
        return cls(_layout(1 + len(top)).pack(rank, logprob, *chain.from_iterable(top)))

    @property
    def logprob(self) -> float:
        return float(_PAIR.unpack_from(self)[1])

    @property
    def rank(self) -> int:
        """1 for the likeliest. Only a prompt's tokens have one."""
        return int(_PAIR.unpack_from(self)[0])

    @property
    def top(self) -> Top:
        return tuple(_PAIR.iter_unpack(self[_PAIR.size :]))


@dataclass(slots=True)
class Scores:
    """The scores of consecutive tokens, end to end."""

    data: bytearray = field(default_factory=bytearray)
    width: int = field(default=_PAIR.size, compare=False)  # the bytes of each

    @classmethod
    def of(cls, scores: Iterable[Score]) -> Self:
        packed = cls()
        for score in scores:
            packed.append(score)
        return packed

    def __len__(self) -> int:
        return len(self.data) // self.width

    def __iter__(self) -> Iterator[Score]:
        return (Score(self.data[at : at + self.width]) for at in range(0, len(self.data), self.width))

    def __getitem__(self, tokens: slice) -> "Scores":
        start, stop, _ = tokens.indices(len(self))
        return Scores(self.data[start * self.width : stop * self.width], self.width)

    def append(self, score: Score) -> None:
        self.data += score
        self.width = len(score)
