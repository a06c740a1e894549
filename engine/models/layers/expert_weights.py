"""Finds an expert's matrices in any of the layouts that checkpoints have."""

from torch import Tensor

from infer.engine.models.configs.mlps import ExpertsConfig
from infer.engine.models.configs.span import Span
from infer.engine.models.layers.loader import Loader, end_to_end

_NAMES = {"gate_proj": ("gate_proj", "up_proj", "down_proj"), "w1": ("w1", "w3", "w2")}  # the latter are Mixtral's


class ExpertWeights:
    """Experts are stored apart, or all of a layer's are stacked in two tensors. It gives [outputs, inputs]."""

    def __init__(self, config: ExpertsConfig, load: Loader) -> None:
        self._config, self._load = config, load
        self._gate, self._up, self._down = _NAMES[load.find("0.{}.weight", *_NAMES)]
        self._stacked = f"0.{self._gate}.weight" not in load and "gate_up_proj" in load

    def gated(self, expert: int) -> list[Tensor]:
        """The gate and the up projection."""
        load, units = self._load, self._config.units
        if not self._stacked:
            return [load.take(f"{expert}.{name}.weight", units, load.hidden) for name in (self._gate, self._up)]
        return [self._from_stack("gate_up_proj", expert, rows, load.hidden) for rows in end_to_end([units, units])]

    def down(self, expert: int) -> Tensor:
        load, units = self._load, self._config.units
        if not self._stacked:
            return load.take(f"{expert}.{self._down}.weight", load.hidden, units)
        return self._from_stack("down_proj", expert, load.hidden, units)

    def _from_stack(self, name: str, expert: int, outputs: int | Span, inputs: int | Span) -> Tensor:
        return self._load.take(name, Span(expert, expert + 1, self._config.experts), outputs, inputs)[0]
