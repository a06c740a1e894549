"""The mixers: the half of a layer that lets a token see earlier ones. Ranks split them by heads."""

from dataclasses import dataclass, replace
from typing import Self

from infer.engine.models.configs.rotary import Rotary
from infer.engine.models.configs.span import Span, can_split_heads
from infer.kernels.specs import AttentionSpec


@dataclass(frozen=True)
class AttentionConfig:
    """Grouped-query attention. The defaults are Llama's."""

    query_heads: Span
    kv_heads: Span
    head_size: int
    scale: float
    rotary: Rotary | None
    window: int | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: bool = False  # QK-norm: an RMSNorm of each query head and key head

    @property
    def spec(self) -> AttentionSpec:
        return AttentionSpec(self.query_heads.length, self.kv_heads.length, self.head_size, self.window, self.soft_cap)

    @property
    def widest(self) -> int:
        return (self.query_heads.length + 2 * self.kv_heads.length) * self.head_size

    def parameters(self, hidden: int) -> int:
        return 2 * (self.query_heads.length + self.kv_heads.length) * self.head_size * hidden

    def describe_heads(self) -> str:
        return f"{self.query_heads.whole} query heads and {self.kv_heads.whole} KV heads"

    def can_split(self, ranks: int) -> bool:
        return can_split_heads(self.query_heads, self.kv_heads, ranks)

    def split(self, rank: int, ranks: int) -> Self:
        queries, kv = (heads.split_heads(rank, ranks) for heads in (self.query_heads, self.kv_heads))
        return replace(self, query_heads=queries, kv_heads=kv)


MixerConfig = AttentionConfig
