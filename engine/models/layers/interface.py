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

    def only(self, tokens: Tensor, plans: Mapping[Any, Any]) -> Self:
        """The rest of the step for some of its tokens, once nothing more is to be written to the cache."""
        return self._replace(plans=plans, rotations=[rows[tokens] for rows in self.rotations])


class Mixer(Protocol):
    """It works in two halves, since a token that is not sampled from may need only the first. x: [tokens, hidden]."""

    def write(self, x: Tensor, step: Step) -> Tensor:
        """Leaves in the cache what later tokens need. Returns a row for each token, such as its queries."""

    def read(self, rows: Tensor, x: Tensor, step: Step) -> Tensor:
        """From those rows to the update of the residual stream: [tokens, hidden]."""


class Mlp(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, hidden] to the update of the residual stream."""
