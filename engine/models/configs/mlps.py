"""The MLPs: the half of a layer that works on each token alone. Ranks split them, and every expert, by units."""

from dataclasses import dataclass, replace
from typing import Self

from infer.engine.models.configs.span import Span
from infer.kernels.specs import Activation, Routing


@dataclass(frozen=True)
class DenseConfig:
    units: Span
    activation: Activation
    bias: bool = False

    def widest(self, hidden: int) -> int:
        return self.units.length

    def parameters(self, hidden: int) -> int:
        return 3 * self.units.length * hidden

    stored_parameters = parameters

    def split(self, rank: int, ranks: int) -> Self:
        return replace(self, units=self.units.split_units(rank, ranks))


@dataclass(frozen=True)
class ExpertsConfig:
    experts: int
    units: Span  # of each expert
    activation: Activation
    routing: Routing

    def widest(self, hidden: int) -> int:
        return self.routing.chosen * max(self.units.length, hidden)

    def parameters(self, hidden: int) -> int:
        return (self.experts + 3 * self.routing.chosen * self.units.length) * hidden

    def stored_parameters(self, hidden: int) -> int:
        return self.experts * (1 + 3 * self.units.length) * hidden

    def split(self, rank: int, ranks: int) -> Self:
        return replace(self, units=self.units.split_units(rank, ranks))


MlpConfig = DenseConfig | ExpertsConfig
