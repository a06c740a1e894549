"""OpenAI's gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace
from functools import partial

from infer.engine.models.configs.mlps import ExpertsConfig
from infer.engine.models.families.family import Family, sizes
from infer.engine.models.families.parts import alternating, attention, experts
from infer.engine.models.families.settings import Settings
from infer.kernels.specs import ClampedSwiglu

_GPT_OSS = sizes(201_088, 2880, 2880, 36, 64, 8) | {
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": None,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "num_experts": 128,
    "num_local_experts": None,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}


def _experts(settings: Settings, layer: int) -> ExpertsConfig:
    """Its activation is its own, whatever `hidden_act` says."""
    plain = experts(Settings(settings, hidden_act="silu"), layer)
    swiglu = ClampedSwiglu(float(settings["swiglu_alpha"]), float(settings["swiglu_limit"]))
    return replace(plain, activation=swiglu, biases=True, interleaved=True)


GPT_OSS = Family(_GPT_OSS, partial(attention, has_window=alternating, sinks=True), _experts)
