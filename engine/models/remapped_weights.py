"""Presents any family's checkpoint under Llama's and Qwen's tensor names, splitting fused and stacked matrices."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from infer.engine.models.decoder_config import DecoderConfig
from infer.engine.weights.loader import Tensors
from infer.engine.weights.safetensors import Part

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class _Location(NamedTuple):
    """Where a projection may be stored: as a whole tensor, or from row `first` on in a fused matrix."""

    name: str
    rows: int | None = None  # of the fused matrix, if it is one
    first: int = 0
    expert: int | None = None  # its index, if all the experts are stacked in one tensor


class RemappedWeights:
    def __init__(self, stored: Tensors, config: DecoderConfig) -> None:
        self._stored = stored
        self._config = config

    def __contains__(self, name: str) -> bool:
        return any(at.name in self._stored for at in self._candidates(name, 0))

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        outputs, *inputs = shape
        at = next((at for at in self._candidates(name, outputs) if at.name in self._stored), _Location(name))
        if at.rows is None:
            return self._stored.take(at.name, *shape, part=part)
        first, stop, step = (part[0] if part else slice(None)).indices(outputs)
        part = slice(at.first + first, at.first + stop, step), *part[1:]
        if at.expert is None or not self._config.experts:
            return self._stored.take(at.name, at.rows, *inputs, part=part)
        part = slice(at.expert, at.expert + 1), *part
        return self._stored.take(at.name, self._config.experts.experts, at.rows, *inputs, part=part)[0]

    def _candidates(self, name: str, outputs: int) -> Iterator[_Location]:
        yield _Location(name)
        if found := re.fullmatch(r"(.+)\.([qkv])_proj\.weight", name):
            query, kv = (heads * self._config.head_size for heads in (self._config.query_heads, self._config.kv_heads))
            first = {"q": 0, "k": query, "v": query + kv}[found[2]]
            yield _Location(f"{found[1]}.qkv_proj.weight", query + 2 * kv, first)
        elif found := re.fullmatch(r"(.+)\.mlp\.(gate|up)_proj\.weight", name):
            yield _Location(f"{found[1]}.mlp.gate_up_proj.weight", 2 * outputs, outputs * (found[2] == "up"))
        elif found := re.fullmatch(r"(.+)\.mlp\.gate\.weight", name):
            yield _Location(f"{found[1]}.block_sparse_moe.gate.weight")
        elif found := re.fullmatch(r"(.+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight", name):
            layer, expert, part = found.groups()
            stack, rows = ("down_proj", outputs) if part == "down" else ("gate_up_proj", 2 * outputs)
            for block in ("mlp", "block_sparse_moe"):
                yield _Location(f"{layer}.{block}.experts.{expert}.{_MIXTRAL_NAMES[part]}.weight")
                yield _Location(f"{layer}.{block}.experts.{stack}", rows, outputs * (part == "up"), int(expert))
