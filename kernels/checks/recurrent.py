"""The check of the gated delta rule. A state's layout is the back end's own, so later steps show what it holds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infer.kernels.checks.inputs import normal, strided, with_floor
from infer.kernels.checks.shapes import Shapes
from infer.kernels.interface import FRESH, NEXT, NO_SLOT, REPEAT, DeltaWeights, Kernels, LayerStates, StateBatch
from infer.kernels.specs import DeltaSpec


class _Run(NamedTuple):
    tokens: int
    beginning: int
    slot: int
    snapshot: int = NO_SLOT


_SLOTS = 7  # of which 0 is never used
_STEPS = [
    # Prompts: of several chunks, shorter than the convolution, and in two runs with a snapshot between them.
    [_Run(150, FRESH, 3), _Run(1, FRESH, 1), _Run(2, FRESH, 6), _Run(20, FRESH, 2, snapshot=5), _Run(9, NEXT, 2)],
    # Decodes among chunks. Each kind goes on from a state, and takes its last token's place.
    [_Run(1, NEXT, 3), _Run(7, NEXT, 1), _Run(1, REPEAT, 2), _Run(5, REPEAT, 5), _Run(1, NEXT, 6, snapshot=4)],
    [_Run(1, NEXT, slot) for slot in (4, 2, 1, 6, 5)] + [_Run(1, REPEAT, 3)],
]


def delta_rule(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    return [result for spec in shapes.deltas for aligned in (True, False) for result in _steps(kernels, spec, aligned)]


def _steps(kernels: Kernels[Any, Any], spec: DeltaSpec, aligned: bool) -> list[Tensor]:
    """The states are the second of two layers, in the second of two columns. All that is not theirs must stay NaN."""
    heads, device, results = spec.value_heads, kernels.device, []
    neighbours, floats = torch.full((_SLOTS, 2 * spec.state_size), torch.nan, device=device).chunk(2, dim=1)
    rates = torch.logspace(-2, 0, heads).to(
        device
    )  # the first head remembers a whole prompt, and the last a few tokens
    taps, biases = normal(kernels, 0, spec.taps, spec.channels, scale=0.5), normal(kernels, 1, heads, scale=0.5)
    weights = DeltaWeights(spec, taps.float(), rates, biases.float())
    for number, runs in enumerate(_STEPS):
        counts, beginnings, slots, snapshots = np.array(runs, np.int32).T.copy()
        batch = StateBatch(
            np.cumsum([0, *counts], dtype=np.int32),
            beginnings,
            np.stack([(slots + number) % _SLOTS, slots], axis=1),
            np.stack([np.where(snapshots == NO_SLOT, NO_SLOT, (snapshots + number) % _SLOTS), snapshots], axis=1),
        )
        x, decay, strength = (
            strided(normal(kernels, seed, counts.sum(), width), aligned)
            for seed, width in enumerate((spec.channels, heads, heads), 2 + 3 * number)
        )
        plan = kernels.plan_delta_rule(batch, spec)
        if kernels.recordable and number % 2 == aligned:  # so each step is also run as a large one is
            plan = plan.crowded()
        results.append(with_floor(kernels.delta_rule(x, decay, strength, weights, LayerStates(floats, 1), plan)))
    return [*results, torch.cat([neighbours, floats[:1]]).isnan().all().view(1, 1)]
