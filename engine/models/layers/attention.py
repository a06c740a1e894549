"""Grouped-query attention over the paged KV cache."""

import torch
from torch import Tensor

from infer.engine.models.configs.mixers import AttentionConfig
from infer.engine.models.layers.interface import Step
from infer.engine.models.layers.loader import Linear, Loader
from infer.kernels.interface import HeadNorm


class Attention:
    def __init__(self, config: AttentionConfig, layer: Loader, cache: int) -> None:
        load, size = layer.at("self_attn"), config.head_size
        self._kernels, self._heads, self._scale, self._cache = load.kernels, config.spec, config.scale, cache
        self._rotation = load.rotations.add(config.rotary, size)
        weights = _projections(config, load, "weight", load.hidden)
        bias = torch.cat(_projections(config, load, "bias")) if config.qkv_bias else None
        self._qkv = Linear(load.kernels, torch.cat(weights), bias)
        self._head_norm = None
        if config.head_norm:
            self._head_norm = HeadNorm(torch.stack([load.gain(f"{of}_norm", size) for of in "qk"]), load.norm_eps)
        self._out = load.output("o_proj", config.query_heads.times(size), config.out_bias)

    def write(self, x: Tensor, step: Step) -> Tensor:
        heads, rotation, cache = self._heads, step.rotations[self._rotation], step.caches[self._cache]
        slots = step.slot_mappings[heads]
        return self._kernels.rotate_and_store(self._qkv(x), rotation, slots, cache, heads, self._head_norm)

    def read(self, queries: Tensor, x: Tensor, step: Step) -> Tensor:
        heads = self._heads
        attended = self._kernels.attention(queries, step.caches[self._cache], step.plans[heads], heads, self._scale)
        return self._out(attended)


def _projections(config: AttentionConfig, load: Loader, kind: str, *inputs: int) -> list[Tensor]:
    """The weights or the biases of the queries, keys and values. Phi-3 stores them joined."""
    rows = [heads.times(config.head_size) for heads in (config.query_heads, config.kv_heads, config.kv_heads)]
    if load.find("{}.weight", "q_proj", "qkv_proj") == "qkv_proj":
        return load.take_joined(f"qkv_proj.{kind}", rows, *inputs)
    return [load.take(f"{of}_proj.{kind}", span, *inputs) for of, span in zip("qkv", rows, strict=True)]
