"""The KV cache's memory: one pool of blocks, and each layer's view of it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from infer.engine.core.model_config import ModelConfig
from infer.engine.kv_cache.layout import CacheLayout
from infer.engine.models.interface import LayerCaches
from infer.kernels.interface import Kernels, LayerStates
from infer.kernels.specs import BLOCK_SIZE


class CacheMemory:
    """Every layer's view covers the whole pool, since any block may come to be of any group.

    The kernels know only blocks of BLOCK_SIZE positions. A group with a longer span sees each block as several.
    """

    def __init__(self, config: ModelConfig, kernels: Kernels[Any, Any]) -> None:
        self._cached, self._recurrent, self._kernels = config.cached, config.recurrent, kernels
        self._bytes_of = cache(lambda heads: kernels.new_cache(1, [heads]).nbytes)
        self.layout = CacheLayout.of(self._cached, self._recurrent, self._bytes_of)

    def new_blocks(self, count: int, *, host: bool = False) -> Tensor:
        """[count, ...]. With one group, the back end lays it out as it likes."""
        if len(self.layout.groups) == 1:
            return self._kernels.new_cache(count, self._cached, host=host)
        return self._kernels.new_pool(count, self.layout.block_bytes // self._kernels.dtype.itemsize, host=host)

    def views(self, pool: Tensor) -> LayerCaches:
        if len(self.layout.groups) == 1:
            return LayerCaches(self._kernels.layer_caches(pool, self._cached))
        by_window = {}
        for window, span in zip(self.layout.windows, self.layout.spans, strict=True):
            layers = [heads for heads in self._cached if heads.window == window]
            elements = sum(map(self._bytes_of, layers)) // pool.itemsize
            blocks = pool.view(len(pool) * span // BLOCK_SIZE, -1)[:, :elements]
            by_window[window] = iter(self._kernels.layer_caches(blocks, layers))
        states, floats, size = [], pool.view(torch.float32), self.layout.state_bytes // 4
        for layer, spec in enumerate(self._recurrent):
            column, place = divmod(layer, floats.shape[1] // size)
            states.append(LayerStates(floats[:, place * size : place * size + spec.state_size], column))
        return LayerCaches([next(by_window[heads.window]) for heads in self._cached], states)
