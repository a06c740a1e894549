"""Parses config.json into what the fused decoder needs to know, without importing transformers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import ModelConfig, common_fields
from infer.engine.models.families import COMMON_DEFAULTS, FAMILIES, REQUIRED, WRAPPERS, Family, Settings, is_rotated
from infer.engine.models.rotary_config import LAYER_TYPES, ROTARY_TYPES, Rotary, read_rotary
from infer.kernels.specs import AttentionSpec

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "gelu_tanh"),
}
# For these keys null is a value: no window, no cap, or as many KV heads as query heads. Elsewhere it means "unset".
_NULLABLE = {"sliding_window", "num_key_value_heads", "attn_logit_softcapping", "final_logit_softcapping"}


class NotFused(Refusal):
    """The fused decoder lacks something that this model needs. The message names it."""


class LayerKind(NamedTuple):
    window: int | None
    rotary: int | None  # an index into `DecoderConfig.rotaries`, or None for a layer without RoPE
    has_experts: bool


class ExpertsConfig(NamedTuple):
    experts: int
    chosen: int  # experts per token (top-k)
    intermediate: int
    normalised: bool  # whether the chosen experts' weights are rescaled to sum to 1


@dataclass(frozen=True)
class DecoderConfig(ModelConfig):
    """`intermediate` is the width of a dense MLP. That of an expert is in `experts`."""

    kinds: tuple[LayerKind, ...]  # one for each layer
    query_heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    attention_cap: float | None
    logit_cap: float | None
    rotaries: tuple[Rotary, ...]
    activation: Literal["silu", "gelu_tanh"]
    experts: ExpertsConfig | None
    norm_eps: float
    head_norm: bool
    gemma: bool  # see Family
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_head: bool

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def cached(self) -> tuple[AttentionSpec, ...]:
        sizes = self.query_heads, self.kv_heads, self.head_size
        return tuple(AttentionSpec(*sizes, kind.window, self.attention_cap) for kind in self.kinds)

    @property
    def longest_context(self) -> int:
        return _longest_context(self.rotaries, self.context)

    @property
    def parameters(self) -> int:
        """The active parameters of one token, without the embedding and the head."""
        experts, chosen, width, _ = self.experts or (0, 0, 0, False)
        mlps = (experts + 3 * chosen * width if kind.has_experts else 3 * self.intermediate for kind in self.kinds)
        return self.hidden * (self.layers * 2 * (self.query_heads + self.kv_heads) * self.head_size + sum(mlps))


def parse_config(raw: dict[str, Any], generation: dict[str, Any]) -> DecoderConfig:
    """`raw` must keep its nulls, since `"sliding_window": null` differs from a missing key."""
    family, settings = _settings(_text_model(raw))
    hidden = _size(settings, "hidden_size")
    heads = _size(settings, "num_attention_heads")
    context = _size(settings, "max_position_embeddings")
    kv_heads, head_size = _size(settings, "num_key_value_heads", heads), _size(settings, "head_dim", hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads is {kv_heads}, which does not divide the {heads} heads")
    activation = settings.get("hidden_act") or settings["hidden_activation"]
    if activation not in _ACTIVATIONS:
        raise NotFused(f"its activation is {activation!r}")
    experts = _experts(settings)
    kinds, rotaries = _layers(family, settings, head_size, context, bool(experts))
    return DecoderConfig(
        vocabulary=_size(settings, "vocab_size"),
        hidden=hidden,
        intermediate=_size(settings, "intermediate_size"),
        context=context,
        short_context=_short_context(rotaries),
        kinds=kinds,
        query_heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=(_positive(settings, "query_pre_attn_scalar") or head_size) ** -0.5,
        attention_cap=_positive(settings, "attn_logit_softcapping"),
        logit_cap=_positive(settings, "final_logit_softcapping"),
        rotaries=rotaries,
        activation=_ACTIVATIONS[activation],
        experts=experts,
        norm_eps=float(settings["rms_norm_eps"]),
        head_norm=family.head_norm,
        gemma=family.gemma,
        qkv_bias=family.qkv_bias or bool(settings.get("attention_bias")),
        out_bias=bool(settings.get("attention_bias")),
        mlp_bias=bool(settings.get("mlp_bias")),
        tied_head=bool(settings["tie_word_embeddings"]),
        **common_fields(raw, generation),
    )


def _text_model(raw: dict[str, Any]) -> dict[str, Any]:
    """Unwraps the configuration of a vision-language model's text decoder."""
    if raw.get("model_type") not in WRAPPERS or not raw.get("text_config"):
        return raw
    text = {"model_type": WRAPPERS[raw["model_type"]], **raw["text_config"]}
    if text.get("final_logit_softcapping"):
        raise NotFused("its text model caps the logits, and its wrapper does not")
    tied = raw.get("tie_word_embeddings") is not False or text.get("tie_word_embeddings")
    return text | {"tie_word_embeddings": tied}


def _settings(raw: dict[str, Any]) -> tuple[Family, Settings]:
    if (family := FAMILIES.get(raw.get("model_type", ""))) is None:
        raise NotFused(f"its type is {raw.get('model_type')!r}")
    if raw.get("use_bidirectional_attention") or raw.get("is_causal") is False:
        raise NotFused("its attention is bidirectional")
    if raw.get("per_layer_config"):
        raise NotFused("its layers have settings of their own")
    stated = {key: value for key, value in raw.items() if value is not None or key in _NULLABLE}
    settings = {key: stated.get(key, default) for key, default in {**COMMON_DEFAULTS, **family.defaults}.items()}
    if missing := [key for key, value in settings.items() if value is REQUIRED]:
        raise KeyError(missing[0])
    return family, settings | {"model_type": raw["model_type"]}


def _size(settings: Settings, key: str, otherwise: int = 0) -> int:
    size = otherwise if settings.get(key) is None else int(settings[key])
    if size < 1:
        raise ValueError(f"{key} is {size}")
    return size


def _positive(settings: Settings, key: str) -> float | None:
    if (value := settings.get(key)) is not None and not float(value) > 0:
        raise ValueError(f"{key} is {value}")
    return None if value is None else float(value)


def _experts(settings: Settings) -> ExpertsConfig | None:
    if not (count := int(settings.get("num_local_experts") or settings.get("num_experts", 0))):
        return None
    if (chosen := _size(settings, "num_experts_per_tok")) > count:
        raise ValueError(f"num_experts_per_tok is {chosen}, of {count} experts")
    width = _size(settings, "moe_intermediate_size", _size(settings, "intermediate_size"))
    return ExpertsConfig(count, chosen, width, bool(settings.get("norm_topk_prob", True)))


def _layer_types(family: Family, settings: Settings) -> list[str]:
    layers = range(_size(settings, "num_hidden_layers"))
    for key in ("layer_types", "no_rope_layers"):
        if len(settings.get(key) or layers) < len(layers):
            raise ValueError(f"{key} lists fewer than its {len(layers)} layers")
    types = settings.get("layer_types") or [LAYER_TYPES[family.has_window(settings, layer)] for layer in layers]
    if strange := set(types).difference(LAYER_TYPES):
        raise NotFused(f"it has layers of type {min(strange)!r}")
    return types[: len(layers)]


def _layers(
    family: Family, settings: Settings, head_size: int, context: int, experts: bool
) -> tuple[tuple[LayerKind, ...], tuple[Rotary, ...]]:
    types = _layer_types(family, settings)
    own = [
        _rotary(family, settings, layer_type, head_size) if is_rotated(settings, layer) else None
        for layer, layer_type in enumerate(types)
    ]
    rotaries = tuple(rotary for layer, rotary in enumerate(own) if rotary and rotary not in own[:layer])
    window = _window(settings, _longest_context(rotaries, context))
    kinds = (
        LayerKind(
            window if layer_type == "sliding_attention" else None,
            rotaries.index(rotary) if rotary else None,
            experts and _is_sparse(settings, layer),
        )
        for layer, (layer_type, rotary) in enumerate(zip(types, own, strict=True))
    )
    return tuple(kinds), rotaries


def _window(settings: Settings, longest: int) -> int | None:
    """None if no sequence can outgrow it. In SmolLM3, `use_sliding_window` only chooses the layers' types."""
    switched_on = settings.get("use_sliding_window", True) or "no_rope_layers" in settings
    window = _size(settings, "sliding_window", longest) if switched_on else longest
    return window if window < longest else None


def _is_sparse(settings: Settings, layer: int) -> bool:
    in_turn = (layer + 1) % _size(settings, "decoder_sparse_step", 1) == 0
    return in_turn and layer not in (settings.get("mlp_only_layers") or ())


def _rotary(family: Family, settings: Settings, layer_type: str, head_size: int) -> Rotary:
    rotary = read_rotary(settings, layer_type, head_size)
    if rotary.scaling not in ROTARY_TYPES:
        raise NotFused(f"its rotary scaling is {rotary.scaling!r}")
    fits = rotary.width == head_size or (family.partial_rotary and 0 < rotary.width < head_size)
    if rotary.width % 2 or not fits:
        raise NotFused(f"it rotates {rotary.width} of a head's {head_size} elements")
    return rotary


def _longest_context(rotaries: tuple[Rotary, ...], context: int) -> int:
    return min((rotary.longest_context for rotary in rotaries), default=context)


def _short_context(rotaries: tuple[Rotary, ...]) -> int | None:
    limits = {rotary.trained for rotary in rotaries if rotary.scaling == "longrope" and rotary.trained < rotary.context}
    if len(limits) > 1:
        raise NotFused("its layers change to longrope's long factors at different lengths")
    return min(limits, default=None)
