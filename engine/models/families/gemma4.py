"""Gemma 4. Its small sizes have per-layer inputs and share keys and values, and 26B-A4B has experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from infer.engine.models.configs.layer import LayerStyle, PerLayerInputsConfig
from infer.engine.models.configs.mixers import AttentionConfig
from infer.engine.models.configs.mlps import DenseBesideExpertsConfig, MlpConfig
from infer.engine.models.configs.rotary import LAYER_TYPES
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import activation, attention, dense, experts
from infer.engine.models.families.settings import NotFused, Settings

_FROM_GLOBAL_KEYS: Any = object()
_UNIFIED = sizes(262_144, 2304, 9216, 30, 8, 4) | {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 1024,
    "layer_types": None,
    "final_logit_softcapping": None,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "per_layer_config": _FROM_GLOBAL_KEYS,  # transformers saves it in place of those two
}
_GEMMA_4 = _UNIFIED | {
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
}


def _layer_type(settings: Settings, layer: int) -> str:
    """The last layer has full attention, whatever is listed."""
    listed = settings.listed("layer_types", layer) or LAYER_TYPES[bool((layer + 1) % 6)]
    return "full_attention" if layer == settings.size("num_hidden_layers") - 1 else listed


def _first_to_share(settings: Settings) -> int:
    return settings.size("num_hidden_layers") - int(settings["num_kv_shared_layers"])


def _own_settings(settings: Settings, layer: int) -> Mapping[str, Any]:
    """The layers with full attention have larger heads, and may have fewer KV heads."""
    if (listed := settings["per_layer_config"] or {}) is not _FROM_GLOBAL_KEYS:
        if not isinstance(listed, dict):
            raise ValueError("per_layer_config is not an object")
        own = next((dict(each) for number, each in listed.items() if int(number) == layer), {})
        if strange := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise NotFused(f"its layers have a {min(strange)} of their own")
        return own
    if _layer_type(settings, layer) != "full_attention":
        return {}
    fewer = settings["attention_k_eq_v"] and settings["num_global_key_value_heads"]
    return {"head_dim": settings["global_head_dim"], "num_key_value_heads": fewer or settings["num_key_value_heads"]}


def _attention(settings: Settings, layer: int) -> AttentionConfig:
    types = [_layer_type(settings, each) for each in range(settings.size("num_hidden_layers"))]
    own = Settings(settings, layer_types=types, **_own_settings(settings, layer))
    keys_as_values = bool(settings["attention_k_eq_v"]) and types[layer] == "full_attention"
    config = attention(
        own, layer, scale=1.0, head_norm=True, value_norm=True, keys_as_values=keys_as_values, kv_name=types[layer]
    )
    if layer < (first := _first_to_share(settings)):
        return config
    sources = [each for each in range(first) if types[each] == types[layer]]
    if not sources or _attention(settings, sources[-1]) != config:
        raise NotFused(f"its layer {layer} shares keys and values that no earlier layer has")
    return replace(config, shares_kv=True)


def _mlp(settings: Settings, layer: int) -> MlpConfig:
    doubled = settings["use_double_wide_mlp"] and layer >= _first_to_share(settings)
    own = dense(settings, layer, settings.size("intermediate_size") * (2 if doubled else 1))
    if not settings.get("enable_moe_block"):
        return own
    routed = experts(Settings(settings, num_experts_per_tok=settings.size("top_k_experts")), layer)
    return DenseBesideExpertsConfig(routed, own)


def _per_layer_inputs(settings: Settings) -> PerLayerInputsConfig | None:
    if not settings.get("hidden_size_per_layer_input"):
        return None
    if (spare_rows := settings.size("vocab_size_per_layer_input") - settings.size("vocab_size")) < 0:
        raise NotFused("some of its tokens have no per-layer inputs")
    return PerLayerInputsConfig(settings.size("hidden_size_per_layer_input"), activation(settings), spare_rows)


_gemma = partial(
    Family,
    mixer=_attention,
    mlp=_mlp,
    style=LayerStyle(post_norms=True, scaled=True),
    scaled_embedding=True,
    per_layer_inputs=_per_layer_inputs,
)
GEMMA_4 = _gemma(_GEMMA_4)
GEMMA_4_UNIFIED = _gemma(_UNIFIED)
