"""One step, as the scheduler describes it to a runner."""

from array import array
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import NamedTuple, Protocol

from infer.engine.core.sequence import Sequence
from infer.engine.sampling.prompt_logprobs import PromptSpan

Moves = tuple[tuple[int, int], ...]
"""Pairs of (source block, target block)."""


class Chunks:
    """Runs of consecutive tokens, each of one sequence. They lie in columns, which a runner reads without a loop.

    A sequence may have several in a step, since each layer stores all keys and values before any are read.
    """

    __slots__ = ("block_starts", "blocks", "lengths", "long", "token_starts", "tokens")

    def __init__(self, decodes: Collection[Sequence] = ()) -> None:
        """It begins with a chunk for each of these sequences: its latest token."""
        tables = [s.block_table for s in decodes]
        latest = [s.output[-1] if s.length == len(s.prompt) + len(s.output) else ~s.draw for s in decodes]
        self.tokens = array("i", latest)  # end to end. A negative token ~i stands for draw i of the step before
        self.token_starts = array("i", list(range(len(latest) + 1)))  # with the last one's end
        self.lengths = array("i", [s.length for s in decodes])  # of its sequence, up to its last token
        self.long = [number for number, s in enumerate(decodes) if s.long]  # the chunks of long sequences
        self.blocks = array("i", b"".join(tables))  # the block tables, end to end
        self.block_starts = array("i", [0, *accumulate(map(len, tables))][:-1])

    def __len__(self) -> int:
        return len(self.lengths)

    def add(self, tokens: list[int], length: int, blocks: "array[int]", long: bool = False) -> None:
        if long:
            self.long.append(len(self))
        self.tokens.fromlist(tokens)
        self.token_starts.append(len(self.tokens))
        self.lengths.append(length)
        self.block_starts.append(len(self.blocks))
        self.blocks += blocks


class Transfers(NamedTuple):
    swap_outs: Moves
    swap_ins: Moves
    copies: Moves


class StateRun(NamedTuple):
    """Consecutive tokens of a step that go through one recurrent state."""

    slot: int
    tokens: int
    behind: int | None = 0  # 1 if the first is the last that the state has taken. None if there is no state yet
    copy: int | None = None  # a slot that is to hold the result too


class StateStep(NamedTuple):
    transfers: Transfers  # of slots
    runs: tuple[StateRun, ...]  # end to end, as the chunks are


class ScheduledBatch(NamedTuple):
    transfers: Transfers
    chunks: Chunks
    sampled: list[Sequence]  # a token is to be sampled for each
    sampled_chunks: list[int]  # from the logits at the end of these chunks, in rising order. Forks name the same one
    spans: Collection[PromptSpan] = ()  # of prompts, to be scored
    states: StateStep | None = None  # if the model has recurrent layers


class OutOfMemory(Exception):
    """A step did not fit. What it left in the cache is not to be trusted."""


class Runner(Protocol):
    """Runs steps on a device, without waiting for it.

    Work takes effect in the order given: step by step, and within a step swap-outs, swap-ins, copies, chunks.
    So a block that is handed out again is written only after every earlier use of it has ended.
    """

    def forward(self, step: ScheduledBatch) -> None:
        """Start the step's transfers and its pass through the model."""

    def sample(self, step: ScheduledBatch) -> Callable[[], list[int]]:
        """Start the step's draws, once its sequences hold all their earlier tokens.

        The result waits for the tokens. A negative one means that the logits were not numbers. It also hands out
        the scores: to each sequence that asks for logprobs or has a question, and to the step's spans.
        """
