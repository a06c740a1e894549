"""A step's pass through the model, from its layout to the hidden states that are drawn from."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import Chunks, StateRun
from infer.engine.models.interface import Model, ModelInput
from infer.kernels.delta_rule import Runs
from infer.kernels.interface import BLOCK_SIZE, AttentionSpec, Kernels, PagedBatch
from infer.kernels.staging import StaticBuffer, upload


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


class Forward:
    def __init__(
        self, model: Model, kernels: Kernels[Any, Any], cache: Tensor, most_draws: int, states: Tensor | None = None
    ) -> None:
        self.cache = cache
        self.drawn = torch.empty(most_draws, dtype=torch.int64, device=kernels.device)  # the latest step's tokens
        self.kinds = list(dict.fromkeys(model.cached))  # of layer: each needs its own plan
        self._states = states
        self._model = model
        self._kernels = kernels

    def __call__(self, layout: BatchLayout, sampled: NDArray[np.int64] | None) -> Tensor:
        """[sampled, hidden]. `sampled` numbers the chunks whose last position is wanted. None is every position."""
        inputs = self.stage(layout)
        if sampled is not None and len(sampled) < len(layout.tokens):
            (rows,) = upload(self._kernels.device, layout.last_tokens(sampled))
            plan = self._kernels.plan_attention(layout.last_queries(sampled), self._model.cached[-1])
            inputs = inputs._replace(sampled=rows, sampled_plan=plan)
        return self.run(inputs)

    def stage(
        self,
        layout: BatchLayout,
        token_buffer: StaticBuffer | None = None,
        plan_buffers: Mapping[AttentionSpec, StaticBuffer] | None = None,
    ) -> ModelInput:
        buffers = plan_buffers or {}
        plans = {heads: self._kernels.plan_attention(layout.batch, heads, buffers.get(heads)) for heads in self.kinds}
        columns = upload(
            self._kernels.device, layout.tokens, layout.positions, layout.slot_mapping, static=token_buffer
        )
        states = None if self._states is None else (self._states, Runs.of(layout.runs, self._kernels.device))
        return ModelInput(columns[0], columns[1], columns[2], plans, states=states)

    def run(self, inputs: ModelInput) -> Tensor:
        """It reads nothing from the host, so it can be recorded."""
        # A row that drew no token ends at the next digest. Until then it computes any valid one.
        just_drawn = self.drawn[(~inputs.tokens).clamp(min=0)].clamp(min=0)
        tokens = torch.where(inputs.tokens < 0, just_drawn, inputs.tokens)
        return self._model.hidden(inputs._replace(tokens=tokens), self.cache)
