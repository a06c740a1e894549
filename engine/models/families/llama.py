"""Llama and its near relatives: Mistral, Mixtral, Phi-3 and SmolLM3."""

from dataclasses import replace
from functools import partial

from infer.engine.models.configs.mixers import AttentionConfig
from infer.engine.models.families.family import Family
from infer.engine.models.families.parts import attention, experts
from infer.engine.models.families.settings import Settings

_LLAMA = {"max_position_embeddings": 2048, "hidden_act": "silu"}
_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts": 8,
    "num_local_experts": None,
    "num_experts_per_tok": 2,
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


def _smollm_attention(settings: Settings, layer: int) -> AttentionConfig:
    """Some layers have no RoPE. `use_sliding_window` gives those a window, and does not overrule `layer_types`."""
    listed = settings.listed("no_rope_layers", layer)  # despite the name, 1 means that the layer has RoPE
    rotated = (layer + 1) % settings.size("no_rope_layer_interval") if listed is None else listed
    slides = bool(settings["use_sliding_window"]) and not rotated
    config = attention(Settings(settings, use_sliding_window=True), layer, has_window=lambda *_: slides)
    return config if rotated else replace(config, rotary=None)


LLAMA = Family(_LLAMA | _BIASES)
MISTRAL = Family(_MISTRAL | {"sliding_window": 4096, "layer_types": None})
MIXTRAL = Family(_MIXTRAL, mlp=experts)
PHI_3 = Family(_PHI_3, partial(attention, partial_rotary=True, old_rotary_names={"su": "longrope", "yarn": "longrope"}))
SMOLLM_3 = Family(_SMOLLM_3, _smollm_attention)
