"""GLM-4's mixtures. They have DeepSeek-V3's experts, and the lite one has its latent attention too."""

from infer.engine.models.configs.mixers import AttentionConfig
from infer.engine.models.configs.mlps import MlpConfig
from infer.engine.models.families.deepseek import LATENT, V3_EXPERTS, V3_ONLY, grouped_experts, latent_attention
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import attention
from infer.engine.models.families.settings import Settings

_GLM = V3_EXPERTS | {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_GROUPED_QUERY = _GLM | {
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "moe_intermediate_size": 1408,
    "routed_scaling_factor": 1.0,
}
_GLM_4_MOE = _GROUPED_QUERY | {
    **sizes(151_552, 4096, 10_944, 46, 96, 8),
    "max_position_embeddings": 131_072,
    "attention_bias": False,
    "use_qk_norm": False,
}
_GLM_4V_MOE = _GROUPED_QUERY | {
    **sizes(151_424, 4096, 10_944, 46, 96, 8),
    "max_position_embeddings": 65_536,
    "attention_bias": True,
}
_LITE = _GLM | {
    **LATENT,
    **sizes(154_880, 2048, 10_240, 47, 20, None),
    "max_position_embeddings": 202_752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_interleave": True,
    "mlp_layer_types": None,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
}


def _attention(settings: Settings, layer: int) -> AttentionConfig:
    return attention(settings, layer, partial_rotary=True, out_bias=False, head_norm=bool(settings.get("use_qk_norm")))


def _lite_mlp(settings: Settings, layer: int) -> MlpConfig:
    """Unless `mlp_layer_types` says otherwise, only its first layer is dense."""
    return grouped_experts(Settings(settings, first_k_dense_replace=1), layer)


GLM_4_MOE = Family(_GLM_4_MOE, _attention, grouped_experts, only=V3_ONLY)
GLM_4V_MOE = Family(_GLM_4V_MOE, _attention, grouped_experts, only=V3_ONLY | {"use_qk_norm": [False]})
GLM_4_MOE_LITE = Family(_LITE, latent_attention, _lite_mlp, only=V3_ONLY)
