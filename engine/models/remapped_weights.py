"""Serves a checkpoint's tensors under Llama's and Qwen's names, one projection each, however its family stores them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from infer.engine.models.decoder_config import DecoderConfig
from infer.engine.weights.loader import Tensors
from infer.engine.weights.safetensors import Part

_MIXTRALS = {"gate": "w1", "up": "w3", "down": "w2"}


class _Place(NamedTuple):
    """A projection's outputs are so many rows from `first` on, in a stored matrix or in one of a stack of them."""

    name: str
    rows: int | None = None  # of the stored matrix, if it holds others too
    first: int = 0
    expert: int | None = None


class RemappedWeights:
    def __init__(self, stored: Tensors, config: DecoderConfig) -> None:
        self._stored = stored
        self._config = config

    def __contains__(self, name: str) -> bool:
        return any(place.name in self._stored for place in self._places(name, 0))

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        outputs, *inputs = shape
        place = next((place for place in self._places(name, outputs) if place.name in self._stored), _Place(name))
        if place.rows is None:
            return self._stored.take(place.name, *shape, part=part)
        first, stop, step = (part[0] if part else slice(None)).indices(outputs)
        part = slice(place.first + first, place.first + stop, step), *part[1:]
        if place.expert is None or not self._config.experts:
            return self._stored.take(place.name, place.rows, *inputs, part=part)
        part = slice(place.expert, place.expert + 1), *part
        return self._stored.take(place.name, self._config.experts.experts, place.rows, *inputs, part=part)[0]

    def _places(self, name: str, outputs: int) -> Iterator[_Place]:
        yield _Place(name)
        if found := re.fullmatch(r"(.+)\.([qkv])_proj\.weight", name):
            query, kv = (heads * self._config.head_size for heads in (self._config.query_heads, self._config.kv_heads))
            yield _Place(f"{found[1]}.qkv_proj.weight", query + 2 * kv, {"q": 0, "k": query, "v": query + kv}[found[2]])
        elif found := re.fullmatch(r"(.+)\.mlp\.(gate|up)_proj\.weight", name):
            yield _Place(f"{found[1]}.mlp.gate_up_proj.weight", 2 * outputs, outputs * (found[2] == "up"))
        elif found := re.fullmatch(r"(.+)\.mlp\.gate\.weight", name):
            yield _Place(f"{found[1]}.block_sparse_moe.gate.weight")
        elif found := re.fullmatch(r"(.+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight", name):
            layer, expert, part = found.groups()
            stack, rows = ("down_proj", outputs) if part == "down" else ("gate_up_proj", 2 * outputs)
            for block in ("mlp", "block_sparse_moe"):
                yield _Place(f"{layer}.{block}.experts.{expert}.{_MIXTRALS[part]}.weight")
                yield _Place(f"{layer}.{block}.experts.{stack}", rows, outputs * (part == "up"), int(expert))
