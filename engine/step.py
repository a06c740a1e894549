"""One step, as the scheduler describes it to a runner."""

from array import array
from collections.abc import Callable
from typing import NamedTuple, Protocol

from infer.engine.sequence import Sequence

Moves = tuple[tuple[int, int], ...]
"""Pairs of (source block, target block)."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. A negative token ~i stands for draw i of the step before.

    A sequence may have several in a step, since each layer stores all keys and values before any are read.
    """

    tokens: list[int]
    start: int
    blocks: "array[int]"


class Draw(NamedTuple):
    """A token to sample for `sequence`, from the logits at the end of a chunk. Forks name the same chunk."""

    chunk: int
    sequence: Sequence


class Transfers(NamedTuple):
    swap_outs: Moves
    swap_ins: Moves
    copies: Moves


class Step(NamedTuple):
    transfers: Transfers
    chunks: tuple[Chunk, ...]
    draws: tuple[Draw, ...]


class OutOfMemory(Exception):
    """A step did not fit. What it left in the cache is not to be trusted."""


class Runner(Protocol):
    """Runs steps on a device, without waiting for it.

    Work takes effect in the order given: step by step, and within a step swap-outs, swap-ins, copies, chunks.
    So a block that is handed out again is written only after every earlier use of it has ended.
    """

    def forward(self, step: Step) -> None:
        """Start the step's transfers and its pass through the model."""

    def sample(self, step: Step) -> Callable[[], list[int]]:
        """Start the step's draws, once its sequences hold all their earlier tokens.

        The result waits for the tokens. A negative one means that the logits were not numbers.
        """
