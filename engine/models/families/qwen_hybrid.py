"""Qwen3-Next, and Qwen3.5 and its successors: most layers are gated delta nets, and the rest have gated attention."""

from functools import partial
from typing import Any

from infer.engine.models.configs.layer import LayerStyle
from infer.engine.models.configs.mixers import DeltaNetConfig, MixerConfig
from infer.engine.models.configs.mlps import MlpConfig, SharedExpertConfig
from infer.engine.models.configs.span import Span
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import activation, attention, dense, experts
from infer.engine.models.families.qwen import is_sparse
from infer.engine.models.families.settings import NotFused, Settings

_HYBRID = {
    "head_dim": 256,
    "hidden_act": "silu",
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "attention_bias": False,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "output_gate_type": "silu",  # which transformers does not read
}
_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_QWEN_3_NEXT = _HYBRID | {
    **sizes(151_936, 2048, 5632, 48, 16, 2),
    **_EXPERTS,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN_3_5 = _HYBRID | sizes(248_320, 4096, 12_288, 32, 16, 4)
_QWEN_3_5_MOE = (
    _HYBRID | sizes(248_320, 2048, None, 40, 16, 2) | _EXPERTS | {"num_experts": 256, "num_experts_per_tok": 8}
)
_ONLY: dict[str, list[Any]] = {"attn_output_gate": [True], "output_gate_type": ["silu", "swish", "sigmoid"]}


def _mixer(settings: Settings, layer: int) -> MixerConfig:
    in_turn = "linear_attention" if (layer + 1) % settings.size("full_attention_interval") else "full_attention"
    layer_type = settings.listed("layer_types", layer) or in_turn
    if layer_type == "linear_attention":
        return _delta_net(settings)
    if layer_type != "full_attention":
        raise NotFused(f"it has layers of type {layer_type!r}")
    return attention(settings, layer, has_window=lambda *_: False, partial_rotary=True, head_norm=True, gated=True)


def _delta_net(settings: Settings) -> DeltaNetConfig:
    if activation(settings) != "silu":
        raise NotFused(f"its convolution's activation is {settings['hidden_act']!r}")
    keys, values = settings.size("linear_num_key_heads"), settings.size("linear_num_value_heads")
    if values % keys:
        raise ValueError(f"linear_num_key_heads is {keys}, which does not divide the {values} value heads")
    return DeltaNetConfig(
        Span.all(keys),
        Span.all(values),
        key_size=settings.size("linear_key_head_dim"),
        value_size=settings.size("linear_value_head_dim"),
        taps=settings.size("linear_conv_kernel_dim"),
        gate="sigmoid" if settings["output_gate_type"] == "sigmoid" else "silu",
    )


def _mlp(settings: Settings, layer: int) -> MlpConfig:
    if not is_sparse(settings, layer):
        return dense(settings, layer)
    if not settings["shared_expert_intermediate_size"]:
        return experts(settings, layer)
    shared = dense(settings, layer, settings.size("shared_expert_intermediate_size"))
    return SharedExpertConfig(experts(settings, layer), shared, gated=True)


_hybrid = partial(Family, mixer=_mixer, mlp=_mlp, style=LayerStyle(zero_centred=True), only=_ONLY)
QWEN_3_NEXT = _hybrid(_QWEN_3_NEXT)
QWEN_3_5 = _hybrid(_QWEN_3_5)
QWEN_3_5_MOE = _hybrid(_QWEN_3_5_MOE)
