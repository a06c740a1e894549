"""Cache groups: the kinds of layer, by which of the cache's blocks a sequence needs for them.

All groups take blocks of one size from one pool, and a sequence has a block table for each. A group says how that
table follows the sequence's length, which is all that the block manager has to know of it.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class FullAttention:
    """It keeps every position. Latent attention is the same, with less in each."""

    span: int  # the positions in a block

    def blocks_for(self, length: int) -> int:
        """How long the table is once it reaches this length."""
        return -(-length // self.span)

    def whole(self, length: int) -> int:
        """How many of those blocks are never written again, so that a fork can share them. It copies the rest."""
        return length // self.span

    def first_needed(self, position: int) -> int:
        """The first block that the tokens from this position on read. Those before it can be given back."""
        return 0

    def most_held(self, length: int) -> int:
        """The blocks that a sequence must be able to hold at once, to reach this length."""
        return self.blocks_for(length)


@dataclass(frozen=True)
class SlidingWindow(FullAttention):
    window: int

    def first_needed(self, position: int) -> int:
        return max(0, position + 1 - self.window) // self.span

    def most_held(self, length: int) -> int:
        return min(self.blocks_for(length), self.blocks_for(self.window - 1) + 1)


@dataclass(frozen=True)
class RecurrentState:
    """It has the same few blocks at any length, and every token writes to all of them."""

    blocks: int

    def blocks_for(self, length: int) -> int:
        return self.blocks if length else 0

    def whole(self, length: int) -> int:
        return 0

    def first_needed(self, position: int) -> int:
        return 0

    def most_held(self, length: int) -> int:
        return self.blocks_for(length)


CacheGroup = FullAttention | RecurrentState


def state_blocks_of(groups: Iterable[CacheGroup]) -> int:
    """What a sequence's recurrent states take."""
    return sum(group.blocks for group in groups if isinstance(group, RecurrentState))


class Blocks:
    """The blocks of a sequence or of a kept prefix: a table for each group.

    A table still lists the blocks that it has given back, so that a position's place in it never changes.
    """

    __slots__ = ("released", "tables")

    def __init__(self, tables: "list[array[int]]", released: list[int]) -> None:
        self.tables = tables
        self.released = released  # how many at the start of each table

    def held(self) -> "array[int]":
        blocks = array("i")
        for table, released in zip(self.tables, self.released, strict=True):
            blocks += table[released:]
        return blocks


NO_BLOCKS = Blocks([], [])
