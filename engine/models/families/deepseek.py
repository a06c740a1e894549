"""DeepSeek-V2 and V3, whose design Kimi K2 has too: latent attention, and experts in groups beside a shared one."""

import math
from dataclasses import replace
from typing import Any, Literal

from infer.engine.models.configs.mixers import LatentAttentionConfig
from infer.engine.models.configs.mlps import MlpConfig, SharedExpertConfig
from infer.engine.models.configs.span import Span
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import dense, expert_count, experts, rotary
from infer.engine.models.families.settings import NotFused, Settings

LATENT: dict[str, Any] = {
    "attention_bias": False,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V2 = LATENT | {
    **sizes(102_400, 4096, 11_008, 32, 32, None),
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "mlp_bias": False,
    "first_k_dense_replace": 0,
    "n_routed_experts": 64,
    "num_experts": None,
    "n_shared_experts": 2,
    "num_experts_per_tok": None,
    "moe_intermediate_size": 1407,
    "routed_scaling_factor": 1.0,
    "topk_method": "greedy",
    "n_group": None,
    "topk_group": None,
}
V3_EXPERTS: dict[str, Any] = {
    "hidden_act": "silu",
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_local_experts": None,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}
_V3 = (
    LATENT
    | V3_EXPERTS
    | sizes(129_280, 7168, 18_432, 61, 128, None)
    | {"max_position_embeddings": 4096, "rope_interleave": True}
)
V3_ONLY: dict[str, list[Any]] = {"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]}
_V2_ONLY: dict[str, list[Any]] = {
    "scoring_func": ["softmax"],
    "topk_method": ["greedy", "group_limited_greedy"],
    "moe_layer_freq": [1],
}


def latent_attention(settings: Settings, layer: int) -> LatentAttentionConfig:
    rope = rotary(settings, "full_attention", settings.size("qk_rope_head_dim"))
    plain_size = settings.size("qk_nope_head_dim")
    scale = (plain_size + rope.width) ** -0.5
    if rope.scaling != "default" and (mscale := rope.parameters.get("mscale_all_dim")):
        # YaRN sharpens attention. The rotation table can do that only for the rotated part of a head.
        scale *= (1 + 0.1 * mscale * math.log(max(rope.parameters["factor"], 1))) ** 2
    return LatentAttentionConfig(
        Span.all(settings.size("num_attention_heads")),
        query_rank=None if settings["q_lora_rank"] is None else settings.size("q_lora_rank"),
        rank=settings.size("kv_lora_rank"),
        plain_size=plain_size,
        value_size=settings.size("v_head_dim"),
        scale=scale,
        rotary=rope,
        interleaved=bool(settings.get("rope_interleave", True)),
        bias=bool(settings["attention_bias"]),
    )


def grouped_experts(settings: Settings, layer: int, scoring: Literal["softmax", "sigmoid"] = "sigmoid") -> MlpConfig:
    """The first layers are dense. Sigmoid scores come with a bias."""
    listed = settings.listed("mlp_layer_types", layer)
    if listed != "sparse" if listed else layer < settings["first_k_dense_replace"]:
        return dense(settings, layer)
    groups, kept = _groups(settings, scoring)
    scale = settings.positive("routed_scaling_factor")
    routed = experts(settings, layer, scoring=scoring, groups=groups, kept_groups=kept, scale=scale)
    routed = replace(routed, routing_bias=scoring == "sigmoid", wide_logits=True)
    if not settings["n_shared_experts"]:
        return routed
    return SharedExpertConfig(routed, dense(settings, layer, routed.units.whole * settings.size("n_shared_experts")))


def _groups(settings: Settings, scoring: str) -> tuple[int, int]:
    """How many there are, and how many of them a token keeps."""
    if settings.get("topk_method") == "greedy":
        return 1, 1
    count, groups, kept = expert_count(settings), settings.size("n_group"), settings.size("topk_group")
    if count % groups or kept > groups:
        raise ValueError(f"n_group is {groups} and topk_group is {kept}, of {count} experts")
    if kept == groups:
        return 1, 1
    if kept * count // groups < settings.size("num_experts_per_tok") or (scoring == "sigmoid" and count == groups):
        raise NotFused("its groups have too few experts")
    return groups, kept


def _v2_mlp(settings: Settings, layer: int) -> MlpConfig:
    """transformers leaves its weights unnormalised, whatever `norm_topk_prob` says."""
    return grouped_experts(Settings(settings, norm_topk_prob=False), layer, "softmax")


DEEPSEEK_V2 = Family(_V2, latent_attention, _v2_mlp, only=_V2_ONLY)
DEEPSEEK_V3 = Family(_V3, latent_attention, grouped_experts, only=V3_ONLY)
