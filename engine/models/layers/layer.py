"""Builds a layer from the parts that its configuration names. To add a part, list it here."""

from collections.abc import Callable
from typing import Any

from infer.engine.models.configs.layer import LayerKind, LayerStyle, PerLayerInputsConfig
from infer.engine.models.configs.mixers import AttentionConfig, DeltaNetConfig, LatentAttentionConfig
from infer.engine.models.configs.mlps import DenseBesideExpertsConfig, DenseConfig, ExpertsConfig, SharedExpertConfig
from infer.engine.models.layers.attention import Attention
from infer.engine.models.layers.delta_net import DeltaNet
from infer.engine.models.layers.dense import Dense
from infer.engine.models.layers.experts import DenseBesideExperts, Experts, SharedExpert
from infer.engine.models.layers.interface import Mixer, Mlp
from infer.engine.models.layers.latent_attention import LatentAttention
from infer.engine.models.layers.loader import Loader
from infer.engine.models.layers.per_layer_inputs import LayerEnding

MIXERS: dict[type, Callable[[Any, Loader, int], Mixer]] = {
    AttentionConfig: Attention,
    LatentAttentionConfig: LatentAttention,
    DeltaNetConfig: DeltaNet,
}
MLPS: dict[type, Callable[[Any, Loader], Mlp]] = {
    DenseConfig: Dense,
    ExpertsConfig: Experts,
    SharedExpertConfig: SharedExpert,
    DenseBesideExpertsConfig: DenseBesideExperts,
}


class Layer:
    def __init__(
        self,
        kind: LayerKind,
        style: LayerStyle,
        per_layer_inputs: PerLayerInputsConfig | None,
        stack: Loader,
        number: int,
        cache: int,
    ) -> None:
        """`cache` is the mixer's place among the step's caches, or among its states."""
        load = stack.at(str(number))
        self.before_mixer = load.norm("input_layernorm")
        self.mixer = MIXERS[type(kind.mixer)](kind.mixer, load, cache)
        self.after_mixer = load.norm("post_attention_layernorm") if style.post_norms else None
        self.before_mlp = load.norm("pre_feedforward_layernorm" if style.post_norms else "post_attention_layernorm")
        self.mlp = MLPS[type(kind.mlp)](kind.mlp, load)
        self.after_mlp = load.norm("post_feedforward_layernorm") if style.post_norms else None
        self.ending = LayerEnding(per_layer_inputs, load, number) if style.scaled else None
