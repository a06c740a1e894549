"""A step's pass through the model, from its layout to the hidden states that are drawn from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.models.interface import Model, ModelInput
from infer.engine.runner.batch_layout import BatchLayout
from infer.kernels.delta_rule import Runs
from infer.kernels.interface import AttentionSpec, Kernels
from infer.kernels.staging import StaticBuffer, upload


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
