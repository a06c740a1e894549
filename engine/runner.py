"""Turns the scheduler's steps into tensors, and runs them through a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine import sampler
from infer.engine.cache import device_blocks
from infer.engine.model.decoder import Decoder, DecoderInput
from infer.engine.options import Capacity
from infer.engine.step import Moves, OutOfMemory, Step
from infer.kernels.interface import BLOCK_SIZE, Kernels, PagedBatch


class ModelRunner:
    """Owns the KV cache and the host pool. Everything runs on one stream, and so in order."""

    def __init__(self, model: Decoder, kernels: Kernels[Any, Any], capacity: Capacity) -> None:
        self._model = model
        self._kernels = kernels
        layers = len(model.layers)
        self._cache = kernels.new_cache(device_blocks(capacity), layers, model.heads)
        self._host = kernels.new_cache(capacity.swap_tokens // BLOCK_SIZE, layers, model.heads, host=True)
        self._logits = torch.empty(0)  # of the step that was just started, a row for each draw
        self._drawn = torch.empty(0)  # the latest step's tokens, which the next step reads on the device

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        with _translating_out_of_memory():
            _move(self._cache, self._host, step.transfers.swap_outs)
            _move(self._host, self._cache, step.transfers.swap_ins)
            _move(self._cache, self._cache, step.transfers.copies)
            if not step.chunks:
                return
            sampled, rows = np.unique(np.array([draw.chunk for draw in step.draws], np.int64), return_inverse=True)
            logits = self._model.logits(self._input(step, sampled), self._cache)
            self._logits = logits if len(rows) == len(sampled) else logits[self._upload(rows)]

    @torch.inference_mode()
    def sample(self, step: Step) -> Callable[[], list[int]]:
        if not step.draws:
            return list
        with _translating_out_of_memory():
            logits, self._logits = self._logits, torch.empty(0)
            self._drawn = sampler.sample(self._kernels, logits, [draw.sequence for draw in step.draws])
        return self._drawn.tolist

    def _input(self, step: Step, sampled: NDArray[np.int64]) -> DecoderInput:
        """`sampled` numbers the chunks whose last position is drawn from."""
        chunks, heads = step.chunks, self._model.heads
        counts = np.array([len(chunk.tokens) for chunk in chunks])
        lengths = (np.array([chunk.start for chunk in chunks]) + counts).astype(np.int32)
        query_starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.blocks)] = chunk.blocks
        owners = np.repeat(np.arange(len(chunks)), counts)
        positions = np.arange(query_starts[-1]) + (lengths - query_starts[1:])[owners]
        slots = tables[owners, positions // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE + positions % BLOCK_SIZE

        host_tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)
        tokens = self._upload(host_tokens)
        if host_tokens.min() < 0:
            # A row that drew no token ends at the next digest. Until then it computes any valid one.
            tokens = torch.where(tokens < 0, self._drawn[(~tokens).clamp(min=0)].clamp(min=0), tokens)

        blocks, firsts = tables.ravel(), np.arange(0, tables.size, tables.shape[1], dtype=np.int32)
        plan = sampled_plan = self._kernels.plan_attention(PagedBatch(query_starts, lengths, blocks, firsts), heads)
        if 0 < len(sampled) < len(positions):
            last_only = PagedBatch(np.arange(len(sampled) + 1, dtype=np.int32), lengths[sampled], blocks, firsts[sampled])
            sampled_plan = self._kernels.plan_attention(last_only, heads)
        last_tokens = self._upload(query_starts[sampled + 1].astype(np.int64) - 1)
        return DecoderInput(tokens, self._upload(positions), self._upload(slots), plan, last_tokens, sampled_plan)

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._kernels.device)


def _move(source: Tensor, target: Tensor, moves: Moves) -> None:
    for old, new in moves:
        target[new].copy_(source[old])


@contextmanager
def _translating_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(str(error)) from None
        raise
