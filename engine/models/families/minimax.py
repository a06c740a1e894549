"""MiniMax-M2: attention with a norm across all heads, and experts with sigmoid scores."""

from dataclasses import replace
from typing import Any

from infer.engine.models.configs.mixers import AttentionConfig
from infer.engine.models.configs.mlps import ExpertsConfig
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import attention, experts
from infer.engine.models.families.settings import NotFused, Settings

_M2 = sizes(200_064, 3072, 1536, 62, 48, 8) | {
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 196_608,
    "rope_theta": 5e6,
    "rotary_dim": None,
    "attn_type_list": None,
    "num_experts": 256,
    "num_local_experts": None,
    "num_experts_per_tok": 8,
}
_ONLY: dict[str, list[Any]] = {
    "use_qk_norm": [True],
    "qk_norm_type": ["per_layer"],
    "use_routing_bias": [True],
    "scoring_func": ["sigmoid"],
    "shared_intermediate_size": [0],
    "sliding_window": [],
}


def _attention(settings: Settings, layer: int) -> AttentionConfig:
    if settings.listed("attn_type_list", layer) not in (None, 1):
        raise NotFused("it has layers of lightning attention")
    if settings["rotary_dim"] is not None and settings["partial_rotary_factor"] is None:
        settings = Settings(settings, partial_rotary_factor=settings.size("rotary_dim") / settings.size("head_dim"))
    return attention(settings, layer, partial_rotary=True, joint_norm=True)


def _experts(settings: Settings, layer: int) -> ExpertsConfig:
    return replace(experts(settings, layer, scoring="sigmoid"), routing_bias=True)


MINIMAX_M2 = Family(_M2, _attention, _experts, only=_ONLY)
