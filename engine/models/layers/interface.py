"""What the decoder asks of a layer's two parts, and what it tells them of a step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from infer.kernels.interface import LayerStates
from infer.kernels.specs import AttentionSpec, DeltaSpec


class Step(NamedTuple):
    caches: Sequence[Tensor]  # of the layers that store keys and values
    states: Sequence[LayerStates]  # of the recurrent layers
    slot_mappings: Mapping[AttentionSpec, Tensor]
    plans: Mapping[AttentionSpec | DeltaSpec, Any]
    rotations: Sequence[Tensor]  # [tokens, width], from each rotation table
    per_layer_inputs: Tensor | None  # [tokens, layers * size]

    def only(self, tokens: Tensor, plans: Mapping[Any, Any]) -> Self:
        """The rest of the step for some of its tokens, once nothing more is to be written to the cache."""
        inputs = None if self.per_layer_inputs is None else self.per_layer_inputs[tokens]
        return self._replace(plans=plans, rotations=[rows[tokens] for rows in self.rotations], per_layer_inputs=inputs)


class Mixer(Protocol):
    """It works in two halves, since a token that is not sampled from may need only the first. x: [tokens, hidden]."""

    def write(self, x: Tensor, step: Step) -> Tensor:
        """Leaves in the cache what later tokens need. Returns a row for each token, such as its queries."""

    def read(self, rows: Tensor, x: Tensor, step: Step) -> Tensor:
        """From those rows to the update of the residual stream: [tokens, hidden]."""


class Mlp(Protocol):
    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """The update of the residual stream, of which x is the norm. All are [tokens, hidden]."""
