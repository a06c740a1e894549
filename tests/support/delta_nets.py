"""A gated delta net with random weights, its defining recurrence, and steps of it on a back end."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from infer.kernels.interface import FRESH, NO_SLOT, DeltaWeights, LayerStates, StateBatch
from support.back_ends import exact, strided


class Run(NamedTuple):
    sequence: torch.Tensor  # from `DeltaNet.sequence`
    slot: int
    start: int
    end: int
    beginning: int = FRESH
    snapshot: int = NO_SLOT


class DeltaNet:
    """Its states start as NaN, lie apart, and are found by the second of two columns of slots."""

    def __init__(self, kernels, spec, slots=4):
        self.kernels, self.spec = kernels, spec
        rates = torch.logspace(-2, 2.3, spec.value_heads)  # from heads that keep nearly all to some that keep nothing
        self.parameters = torch.randn(spec.taps, spec.channels), rates, torch.randn(spec.value_heads)
        self.pool = torch.full((2 * slots, spec.state_size + 16), torch.nan, device=kernels.device)
        self.sizes = [spec.channels, spec.value_heads, spec.value_heads]

    def sequence(self, length):
        """Each token's x, decay and strength, end to end."""
        return exact(length, sum(self.sizes))

    def step(self, *runs):
        starts = np.cumsum([0, *(run.end - run.start for run in runs)], dtype=np.int32)
        slots, snapshots = (
            np.array([[NO_SLOT] * 2 if slot == NO_SLOT else [2 * slot, 2 * slot + 1] for slot in column], np.int32)
            for column in ([run.slot for run in runs], [run.snapshot for run in runs])
        )
        batch = StateBatch(starts, np.array([run.beginning for run in runs], np.int32), slots, snapshots)
        tokens = strided(self.kernels, torch.cat([run.sequence[run.start : run.end] for run in runs]))
        weights = DeltaWeights(self.spec, *(each.to(self.kernels.device) for each in self.parameters))
        plan = self.kernels.plan_delta_rule(batch, self.spec)
        result = self.kernels.delta_rule(*tokens.split(self.sizes, 1), weights, LayerStates(self.pool[:, 16:], 1), plan)
        assert self.pool[::2].isnan().all(), "it wrote to the other column's slots"
        assert self.pool[:, :16].isnan().all(), "it wrote between the states"
        return result

    def token_by_token(self, sequence):
        """The outputs in float64, as the Gated DeltaNet paper defines them."""
        spec, (taps, rates, biases) = self.spec, (each.double() for each in self.parameters)
        x, a, b = sequence.double().split(self.sizes, 1)
        mixed = functional.silu(functional.conv1d(x.T, taps.T[:, None], padding=spec.taps - 1, groups=spec.channels).T)
        memory, results = torch.zeros(spec.value_heads, spec.key_size, spec.value_size).double(), []
        split, group = 2 * spec.key_heads * spec.key_size, spec.value_heads // spec.key_heads
        for row, decay, beta in zip(mixed, (-rates * functional.softplus(a + biases)).exp(), b.sigmoid(), strict=False):
            query, key = (
                (part / (part.square().sum(1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(group, 0)
                for part in row[:split].view(2, spec.key_heads, -1)
            )
            memory = memory * decay[:, None, None]
            error = row[split:].view(spec.value_heads, -1) - torch.einsum("hkv,hk->hv", memory, key)
            memory = memory + key[:, :, None] * (beta[:, None] * error)[:, None]
            results.append(torch.einsum("hkv,hk->hv", memory, query).flatten() / spec.key_size**0.5)
        return torch.stack(results)
