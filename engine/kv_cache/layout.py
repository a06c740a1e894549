"""Sorts a model's layers into cache groups, and chooses one size of block that suits them all.

With one size, any free block serves any group, so the groups share memory by need. The heaviest group sets the size.
A lighter one fits more positions into a block, and recurrent layers take a block for one state or a few.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from infer.engine.core.cache_groups import CacheGroup, FullAttention, RecurrentState, SlidingWindow, state_blocks_of
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec, DeltaSpec

_ALIGNMENT = 64  # bytes
_LITTLE_PADDING = 0.05
_MOST_ENLARGED = 4  # times the smallest size, to get the padding down


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]  # one for each of `windows`, and then any for recurrent states
    windows: tuple[int | None, ...]
    block_bytes: int
    state_bytes: int  # of one recurrent layer

    @classmethod
    def of(
        cls, cached: Sequence[AttentionSpec], recurrent: Sequence[DeltaSpec], bytes_of: Callable[[AttentionSpec], int]
    ) -> Self:
        """`bytes_of` gives what BLOCK_SIZE positions of one layer take."""
        sizes = dict.fromkeys((heads.window for heads in cached), 0)
        for heads in cached:
            sizes[heads.window] += bytes_of(heads)
        state = max((4 * spec.state_size for spec in recurrent), default=0)
        block = _best_size(list(sizes.values()), state, len(recurrent))
        fitting = [block // size for size in sizes.values()]
        if len(sizes) > 1 or state:  # the kernels' blocks must lie evenly through the whole pool
            block += -block % (_ALIGNMENT * math.lcm(*fitting))
        groups: list[CacheGroup] = [
            SlidingWindow(BLOCK_SIZE * count, window) if window else FullAttention(BLOCK_SIZE * count)
            for window, count in zip(sizes, fitting, strict=True)
        ]
        if state:
            groups.append(RecurrentState(-(-len(recurrent) // (block // state))))
        return cls(tuple(groups), tuple(sizes), block, state)

    @property
    def spans(self) -> list[int]:
        """For each of `windows`, the positions in a block."""
        return [group.span for group in self.groups if isinstance(group, FullAttention)]

    @property
    def token_bytes(self) -> int:
        """What one position of every attention layer takes."""
        return math.ceil(sum(self.block_bytes / span for span in self.spans))

    @property
    def state_blocks(self) -> int:
        return state_blocks_of(self.groups)

    @property
    def sequence_bytes(self) -> int:
        return self.block_bytes * self.state_blocks

    def row_bytes(self, length: int) -> int:
        """The most that a sequence needs at once on its way to this length."""
        return self.block_bytes * sum(group.most_held(length) for group in self.groups)


def _best_size(sizes: list[int], state: int, recurrent_layers: int) -> int:
    """The smallest block that wastes little of any group's memory, or else the one that wastes least."""

    def padding(block: int) -> float:
        used = [block // size * size / block for size in sizes]
        if state:
            used.append(recurrent_layers * state / (-(-recurrent_layers // (block // state)) * block))
        return max(1 - min(used), _LITTLE_PADDING)

    least = max(*sizes, state)
    multiples = (range(least + -least % size, _MOST_ENLARGED * least + 1, size) for size in (*sizes, state) if size)
    return min(sorted({block for each in multiples for block in each}), key=padding)
