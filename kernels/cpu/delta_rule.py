"""The `cpu` back end's gated delta rule: its plan, and the call of delta_rule.c."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.kernels.cpu.calls import Caller, address, strided
from infer.kernels.interface import FRESH, NEXT, NO_SLOT, REPEAT, DeltaWeights, LayerStates, StateBatch
from infer.kernels.specs import DeltaSpec
from infer.kernels.staging import StaticBuffer


class DeltaPlan(NamedTuple):
    """A checked copy of a `StateBatch`, with its runs gathered into sequences."""

    first_runs: NDArray[np.int32]  # [sequences + 1], offsets into the runs
    token_starts: NDArray[np.int32]
    beginnings: NDArray[np.int32]
    slots: NDArray[np.int32]  # [columns, runs]
    snapshots: NDArray[np.int32]  # [columns, runs]
    highest_slots: list[int]  # of each column


class DeltaOperations(Caller):
    def plan_delta_rule(self, batch: StateBatch, spec: DeltaSpec, static: StaticBuffer | None = None) -> DeltaPlan:
        columns = batch.token_starts, batch.beginnings, batch.slots.T, batch.snapshots.T
        starts, beginnings, slots, snapshots = (np.array(each, np.int32, order="C") for each in columns)
        runs = len(beginnings)
        if starts.shape != (runs + 1,) or slots.shape[1:] != (runs,) or snapshots.shape != slots.shape:
            raise ValueError(f"the token starts, slots and snapshots are not those of {runs} runs: {batch}")
        if starts[0] or (np.diff(starts) < 1).any() or ((beginnings < FRESH) | (beginnings > REPEAT)).any():
            raise ValueError(f"runs count from token 0, are not empty, and begin with FRESH, NEXT or REPEAT: {batch}")
        if (slots < 0).any() or (snapshots < NO_SLOT).any():
            raise ValueError(f"slots must not be negative: {batch}")
        is_first = np.ones(runs + 1, bool)
        is_first[1:runs] = (beginnings[1:] != NEXT) | (slots[0, 1:] != slots[0, :-1])
        highest = np.maximum(slots, snapshots).max(axis=1, initial=-1).tolist()
        return DeltaPlan(np.flatnonzero(is_first).astype(np.int32), starts, beginnings, slots, snapshots, highest)

    def delta_rule(
        self, x: Tensor, decay: Tensor, strength: Tensor, weights: DeltaWeights, states: LayerStates, plan: DeltaPlan
    ) -> Tensor:
        spec, (floats, column), tokens = weights.spec, states, int(plan.token_starts[-1])
        if spec.value_heads % spec.key_heads:
            raise ValueError(f"the value heads of {spec} are not a multiple of its key heads")
        if plan.highest_slots[column] >= len(floats):
            raise IndexError(f"slot {plan.highest_slots[column]} is not one of {len(floats)} states")
        arrays = plan.first_runs, plan.token_starts, plan.beginnings, plan.slots[column], plan.snapshots[column]
        scratch = self._results.empty(tokens, spec.channels + 3 * spec.value_heads)
        result = self._results.empty(tokens, spec.value_heads * spec.value_size)
        self._c.delta_rule(
            *strided("x", x, (tokens, spec.channels)),
            *strided("decay", decay, (tokens, spec.value_heads)),
            *strided("strength", strength, (tokens, spec.value_heads)),
            address("taps", weights.taps, (spec.taps, spec.channels)),
            address("decay_rates", weights.decay_rates, (spec.value_heads,)),
            address("decay_biases", weights.decay_biases, (spec.value_heads,)),
            *(spec.key_heads, spec.value_heads, spec.key_size, spec.value_size, spec.taps),
            len(plan.first_runs) - 1,
            *(array.ctypes.data for array in arrays),
            *strided("states", floats, (len(floats), spec.state_size)),
            scratch.data_ptr(),
            result.data_ptr(),
            torch.get_num_threads(),
        )
        return result
