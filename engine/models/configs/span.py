"""The heads, units or tokens that one rank holds under tensor parallelism. On a single device that is all of them."""

from typing import NamedTuple

ALIGNED = 16  # a GPU multiplies faster where sizes are multiples of it


class Span(NamedTuple):
    start: int
    stop: int
    whole: int

    @classmethod
    def all(cls, count: int) -> "Span":
        return cls(0, count, count)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def times(self, size: int) -> "Span":
        """From heads to their elements."""
        return Span(self.start * size, self.stop * size, self.whole * size)

    def split_heads(self, rank: int, ranks: int) -> "Span":
        """With fewer heads than ranks, each is held by all the ranks that read it."""
        first = self.whole * rank // ranks
        return Span(first, first + max(1, self.whole // ranks), self.whole)

    def split_units(self, rank: int, ranks: int) -> "Span":
        step = ALIGNED if self.whole % ALIGNED == 0 and self.whole >= ALIGNED * ranks else 1
        steps = self.whole // step
        return Span(steps * rank // ranks * step, steps * (rank + 1) // ranks * step, self.whole)


def can_split_heads(readers: Span, shared: Span, ranks: int) -> bool:
    """For grouped heads, in which several `readers` use each of the `shared`."""
    return not readers.whole % ranks and not (shared.whole % ranks and ranks % shared.whole)
