"""Gemma 2 and 3."""

from functools import partial

from infer.engine.models.configs.layer import LayerStyle
from infer.engine.models.families.family import Family
from infer.engine.models.families.parts import alternating, attention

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

_gemma = partial(Family, style=LayerStyle(zero_centred=True, post_norms=True), scaled_embedding=True)
GEMMA_2 = _gemma(_GEMMA_2, partial(attention, has_window=alternating))
GEMMA_3 = _gemma(_GEMMA_3, partial(attention, has_window=alternating, head_norm=True))
