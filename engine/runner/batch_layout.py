"""Where a step's tokens lie: in their sequences, and in the cache."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from infer.engine.core.batch import Chunks, StateRun
from infer.kernels.interface import BLOCK_SIZE, PagedBatch


class BatchLayout(NamedTuple):
    tokens: NDArray[np.int64]  # [tokens], the chunks end to end
    positions: NDArray[np.int64]  # [tokens], as `ModelInput` has them
    slot_mapping: NDArray[np.int64]  # [tokens], where their keys and values go
    batch: PagedBatch
    runs: tuple[StateRun, ...] = ()  # through the recurrent states

    @classmethod
    def of(cls, chunks: Chunks, runs: tuple[StateRun, ...] = ()) -> Self:
        columns = (chunks.token_starts, chunks.lengths, chunks.blocks, chunks.block_starts)
        batch = PagedBatch(*(np.frombuffer(column, np.int32) for column in columns))
        owners = np.repeat(np.arange(len(chunks)), np.diff(batch.query_starts))
        positions = np.arange(len(owners), dtype=np.int64) + (batch.lengths - batch.query_starts[1:])[owners]
        blocks = batch.blocks[batch.block_starts[owners] + positions // BLOCK_SIZE].astype(np.int64)
        slot_mapping = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        if chunks.long:
            positions = np.where(np.isin(owners, chunks.long), ~positions, positions)
        return cls(np.array(chunks.tokens, np.int64), positions, slot_mapping, batch, runs)

    def last_tokens(self, chunks: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.batch.query_starts[chunks + 1].astype(np.int64) - 1

    def last_queries(self, chunks: NDArray[np.int64]) -> PagedBatch:
        """The batch in which only these chunks attend, and only from their last tokens."""
        batch, starts = self.batch, np.arange(len(chunks) + 1, dtype=np.int32)
        return PagedBatch(starts, batch.lengths[chunks], batch.blocks, batch.block_starts[chunks])

    def padded(self, size: int, spare_block: int) -> "BatchLayout":
        """Filled up to `size` tokens with sequences of one token, which all use a block that no other does."""
        batch, zeros = self.batch, np.zeros(size - len(self.tokens), np.int32)
        if not len(zeros):
            return self
        longer = PagedBatch(
            np.append(batch.query_starts, np.arange(len(self.tokens) + 1, size + 1, dtype=np.int32)),
            np.append(batch.lengths, zeros + 1),
            np.append(batch.blocks, np.int32(spare_block)),
            np.append(batch.block_starts, zeros + len(batch.blocks)),
        )
        slot_mapping = np.append(self.slot_mapping, np.full(len(zeros), spare_block * BLOCK_SIZE))
        return BatchLayout(np.append(self.tokens, zeros), np.append(self.positions, zeros), slot_mapping, longer)
