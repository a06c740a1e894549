"""The forward pass: sends a batch's layout to the device, and runs the model on it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import NOT_PENDING, Chunks
from infer.engine.models.interface import Model, ModelInput
from infer.engine.runner.batch_layout import BatchLayout, Sampled
from infer.engine.runner.cache_memory import CacheMemory
from infer.kernels.interface import Kernels
from infer.kernels.specs import AttentionSpec, DeltaSpec
from infer.kernels.staging import StaticBuffer, upload


class StaticInputs(NamedTuple):
    """Where CUDA graphs read a step. An eager step has none of these, and gets memory of its own."""

    columns: StaticBuffer | None = None
    plans: Mapping[AttentionSpec | DeltaSpec, StaticBuffer] = {}
    sampled: StaticBuffer | None = None
    sampled_plans: Mapping[AttentionSpec, StaticBuffer] = {}


_NOT_STATIC = StaticInputs()


class Staged(NamedTuple):
    """A layout on the device."""

    inputs: ModelInput
    pending_rows: Tensor


class Forward:
    def __init__(self, model: Model, kernels: Kernels[Any, Any], blocks: int, most_rows: int) -> None:
        self.memory = memory = CacheMemory(model.config, kernels)
        self.cache = memory.new_blocks(blocks)
        self.last_sampled = torch.empty(most_rows, dtype=torch.int64, device=kernels.device)  # the last batch's tokens
        self.spans = memory.layout.spans
        # Each kind of layer needs its own plan. Those of attention are mapped to their cache groups.
        self.kinds = {heads: memory.layout.windows.index(heads.window) for heads in model.config.cached}
        self.recurrent_kinds = list(dict.fromkeys(model.config.recurrent))
        self.sampled_kinds = list(dict.fromkeys(model.sampled_kinds))
        self.on_layer: Callable[[], None] = lambda: None
        self._views, self._state_blocks = memory.views(self.cache), memory.layout.state_blocks
        self._model = model
        self._kernels = kernels

    def __call__(self, layout: BatchLayout, sampled: NDArray[np.int64] | None) -> Tensor:
        """[sampled, hidden]. `sampled` numbers the chunks whose last position is wanted. None is every position."""
        if sampled is None or len(sampled) == layout.num_tokens:
            return self.run(self.stage(layout))
        return self.run(self.stage(layout, layout.sampled(sampled)))

    def lay_out(self, chunks: Chunks) -> BatchLayout:
        return BatchLayout.of(chunks, self.spans, self._state_blocks)

    def stage(self, layout: BatchLayout, sampled: Sampled | None = None, static: StaticInputs = _NOT_STATIC) -> Staged:
        kernels, kinds, groups = self._kernels, self.kinds, layout.groups
        plans: dict[AttentionSpec | DeltaSpec, Any] = {
            heads: kernels.plan_attention(groups[group].paged, heads, static.plans.get(heads))
            for heads, group in kinds.items()
        }
        for spec in self.recurrent_kinds:
            assert layout.states
            plans[spec] = kernels.plan_delta_rule(layout.states, spec, static.plans.get(spec))
        columns = layout.columns if self._model.config.short_context else layout.columns[:-1]
        sent = upload(kernels.device, *(group.slot_mapping for group in groups), *columns, static=static.columns)
        slot_mappings = {heads: sent[group] for heads, group in kinds.items()}
        tokens, pending_rows, positions, *long_rope = sent[len(groups) :]
        inputs = ModelInput(tokens, positions, slot_mappings, plans, next(iter(long_rope), None))
        if sampled:
            (rows,) = upload(kernels.device, sampled.tokens, static=static.sampled)
            sampled_plans = {
                heads: kernels.plan_attention(sampled.queries[kinds[heads]], heads, static.sampled_plans.get(heads))
                for heads in self.sampled_kinds
            }
            inputs = inputs._replace(sampled=rows, sampled_plans=sampled_plans)
        return Staged(inputs, pending_rows)

    def run(self, staged: Staged) -> Tensor:
        """It reads nothing from the host, so a CUDA graph can capture it."""
        inputs, rows = staged
        # A row whose logits were NaN has no token. It runs on token 0 until the host learns of that, and ends it.
        pending = self.last_sampled[rows.clamp(min=0)].clamp(min=0)
        tokens = torch.where(rows == NOT_PENDING, inputs.tokens, pending)
        return self._model.hidden(inputs._replace(tokens=tokens, on_layer=self.on_layer), self._views)
