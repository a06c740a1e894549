"""The mixers: the half of a layer that lets a token see earlier ones. Ranks split them by heads."""

from dataclasses import dataclass, replace
from typing import Self

from infer.engine.core.matrices import Matrix, inside, matrix
from infer.engine.core.wording import plural
from infer.engine.models.configs.rotary import Rotary
from infer.engine.models.configs.span import Span, can_split_heads
from infer.kernels.specs import Activation, AttentionSpec, CacheType, DeltaSpec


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
    value_norm: bool = False  # each value head is normalised too, with no weights
    joint_norm: bool = False  # an RMSNorm of all of a token's query heads as one, and another of its key heads
    gated: bool = False  # the result is multiplied by a sigmoid of another projection
    sinks: bool = False
    keys_as_values: bool = False  # the values are projected by the keys' matrix
    kv_name: str = ""  # by which later layers may ask for its keys and values
    shares_kv: bool = False  # it has none of its own, and reads those of the last layer with its `kv_name`
    cache_type: CacheType | None = None

    @property
    def spec(self) -> AttentionSpec:
        sizes = self.query_heads.length, self.kv_heads.length, self.head_size
        return AttentionSpec(*sizes, self.window, self.soft_cap, cache_type=self.cache_type)

    @property
    def widest(self) -> int:
        return (self.query_heads.length + (0 if self.shares_kv else 2 * self.kv_heads.length)) * self.head_size

    def matrices(self, hidden: int) -> list[Matrix]:
        queries, kv = (heads.length * self.head_size for heads in (self.query_heads, self.kv_heads))
        own = [matrix("q_proj", (1 + self.gated) * queries, hidden), matrix("o_proj", hidden, queries)]
        if not self.shares_kv:
            own += [matrix(name, kv, hidden) for name in ("k_proj", "k_proj" if self.keys_as_values else "v_proj")]
        return inside(["self_attn"], own)

    def describe_heads(self) -> str:
        return f"{self.query_heads.whole} query heads and {plural(self.kv_heads.whole, 'KV head')}"

    def can_split(self, ranks: int) -> bool:
        return can_split_heads(self.query_heads, self.kv_heads, ranks)

    def split(self, rank: int, ranks: int) -> Self:
        queries, kv = (heads.split_heads(rank, ranks) for heads in (self.query_heads, self.kv_heads))
        return replace(self, query_heads=queries, kv_heads=kv)


@dataclass(frozen=True)
class LatentAttentionConfig:
    """DeepSeek's multi-head latent attention (MLA). Every rank holds the whole latents."""

    heads: Span
    query_rank: int | None  # of the queries' own latent, if they have one
    rank: int  # the size of the latent that keys and values are projected from
    plain_size: int  # of the part of a query or key head that has no RoPE
    value_size: int
    scale: float
    rotary: Rotary  # its width is the size of the other part, of which all heads share one key
    interleaved: bool  # the checkpoint pairs neighbouring elements for RoPE
    bias: bool
    cache_type: CacheType | None = None

    @property
    def spec(self) -> AttentionSpec:
        size = self.rotary.width + self.rank
        return AttentionSpec(self.heads.length, 1, size, latent=self.rank, cache_type=self.cache_type)

    @property
    def widest(self) -> int:
        return (self.heads.length + 1) * self.spec.size

    def matrices(self, hidden: int) -> list[Matrix]:
        heads, rank = self.heads.length, self.query_rank
        own = [
            matrix("q_b_proj" if rank else "q_proj", heads * (self.plain_size + self.rotary.width), rank or hidden),
            matrix("kv_a_proj_with_mqa", self.spec.size, hidden),
            matrix("kv_b_proj", heads * (self.plain_size + self.value_size), self.rank, "floats"),
            matrix("o_proj", hidden, heads * self.value_size),
        ]
        return inside(["self_attn"], [matrix("q_a_proj", rank, hidden), *own] if rank else own)

    def describe_heads(self) -> str:
        return f"{self.heads.whole} query heads"

    def can_split(self, ranks: int) -> bool:
        return not self.heads.whole % ranks

    def split(self, rank: int, ranks: int) -> Self:
        return replace(self, heads=self.heads.split_heads(rank, ranks))


@dataclass(frozen=True)
class DeltaNetConfig:
    """A gated delta net: linear attention, which keeps a state of fixed size in place of keys and values."""

    key_heads: Span
    value_heads: Span
    key_size: int
    value_size: int
    taps: int  # of its convolution
    gate: Activation  # of its result

    rotary = None

    @property
    def spec(self) -> DeltaSpec:
        return DeltaSpec(self.key_heads.length, self.value_heads.length, self.key_size, self.value_size, self.taps)

    @property
    def widest(self) -> int:
        """The channels, and each value head's decay and strength."""
        return self.spec.channels + 2 * self.value_heads.length

    def matrices(self, hidden: int) -> list[Matrix]:
        values = self.value_heads.length * self.value_size
        own = [
            Matrix(("in_proj_qkv", "in_proj_qkvz"), self.spec.channels, hidden),
            Matrix(("in_proj_z", "in_proj_qkvz"), values, hidden),
            Matrix(("in_proj_a", "in_proj_ba"), 2 * self.value_heads.length, hidden, "floats"),
            matrix("out_proj", hidden, values),
        ]
        return inside(["linear_attn"], own)

    def describe_heads(self) -> str:
        return f"{self.value_heads.whole} value heads and {self.key_heads.whole} key heads of linear attention"

    def can_split(self, ranks: int) -> bool:
        return can_split_heads(self.value_heads, self.key_heads, ranks)

    def split(self, rank: int, ranks: int) -> Self:
        keys, values = (heads.split_heads(rank, ranks) for heads in (self.key_heads, self.value_heads))
        return replace(self, key_heads=keys, value_heads=values)


MixerConfig = AttentionConfig | LatentAttentionConfig | DeltaNetConfig


def writes_to_cache(mixer: MixerConfig) -> bool:
    return not (isinstance(mixer, AttentionConfig) and mixer.shares_kv)
