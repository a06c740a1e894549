"""Where the delta rule's kernels find things: in the plan's table, in their scratch space, and in a state.

A state begins with its memories, transposed: [value heads, value size, key size]. `parts_of` finds the rest.
"""

import triton
import triton.language as tl

from infer.kernels import interface
from infer.kernels.triton import delta_plan as plan

# A kernel sees a global only as a constexpr.
FRESH, NEXT, REPEAT, NO_SLOT = map(tl.constexpr, (interface.FRESH, interface.NEXT, interface.REPEAT, interface.NO_SLOT))
HEADER, RUN = tl.constexpr(plan.HEADER), tl.constexpr(plan.RUN)
SEQUENCES, RECURRENT, CHUNKED, CHUNKS = map(tl.constexpr, range(plan.LISTS))
FIRST_TOKEN, STOP_TOKEN, ORIGIN, BEGINNING, SLOTS = map(tl.constexpr, range(plan.RUN))

# `gates` is [tokens, value heads, GATES] float32. LOG_TOTAL sums the log decays from the start of the token's chunk.
DECAY, STRENGTH, LOG_DECAY, LOG_TOTAL, GATES = map(tl.constexpr, range(5))


@triton.jit
def list_of(table: tl.tensor, WHICH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The address of a list's pairs, and their number."""
    return table + tl.load(table + 2 * WHICH), tl.load(table + 2 * WHICH + 1)


@triton.jit
def slot_of(table: tl.tensor, run: tl.tensor, column: tl.tensor, SNAPSHOT: tl.constexpr) -> tl.tensor:
    """A run's slot, or its snapshot's. It has 64 bits, as the offsets into the pool need."""
    return tl.load(table + tl.load(table + run + SLOTS) + 2 * column + SNAPSHOT).to(tl.int64)


@triton.jit
def parts_of(
    state: tl.tensor, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """What follows a state's memories: the last token's keys, corrections and decays, and the convolution's window."""
    keys = state + HEADS * KEY_SIZE * VALUE_SIZE
    decays = keys + HEADS * (KEY_SIZE + VALUE_SIZE)
    return keys, keys + HEADS * KEY_SIZE, decays, decays + HEADS
