"""Reads a layer's parts from the keys that many families share. A family's entry chooses among these, or adds one."""

from collections.abc import Callable, Mapping
from typing import Any

from infer.engine.models.configs.mixers import AttentionConfig
from infer.engine.models.configs.mlps import DenseConfig, ExpertsConfig
from infer.engine.models.configs.rotary import LAYER_TYPES, ROTARY_TYPES, Rotary, read_rotary
from infer.engine.models.configs.span import Span
from infer.engine.models.families.settings import NotFused, Settings
from infer.kernels.specs import Activation, Routing

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "gelu_tanh"),
}


def always(settings: Settings, layer: int) -> bool:
    return True


def alternating(settings: Settings, layer: int) -> bool:
    return bool((layer + 1) % settings.size("sliding_window_pattern", 2))


def attention(
    settings: Settings,
    layer: int,
    *,
    has_window: Callable[[Settings, int], bool] = always,
    partial_rotary: bool = False,
    old_rotary_names: Mapping[str, str] = {},
    **options: Any,
) -> AttentionConfig:
    """`has_window` counts unless config.json has `layer_types`. The options are fields of `AttentionConfig`."""
    heads = settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads is {kv_heads}, which does not divide the {heads} heads")
    head_size = settings.size("head_dim", settings.size("hidden_size") // heads)
    layer_type = settings.listed("layer_types", layer) or LAYER_TYPES[has_window(settings, layer)]
    if layer_type not in LAYER_TYPES:
        raise NotFused(f"it has layers of type {layer_type!r}")
    slides = layer_type == "sliding_attention" and settings.get("use_sliding_window", True)
    usual: dict[str, Any] = {
        "scale": (settings.positive("query_pre_attn_scalar") or head_size) ** -0.5,
        "rotary": rotary(settings, layer_type, head_size, partial_rotary, old_rotary_names),
        "window": settings.size("sliding_window") if slides and settings.get("sliding_window") is not None else None,
        "soft_cap": settings.positive("attn_logit_softcapping"),
        **dict.fromkeys(("qkv_bias", "out_bias"), bool(settings.get("attention_bias"))),
    }
    return AttentionConfig(Span.all(heads), Span.all(kv_heads), head_size, **usual | options)


def rotary(
    settings: Settings, layer_type: str, head_size: int, partial: bool = False, old_names: Mapping[str, str] = {}
) -> Rotary:
    """`partial` is whether the family honours `partial_rotary_factor`."""
    found = read_rotary(settings, layer_type, head_size, old_names)
    if found.scaling not in ROTARY_TYPES:
        raise NotFused(f"its rotary scaling is {found.scaling!r}")
    if found.width % 2 or not (found.width == head_size or (partial and 0 < found.width < head_size)):
        raise NotFused(f"it rotates {found.width} of a head's {head_size} elements")
    return found


def activation(settings: Settings) -> Activation:
    if (name := settings.get("hidden_act") or settings["hidden_activation"]) not in _ACTIVATIONS:
        raise NotFused(f"its activation is {name!r}")
    return _ACTIVATIONS[name]


def dense(settings: Settings, layer: int, units: int | None = None) -> DenseConfig:
    units = units or settings.size("intermediate_size")
    return DenseConfig(Span.all(units), activation(settings), bool(settings.get("mlp_bias")))


def expert_count(settings: Settings) -> int:
    """A family's entry gives a default to its own key, and None to the aliases that transformers also takes."""
    return int(
        settings.get("num_local_experts") or settings.get("num_experts") or settings.get("n_routed_experts") or 0
    )


def experts(settings: Settings, layer: int, **routing: Any) -> ExpertsConfig:
    """The options are fields of `Routing`."""
    count, chosen = expert_count(settings), settings.size("num_experts_per_tok")
    if chosen > count:
        raise ValueError(f"num_experts_per_tok is {chosen}, of {count} experts")
    units = settings.size("moe_intermediate_size" if "moe_intermediate_size" in settings else "intermediate_size")
    normalised = bool(settings.get("norm_topk_prob", True))
    return ExpertsConfig(count, Span.all(units), activation(settings), Routing(chosen, normalised, **routing))
