"""The fused decoder's layers that hold matrices: a linear projection, the gated MLP and the mixture of experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infer.engine.models.decoder_config import DecoderConfig, ExpertsConfig
from infer.engine.weights.loader import Tensors
from infer.kernels.interface import Kernels
from infer.kernels.specs import Routing

_ALIGNED = 16


class Linear:
    """One or more projections of the same input, fused into one matrix, as with q, k and v."""

    def __init__(
        self, weights: Tensors, kernels: Kernels[Any, Any], inputs: int, outputs: dict[str, int], biased: bool
    ) -> None:
        self._kernels = kernels
        parts = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        self._weight = kernels.pack(torch.cat(parts) if len(parts) > 1 else parts[0])
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if biased]
        self._bias = torch.cat(biases).to(kernels.device, kernels.dtype) if biased else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernels.linear(x, self._weight)
        return y if self._bias is None else y.add_(self._bias)


class Mlp:
    """The gated MLP. The kernel fuses the activation and takes no bias, so a bias is stored as one more column.

    The input then gets a matching column of ones. Both are padded to keep the rows aligned, the weights with zeros.
    """

    def __init__(self, config: DecoderConfig, weights: Tensors, kernels: Kernels[Any, Any], name: str) -> None:
        self._kernels = kernels
        self._biased, self._activation = config.mlp_bias, config.activation

        def matrix(part: str) -> Tensor:
            weight = weights.take(f"{name}.{part}.weight", config.intermediate, config.hidden)
            if not self._biased:
                return weight
            bias = weights.take(f"{name}.{part}.bias", config.intermediate)
            return functional.pad(torch.column_stack([weight, bias]), (0, _ALIGNED - 1))

        self._gated = kernels.pack_gated(matrix("gate_proj"), matrix("up_proj"))
        self._down = Linear(weights, kernels, config.intermediate, {f"{name}.down_proj": config.hidden}, self._biased)

    def __call__(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (0, _ALIGNED), value=1) if self._biased else x
        return self._down(self._kernels.gated_linear(x, self._gated, self._activation))


class Experts:
    """A mixture of experts: top-k routing, a grouped matmul over the tokens sorted by expert, and a weighted sum."""

    def __init__(
        self, config: DecoderConfig, moe: ExpertsConfig, weights: Tensors, kernels: Kernels[Any, Any], name: str
    ) -> None:
        self._kernels = kernels
        self._moe, self._activation = moe, config.activation
        count, hidden, width = moe.experts, config.hidden, moe.intermediate

        def gated(expert: str) -> Any:
            gate, up = (weights.take(f"{expert}.{part}_proj.weight", width, hidden) for part in ("gate", "up"))
            return kernels.pack_gated(gate, up)

        def down(expert: str) -> Any:
            return kernels.pack(weights.take(f"{expert}.down_proj.weight", hidden, width))

        names = [f"{name}.experts.{number}" for number in range(count)]
        self._router = Linear(weights, kernels, hidden, {f"{name}.gate": count}, biased=False)
        self._gated, self._down = (kernels.pack_experts(map(pack, names), count) for pack in (gated, down))

    def __call__(self, x: Tensor) -> Tensor:
        kernels, moe = self._kernels, self._moe
        choices, routing_weights = kernels.route(self._router(x), Routing(moe.chosen, moe.normalised))
        starts, sources, places = kernels.group(choices, moe.experts)
        inner = kernels.expert_linear(x, self._gated, starts, sources, self._activation)
        return kernels.mix(kernels.expert_linear(inner, self._down, starts), places, routing_weights)
