"""The gated delta rule (Gated DeltaNet's linear attention) for a batch of sequences, in torch for every back end.

Each value head has a memory S, [key size, value size]. A token with decay a and strength b (the paper's beta) computes
the correction u = b (v - a Sᵀk), updates S to a S + k uᵀ, and outputs Sᵀq.

A state holds the memory from before its last token, with that token's a, k and u beside it. So a sequence can either go
on from a state, or recompute its last token, as it must to get logits when its whole prompt is a cache hit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infer.kernels.staging import upload

_CHUNK = 64  # tokens in one triangular solve of the chunkwise form
_GATHERED_FLOATS = 2**26  # the most floats of state that are gathered for one batch of decodes
_IN_PLACE_FROM = 2**16  # floats in a memory, from which a CPU updates each in place faster than it gathers them

RunFields = tuple[int, int, int | None, int | None]
"""A run of tokens through one state: (slot, count, behind, copy).

`behind` is 1 if the run recomputes the state's last token, 0 if it goes on after it, and None to start from zeros.
`copy` is a slot that gets a snapshot of the resulting state, or None.
"""


class Runs(NamedTuple):
    """Which of a step's tokens go through which state. Decodes (`singles`) run as one batch, and the rest in turn."""

    rows: Tensor  # [singles] int64
    slots: Tensor  # [singles] int64
    repeats: Tensor  # [singles] int64, 0 or 1
    longer: list[tuple[int, RunFields]]  # in order, each with its first row

    @classmethod
    def of(cls, runs: Sequence[RunFields], device: torch.device) -> Self:
        """The runs' tokens are packed in order. A slot may have several runs, if all but the last ask for a copy."""
        singles, longer, busy = [], [], set()
        for row, run in zip(accumulate((run[1] for run in runs), initial=0), runs, strict=False):
            slot, count, behind, copy = run
            if count == 1 and behind is not None and copy is None and slot not in busy:
                singles.append((row, slot, behind))
            else:
                longer.append((row, run))
                busy.add(slot)
        rows, slots, repeats = upload(device, *np.array(singles, np.int64).reshape(-1, 3).T)
        return cls(rows, slots, repeats, longer)


class _LastToken(NamedTuple):
    """Views of what states hold beside their memories: the last token's terms, and the convolution's window."""

    key: Tensor  # [sequences, value heads, key size, 1]
    correction: Tensor  # [sequences, value heads, 1, value size]
    decay: Tensor  # [sequences, value heads, 1, 1]
    inputs: Tensor  # [sequences, taps, channels], the latest that the convolution took


@dataclass(frozen=True)
class DeltaRule:
    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_size: int
    value_size: int
    taps: Tensor  # [taps, channels] float32, of the causal convolution that comes first

    @property
    def state_size(self) -> int:
        return self.value_heads * (self.key_size + 1) * (self.value_size + 1) + self.taps.numel()

    def advance(self, states: Tensor, runs: Runs, x: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
        """Advances the states in place, and returns the outputs: [tokens, value heads, value size] float32.

        states: [slots, state size] float32. log_decay and strength: [tokens, value heads] float32.
        x: [tokens, channels], the queries, keys and values before the convolution.
        """
        columns, result = (x.float(), log_decay, strength), log_decay.new_empty(*log_decay.shape, self.value_size)
        size = self.value_heads * self.key_size * self.value_size
        memories, latest = torch.unflatten(states[:, :size], 1, (self.value_heads, self.key_size, -1)), states[:, size:]
        in_place, group = x.is_cpu and size >= _IN_PLACE_FROM, max(1, _GATHERED_FLOATS // self.state_size)
        for first in range(0, len(runs.rows), group):
            rows, slots, repeats = (column[first : first + group] for column in runs[:3])
            parts = [memories[slot, None] for slot in slots.tolist()] if in_place else [memories[slots]]
            rest = latest[slots]
            result[rows] = self._advance_chunk(parts, rest, repeats, *(column[rows, None] for column in columns))[:, 0]
            latest[slots] = rest
            if not in_place:
                memories[slots] = parts[0]
        for row, (slot, count, behind, copy) in runs.longer:
            if behind is None:
                states[slot].zero_()
            for start in range(row, row + count, _CHUNK):
                span = slice(start, min(start + _CHUNK, row + count))
                repeats = runs.repeats.new_full((1,), bool(behind) and start == row)
                tokens = (column[None, span] for column in columns)
                result[span] = self._advance_chunk([memories[slot, None]], latest[slot, None], repeats, *tokens)[0]
            if copy is not None:
                states[copy] = states[slot]
        return result

    def _advance_chunk(
        self, memories: list[Tensor], rest: Tensor, repeats: Tensor, x: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        """`advance` for sequences with equally many tokens. Every tensor has the sequences as its first dimension.

        memories: [sequences, value heads, key size, value size], which may come in equal parts if each has one token.
        """
        state, repeats, count = self._view(rest), repeats.bool()[:, None, None, None], x.shape[1]
        query, key, value = self._convolve(state.inputs, repeats[..., 0], x)
        last = state.decay.masked_fill(repeats, 1), state.key, state.correction.masked_fill(repeats, 0)
        parts = zip(memories, *(each.chunk(len(memories)) for each in (*last, torch.cat([query, key], 2))), strict=True)
        reads = [readers @ memory.mul_(a).addcmul_(k, u) for memory, a, k, u, readers in parts]
        read_by_query, read_by_key = torch.cat(reads).chunk(2, 2)

        log_decay, strength = log_decay.mT[..., None], strength.mT[..., None]  # [sequences, heads, tokens, 1]
        total = log_decay.cumsum(2)
        corrections = strength * (value - total.exp() * read_by_key)
        overlaps = query @ key.mT
        if count > 1:
            fading = (total - total.mT).tril().exp().tril()  # [i, j]: what is left at token i of token j's correction
            system = strength * (key @ key.mT) * fading
            corrections = torch.linalg.solve_triangular(system, corrections, upper=False, unitriangular=True)
            overlaps *= fading
            memories[0].mul_(total[:, :, -2:-1].exp()).add_((key.mT * fading[:, :, -2:-1]) @ corrections)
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
        parts = torch.split(floats, [math.prod(shape) for shape in shapes], dim=1)
        return _LastToken(*(torch.unflatten(part, 1, shape) for part, shape in zip(parts, shapes, strict=True)))
