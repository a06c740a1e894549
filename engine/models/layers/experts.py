"""Mixtures of experts: top-k routing, a grouped matmul over the tokens sorted by expert, and a weighted sum."""

from torch import Tensor

from infer.engine.models.configs.mlps import ExpertsConfig
from infer.engine.models.layers.expert_weights import ExpertWeights
from infer.engine.models.layers.loader import Loader


class Experts:
    def __init__(self, config: ExpertsConfig, layer: Loader) -> None:
        load = layer.at(layer.find("{}.gate.weight", "mlp", "block_sparse_moe"))
        kernels, stored, numbers = load.kernels, ExpertWeights(config, load.at("experts")), range(config.experts)
        self._kernels, self._config, self._all_reduce = kernels, config, load.all_reduce
        self._router = load.linear("gate", config.experts)
        self._gated = kernels.pack_experts((kernels.pack_gated(*stored.gated(n)) for n in numbers), config.experts)
        self._down = kernels.pack_experts((kernels.pack(stored.down(n)) for n in numbers), config.experts)

    def __call__(self, x: Tensor) -> Tensor:
        kernels, config = self._kernels, self._config
        choices, weights = kernels.route(self._router(x), config.routing)
        starts, sources, places = kernels.group(choices, config.experts)
        inner = kernels.expert_linear(x, self._gated, starts, sources, config.activation)
        mixed = kernels.mix(kernels.expert_linear(inner, self._down, starts), places, weights)
        return self._all_reduce(mixed) if self._all_reduce else mixed
