"""The model families that the fused decoder runs. To add one, add an entry to `FAMILIES`.

An entry lists the keys of config.json that transformers' class for the family reads, with that class's defaults, and
the ways in which its layers differ from Llama's. All other keys are ignored, as transformers ignores them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]

REQUIRED: Any = object()
"""In place of a default, for a key that config.json must have."""

COMMON_DEFAULTS: Settings = {
    "vocab_size": REQUIRED,
    "hidden_size": REQUIRED,
    "intermediate_size": REQUIRED,
    "num_hidden_layers": REQUIRED,
    "num_attention_heads": REQUIRED,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": REQUIRED,
    "original_max_position_embeddings": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "partial_rotary_factor": None,
}


def _always(settings: Settings, layer: int) -> bool:
    return True


def _after_max_window_layers(settings: Settings, layer: int) -> bool:
    return bool(layer >= settings["max_window_layers"])


def _alternating(settings: Settings, layer: int) -> bool:
    return bool((layer + 1) % settings.get("sliding_window_pattern", 2))


def _where_no_rope(settings: Settings, layer: int) -> bool:
    return bool(settings["use_sliding_window"]) and not is_rotated(settings, layer)


def is_rotated(settings: Settings, layer: int) -> bool:
    if listed := settings.get("no_rope_layers"):
        return bool(listed[layer])  # despite the name, 1 means that the layer has RoPE
    return "no_rope_layer_interval" not in settings or bool((layer + 1) % settings["no_rope_layer_interval"])


@dataclass(frozen=True)
class Family:
    defaults: Settings  # the keys that it reads, which extend or override COMMON_DEFAULTS
    has_window: Callable[[Settings, int], bool] = _always  # by layer, unless config.json has `layer_types`
    qkv_bias: bool = False  # it has one whatever `attention_bias` says
    head_norm: bool = False  # QK-norm: an RMSNorm of each query head and key head
    partial_rotary: bool = False  # it honours `partial_rotary_factor`
    gemma: bool = False  # norms follow attention and the MLP too, and multiply by 1 + weight; embeddings are scaled


_LLAMA = {"max_position_embeddings": 2048, "hidden_act": "silu"}
_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
_QWEN = _LLAMA | {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_DENSE_QWEN = _QWEN | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_GEMMA_2 = _GEMMA | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA_3 = _GEMMA | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "final_logit_softcapping": None,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000.0,
}
_PHI_3 = _LLAMA | {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_SMOLLM_3 = _LLAMA | {
    **_BIASES,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "rope_theta": 2e6,
    "no_rope_layers": None,
    "no_rope_layer_interval": 4,
    "use_sliding_window": False,
    "sliding_window": None,
    "layer_types": None,
}
_QWEN_3_MOE = _QWEN | {
    "num_key_value_heads": 4,
    "attention_bias": False,
    "num_experts": 128,
    "num_local_experts": None,  # an alias of num_experts
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts": 8,
    "num_local_experts": None,
    "num_experts_per_tok": 2,
}

FAMILIES = {
    "llama": Family(_LLAMA | _BIASES),
    "mistral": Family(_MISTRAL | {"sliding_window": 4096, "layer_types": None}),
    "mixtral": Family(_MIXTRAL),
    "qwen2": Family(_DENSE_QWEN, _after_max_window_layers, qkv_bias=True),
    "qwen3": Family(_DENSE_QWEN | {"head_dim": 128, "attention_bias": False}, _after_max_window_layers, head_norm=True),
    "qwen3_moe": Family(_QWEN_3_MOE, head_norm=True),
    "phi3": Family(_PHI_3, partial_rotary=True),
    "gemma2": Family(_GEMMA_2, _alternating, gemma=True),
    "gemma3_text": Family(_GEMMA_3, _alternating, head_norm=True, gemma=True),
    "smollm3": Family(_SMOLLM_3, _where_no_rope),
}

WRAPPERS = {"gemma3": "gemma3_text", "mistral3": "mistral"}
"""Vision-language models whose logits on text are just their text model's, mapped to that model's default type."""
