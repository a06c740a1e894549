"""Lays a batch's chunks out token by token, as the kernels take them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from infer.engine.core.batch import NOT_PENDING, BlockTables, Chunks
from infer.kernels.interface import FRESH, NEXT, NO_SLOT, REPEAT, PagedBatch, StateBatch
from infer.kernels.specs import BLOCK_SIZE


class TokenColumns(NamedTuple):
    """Each is [tokens], with the chunks end to end."""

    tokens: NDArray[np.int64]
    pending_rows: NDArray[np.int64]  # as in `Chunks`
    rotary_positions: NDArray[np.int64]
    long_rope: NDArray[np.int64]  # 0 or 1


class GroupLayout(NamedTuple):
    """The step as one group of attention layers sees it, in the kernels' blocks."""

    slot_mapping: NDArray[np.int64]  # [tokens], where in the cache their keys and values go
    paged: PagedBatch


class Sampled(NamedTuple):
    """The positions that are sampled from. In the last layers, the others need only their keys and values."""

    tokens: NDArray[np.int64]  # their places in the step
    queries: tuple[PagedBatch, ...]  # for each group, in which they alone attend

    def padded(self, size: int, spare_block: int, spans: Sequence[int]) -> "Sampled":
        zeros = np.zeros(size - len(self.tokens), np.int64)
        queries = (_padded(each, size, spare_block * span, 1) for each, span in zip(self.queries, spans, strict=True))
        return Sampled(np.append(self.tokens, zeros), tuple(queries))


class BatchLayout(NamedTuple):
    columns: TokenColumns
    groups: tuple[GroupLayout, ...]
    states: StateBatch | None = None

    @classmethod
    def of(cls, chunks: Chunks, spans: Sequence[int] = (BLOCK_SIZE,), state_blocks: int = 0) -> Self:
        """`spans` are those of the attention groups. The recurrent states' tables follow theirs."""
        token_starts, lengths = (np.frombuffer(each, np.int32) for each in (chunks.token_starts, chunks.lengths))
        ends = token_starts[1:]
        counts = ends - token_starts[:-1]
        positions = np.arange(len(chunks.tokens), dtype=np.int64) + (lengths - ends).repeat(counts)
        block_numbers, offsets = np.divmod(positions, BLOCK_SIZE)
        groups = []
        for tables, span in zip(chunks.block_tables, spans, strict=False):
            paged = PagedBatch(token_starts, lengths, *_in_kernel_blocks(tables, span))
            blocks = paged.blocks[paged.block_starts.repeat(counts) + block_numbers].astype(np.int64)
            groups.append(GroupLayout(blocks * BLOCK_SIZE + offsets, paged))
        pending_rows = np.full(len(positions), NOT_PENDING, np.int64)
        pending_rows[ends - 1] = chunks.pending_rows
        columns = TokenColumns(
            tokens=np.array(chunks.tokens, np.int64),
            pending_rows=pending_rows,
            rotary_positions=positions,  # for text, a token's position in the cache is its rotary position too
            long_rope=np.frombuffer(bytes(chunks.long_rope), np.uint8).repeat(counts).astype(np.int64),
        )
        states = _states(chunks, token_starts, lengths == counts, state_blocks) if state_blocks else None
        return cls(columns, tuple(groups), states)

    @property
    def num_tokens(self) -> int:
        return len(self.columns.tokens)

    @property
    def num_chunks(self) -> int:
        return len(self.groups[0].paged.lengths)

    def last_tokens(self, chunks: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.groups[0].paged.query_starts[chunks + 1].astype(np.int64) - 1

    def sampled(self, chunks: NDArray[np.int64]) -> Sampled:
        """The last position of each of these chunks."""
        starts = np.arange(len(chunks) + 1, dtype=np.int32)
        queries = (PagedBatch(starts, p.lengths[chunks], p.blocks, p.block_starts[chunks]) for _, p in self.groups)
        return Sampled(self.last_tokens(chunks), tuple(queries))

    def padded(self, size: int, spare_block: int, spans: Sequence[int], length: int = 1) -> "BatchLayout":
        """Filled up to `size` tokens with sequences of up to `length`, which all use a block that no other does."""
        zeros = np.zeros(size - self.num_tokens, np.int64)
        if not len(zeros):
            return self
        padding, offsets = (zeros, zeros + NOT_PENDING, zeros, zeros), np.arange(len(zeros)) % length
        columns = TokenColumns(*map(np.concatenate, zip(self.columns, padding, strict=True)))
        groups = tuple(
            GroupLayout(
                np.append(slots, offsets + spare_block * span), _padded(paged, size, spare_block * span, length)
            )
            for (slots, paged), span in zip(self.groups, spans, strict=True)
        )
        states = self.states and _padded_states(self.states, groups[0].paged.query_starts, spare_block)
        return BatchLayout(columns, groups, states)


def _in_kernel_blocks(tables: BlockTables, span: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    blocks, starts = (np.frombuffer(each, np.int32) for each in tables)
    if (count := span // BLOCK_SIZE) == 1:
        return blocks, starts
    return np.add.outer(blocks * count, np.arange(count, dtype=np.int32)).ravel(), starts * count


def _states(chunks: Chunks, token_starts: NDArray[np.int32], fresh: NDArray[np.bool_], blocks: int) -> StateBatch:
    slots = np.frombuffer(chunks.block_tables[-1].blocks, np.int32).reshape(-1, blocks)
    beginnings, snapshots = np.where(fresh, FRESH, NEXT).astype(np.int32), np.full_like(slots, NO_SLOT)
    beginnings[chunks.repeats] = REPEAT
    for chunk, snapshot in chunks.snapshots.items():
        snapshots[chunk] = snapshot
    return StateBatch(token_starts, beginnings, slots, snapshots)


def _padded(paged: PagedBatch, size: int, spare_slot: int, length: int) -> PagedBatch:
    starts = np.arange(paged.query_starts[-1], size, length, dtype=np.int32)
    lengths = np.minimum(size - starts, length)
    return PagedBatch(
        np.append(paged.query_starts, starts + lengths),
        np.append(paged.lengths, lengths),
        np.append(paged.blocks, np.int32(spare_slot // BLOCK_SIZE)),
        np.append(paged.block_starts, np.full_like(starts, len(paged.blocks))),
    )


def _padded_states(states: StateBatch, token_starts: NDArray[np.int32], spare_block: int) -> StateBatch:
    def filled(column: NDArray[np.int32], value: int) -> NDArray[np.int32]:
        shape = len(token_starts) - len(states.token_starts), *column.shape[1:]
        return np.concatenate([column, np.full(shape, value, np.int32)])

    beginnings, slots = filled(states.beginnings, FRESH), filled(states.slots, spare_block)
    return StateBatch(token_starts, beginnings, slots, filled(states.snapshots, NO_SLOT))
