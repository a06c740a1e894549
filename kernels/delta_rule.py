"""The reference's gated delta rule (Gated DeltaNet's linear attention), for a batch of sequences.

A causal convolution and a SiLU make each token's queries q, keys k and values v. Queries and keys are then scaled to
length 1, and queries divided by the root of their size.

Each value head has a memory S, [key size, value size]. A token with decay a and strength b (the paper's beta) computes
the correction u = b (v - a Sᵀk), updates S to a S + k uᵀ, and outputs Sᵀq.

A state holds the memory from before its last token, with that token's a, k and u beside it. So a sequence can either go
on from a state, or recompute its last token, as it must to get logits when its whole prompt is a cache hit.
"""

import math
from dataclasses import astuple
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infer.kernels.interface import FRESH, NO_SLOT, REPEAT, DeltaWeights, LayerStates, StateBatch
from infer.kernels.staging import upload

_CHUNK = 64  # tokens in one triangular solve of the chunkwise form
_GATHERED_FLOATS = 2**26  # the most floats of state that are gathered for one batch of decodes


class Runs(NamedTuple):
    """A `StateBatch` in two parts. Decodes (`singles`) run as one batch, and the other runs in turn."""

    batch: StateBatch
    rows: Tensor  # [singles] int64
    slots: Tensor  # [singles, columns] int64
    repeats: Tensor  # [singles] int64, 0 or 1
    longer: list[int]

    @classmethod
    def of(cls, batch: StateBatch, device: torch.device) -> Self:
        _, sequences, runs = np.unique(batch.slots[:, 0], return_inverse=True, return_counts=True)
        plain = (runs[sequences] == 1) & (batch.beginnings != FRESH) & (batch.snapshots[:, 0] == NO_SLOT)
        single = plain & (np.diff(batch.token_starts) == 1)
        columns = (
            column[single].astype(np.int64) for column in (batch.token_starts[:-1], batch.slots, batch.beginnings)
        )
        rows, slots, repeats = upload(device, *(column.ravel() for column in columns))
        return cls(batch, rows, slots.view(-1, batch.slots.shape[1]), repeats, np.flatnonzero(~single).tolist())


class _LastToken(NamedTuple):
    """Views of what states hold beside their memories: the last token's terms, and the convolution's window."""

    key: Tensor  # [sequences, value heads, key size, 1]
    correction: Tensor  # [sequences, value heads, 1, value size]
    decay: Tensor  # [sequences, value heads, 1, 1]
    inputs: Tensor  # [sequences, taps, channels], the latest that the convolution took


class DeltaRule:
    def __init__(self, weights: DeltaWeights) -> None:
        self._weights, self.taps = weights, weights.taps
        self.key_heads, self.value_heads, self.key_size, self.value_size, _ = astuple(weights.spec)

    def advance(self, x: Tensor, decay: Tensor, strength: Tensor, layer: LayerStates, runs: Runs) -> Tensor:
        """`Kernels.delta_rule`, with a result of float32."""
        (states, column), batch = layer, runs.batch
        log_decay = -self._weights.decay_rates * functional.softplus(decay.float() + self._weights.decay_biases)
        inputs = x.float(), log_decay, strength.float().sigmoid()
        result = log_decay.new_empty(*log_decay.shape, self.value_size)
        size, group = self.value_heads * self.key_size * self.value_size, max(1, _GATHERED_FLOATS // states.shape[1])
        memories, latest = torch.unflatten(states[:, :size], 1, (self.value_heads, self.key_size, -1)), states[:, size:]
        for first in range(0, len(runs.rows), group):
            rows, slots, repeats = (
                each[first : first + group] for each in (runs.rows, runs.slots[:, column], runs.repeats)
            )
            memory, rest = memories[slots], latest[slots]
            result[rows] = self._advance_chunk(memory, rest, repeats, *(each[rows, None] for each in inputs))[:, 0]
            memories[slots], latest[slots] = memory, rest
        for run in runs.longer:
            (first, stop), slot = batch.token_starts[run : run + 2].tolist(), int(batch.slots[run, column])
            if batch.beginnings[run] == FRESH:
                states[slot].zero_()
            for start in range(first, stop, _CHUNK):
                span = slice(start, min(start + _CHUNK, stop))
                repeats = runs.repeats.new_full((1,), bool(batch.beginnings[run] == REPEAT and start == first))
                tokens = (each[None, span] for each in inputs)
                result[span] = self._advance_chunk(memories[slot, None], latest[slot, None], repeats, *tokens)[0]
            if (snapshot := int(batch.snapshots[run, column])) != NO_SLOT:
                states[snapshot] = states[slot]
        return result.flatten(1)

    def _advance_chunk(
        self, memory: Tensor, rest: Tensor, repeats: Tensor, x: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        """`advance` for sequences with equally many tokens. Every tensor has the sequences as its first dimension.

        memory: [sequences, value heads, key size, value size].
        """
        state, repeats, count = self._view(rest), repeats.bool()[:, None, None, None], x.shape[1]
        query, key, value = self._convolve(state.inputs, repeats[..., 0], x)
        memory.mul_(state.decay.masked_fill(repeats, 1)).addcmul_(state.key, state.correction.masked_fill(repeats, 0))
        read_by_query, read_by_key = (torch.cat([query, key], 2) @ memory).chunk(2, 2)

        log_decay, strength = log_decay.mT[..., None], strength.mT[..., None]  # [sequences, heads, tokens, 1]
        total = log_decay.cumsum(2)
        corrections = strength * (value - total.exp() * read_by_key)
        overlaps = query @ key.mT
        if count > 1:
            fading = (total - total.mT).tril().exp().tril()  # [i, j]: what is left at token i of token j's correction
            system = strength * (key @ key.mT) * fading
            corrections = torch.linalg.solve_triangular(system, corrections, upper=False, unitriangular=True)
            overlaps *= fading
            memory.mul_(total[:, :, -2:-1].exp()).add_((key.mT * fading[:, :, -2:-1]) @ corrections)
        state.key.copy_(key[:, :, -1:].mT)
        state.correction.copy_(corrections[:, :, -1:])
        state.decay.copy_(log_decay[:, :, -1:].exp())
        return (total.exp() * read_by_query + overlaps @ corrections).transpose(1, 2)

    def _convolve(self, latest: Tensor, repeats: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values, each [sequences, value heads, tokens, size]. Updates `latest` in place."""
        inputs = torch.cat([torch.where(repeats, latest[:, :-1], latest[:, 1:]), x], dim=1)
        latest.copy_(inputs[:, -len(self.taps) :])
        mixed = x * self.taps[-1]
        for start, tap in enumerate(self.taps[:-1]):
            mixed.addcmul_(inputs[:, start : start + x.shape[1]], tap)
        pairs, values = functional.silu(mixed).tensor_split([2 * self.key_heads * self.key_size], dim=-1)
        pairs = torch.unflatten(pairs, -1, (-1, self.key_size)).transpose(1, 2)
        pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + 1e-6)
        queries, keys = pairs.repeat_interleave(self.value_heads // self.key_heads, dim=1).chunk(2, dim=1)
        return queries * self.key_size**-0.5, keys, torch.unflatten(values, -1, (-1, self.value_size)).transpose(1, 2)

    def _view(self, floats: Tensor) -> _LastToken:
        heads, key, value = self.value_heads, self.key_size, self.value_size
        shapes = [(heads, key, 1), (heads, 1, value), (heads, 1, 1), tuple(self.taps.shape)]
        sizes = [math.prod(shape) for shape in shapes]
        parts = torch.split(floats[:, : sum(sizes)], sizes, dim=1)
        return _LastToken(*(torch.unflatten(part, 1, shape) for part, shape in zip(parts, shapes, strict=True)))
