"""Qwen2 and Qwen3, dense and with experts, and the text models of their vision-language relatives."""

from functools import partial

from infer.engine.models.configs.mlps import MlpConfig
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import attention, dense, expert_count, experts
from infer.engine.models.families.settings import Settings

_QWEN = {"max_position_embeddings": 32_768, "hidden_act": "silu", "use_sliding_window": False, "sliding_window": 4096}
_DENSE = _QWEN | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None}
_QWEN_3 = _DENSE | {"head_dim": 128, "attention_bias": False}
_QWEN_3_MOE = _QWEN | {
    "num_key_value_heads": 4,
    "attention_bias": False,
    "num_experts": 128,
    "num_local_experts": None,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN_2_VL = (
    _DENSE
    | sizes(152_064, 8192, 29_568, 80, 64, 8)
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
)
_VL = {"max_position_embeddings": 128_000, "hidden_act": "silu", "rope_theta": 500_000.0, "attention_bias": False}
_QWEN_3_VL = _VL | sizes(151_936, 4096, 22_016, 32, 32, 32) | {"head_dim": 128}
_QWEN_3_VL_MOE = _VL | {
    **sizes(151_936, 2048, 5632, 24, 16, 16),
    "tie_word_embeddings": True,
    "num_experts": 60,
    "num_local_experts": None,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def _in_later_layers(settings: Settings, layer: int) -> bool:
    return bool(layer >= settings["max_window_layers"])


def is_sparse(settings: Settings, layer: int) -> bool:
    in_turn = (layer + 1) % settings.size("decoder_sparse_step", 1) == 0
    return in_turn and expert_count(settings) > 0 and layer not in (settings.get("mlp_only_layers") or ())


def _experts_or_dense(settings: Settings, layer: int) -> MlpConfig:
    return experts(settings, layer) if is_sparse(settings, layer) else dense(settings, layer)


QWEN_2 = Family(_DENSE, partial(attention, has_window=_in_later_layers, qkv_bias=True))
QWEN_3 = Family(_QWEN_3, partial(attention, has_window=_in_later_layers, head_norm=True))
QWEN_3_MOE = Family(_QWEN_3_MOE, partial(attention, head_norm=True), _experts_or_dense)

# Their multimodal RoPE (M-RoPE) gives a token three positions. For text the three are equal, which is plain RoPE.
QWEN_2_VL = Family(
    _QWEN_2_VL, partial(attention, has_window=_in_later_layers, qkv_bias=True, old_rotary_names={"mrope": "default"})
)
QWEN_3_VL = Family(_QWEN_3_VL, partial(attention, head_norm=True))
QWEN_3_VL_MOE = Family(_QWEN_3_VL_MOE, partial(attention, head_norm=True), _experts_or_dense)
