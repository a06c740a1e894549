"""The forward pass: lays a batch out token by token, sends it to the device, and runs the model on it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import NOT_PENDING, Chunks, StateRun
from infer.engine.models.interface import Model, ModelInput
from infer.kernels.delta_rule import Runs
from infer.kernels.interface import BLOCK_SIZE, AttentionSpec, Kernels, PagedBatch
from infer.kernels.staging import StaticBuffer, upload


class TokenColumns(NamedTuple):
    """Each is [tokens], with the chunks end to end."""

    tokens: NDArray[np.int64]
    pending_rows: NDArray[np.int64]  # as in `Chunks`
    rotary_positions: NDArray[np.int64]
    slot_mapping: NDArray[np.int64]  # where in the cache their keys and values go
    long_rope: NDArray[np.int64]  # 0 or 1


class BatchLayout(NamedTuple):
    columns: TokenColumns
    paged: PagedBatch  # for attention
    runs: tuple[StateRun, ...] = ()  # through the recurrent states

    @classmethod
    def of(cls, chunks: Chunks, runs: tuple[StateRun, ...] = ()) -> Self:
        (tables,) = chunks.block_tables
        paged = PagedBatch(*(np.frombuffer(each, np.int32) for each in (chunks.token_starts, chunks.lengths, *tables)))
        ends = paged.query_starts[1:]
        counts = ends - paged.query_starts[:-1]
        positions = np.arange(len(chunks.tokens), dtype=np.int64) + (paged.lengths - ends).repeat(counts)
        block_numbers, offsets = np.divmod(positions, BLOCK_SIZE)
        blocks = paged.blocks[paged.block_starts.repeat(counts) + block_numbers].astype(np.int64)
        pending_rows = np.full(len(positions), NOT_PENDING, np.int64)
        pending_rows[ends - 1] = chunks.pending_rows
        columns = TokenColumns(
            tokens=np.array(chunks.tokens, np.int64),
            pending_rows=pending_rows,
            rotary_positions=positions,  # for text, a token's position in the cache is its rotary position too
            slot_mapping=blocks * BLOCK_SIZE + offsets,
            long_rope=np.frombuffer(bytes(chunks.long_rope), np.uint8).repeat(counts).astype(np.int64),
        )
        return cls(columns, paged, runs)

    @property
    def num_tokens(self) -> int:
        return len(self.columns.tokens)

    def last_tokens(self, chunks: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.paged.query_starts[chunks + 1].astype(np.int64) - 1

    def last_queries(self, chunks: NDArray[np.int64]) -> PagedBatch:
        """The batch in which only these chunks attend, and only from their last tokens."""
        paged, starts = self.paged, np.arange(len(chunks) + 1, dtype=np.int32)
        return PagedBatch(starts, paged.lengths[chunks], paged.blocks, paged.block_starts[chunks])

    def padded(self, size: int, spare_block: int) -> "BatchLayout":
        """Filled up to `size` tokens with sequences of one token, which all use a block that no other does."""
        paged, zeros = self.paged, np.zeros(size - self.num_tokens, np.int32)
        if not len(zeros):
            return self
        longer = PagedBatch(
            np.append(paged.query_starts, np.arange(self.num_tokens + 1, size + 1, dtype=np.int32)),
            np.append(paged.lengths, zeros + 1),
            np.append(paged.blocks, np.int32(spare_block)),
            np.append(paged.block_starts, zeros + len(paged.blocks)),
        )
        padding = zeros, zeros + NOT_PENDING, zeros, zeros + np.int64(spare_block * BLOCK_SIZE), zeros
        return BatchLayout(TokenColumns(*map(np.concatenate, zip(self.columns, padding, strict=True))), longer)


class Staged(NamedTuple):
    """A layout on the device."""

    inputs: ModelInput
    pending_rows: Tensor


class Forward:
    def __init__(
        self, model: Model, kernels: Kernels[Any, Any], cache: Tensor, most_rows: int, states: Tensor | None = None
    ) -> None:
        self.cache = cache
        self.last_sampled = torch.empty(most_rows, dtype=torch.int64, device=kernels.device)  # the last batch's tokens
        self.kinds = list(dict.fromkeys(model.cached))  # of layer: each needs its own attention plan
        self.on_layer: Callable[[], None] = lambda: None
        self._states = states
        self._model = model
        self._kernels = kernels

    def __call__(self, layout: BatchLayout, sampled: NDArray[np.int64] | None) -> Tensor:
        """[sampled, hidden]. `sampled` numbers the chunks whose last position is wanted. None is every position."""
        inputs, pending_rows = self.stage(layout)
        if sampled is not None and len(sampled) < layout.num_tokens:
            (rows,) = upload(self._kernels.device, layout.last_tokens(sampled))
            plan = self._kernels.plan_attention(layout.last_queries(sampled), self._model.cached[-1])
            inputs = inputs._replace(sampled=rows, sampled_plan=plan)
        return self.run(Staged(inputs, pending_rows))

    def stage(
        self,
        layout: BatchLayout,
        token_buffer: StaticBuffer | None = None,
        plan_buffers: Mapping[AttentionSpec, StaticBuffer] | None = None,
    ) -> Staged:
        device, buffers = self._kernels.device, plan_buffers or {}
        plans = {heads: self._kernels.plan_attention(layout.paged, heads, buffers.get(heads)) for heads in self.kinds}
        columns = layout.columns if self._model.config.short_context else layout.columns[:-1]
        tokens, pending_rows, positions, slots, *long_rope = upload(device, *columns, static=token_buffer)
        states = None if self._states is None else (self._states, Runs.of(layout.runs, device))
        inputs = ModelInput(tokens, positions, slots, plans, next(iter(long_rope), None), states=states)
        return Staged(inputs, pending_rows)

    def run(self, staged: Staged) -> Tensor:
        """It reads nothing from the host, so a CUDA graph can capture it."""
        inputs, rows = staged
        # A row whose logits were NaN has no token. It runs on token 0 until the host learns of that, and ends it.
        pending = self.last_sampled[rows.clamp(min=0)].clamp(min=0)
        tokens = torch.where(rows == NOT_PENDING, inputs.tokens, pending)
        return self._model.hidden(inputs._replace(tokens=tokens, on_layer=self.on_layer), self.cache)
