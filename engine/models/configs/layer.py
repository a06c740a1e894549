"""A layer: a mixer and an MLP, with the norms around them."""

from typing import NamedTuple, Self

from infer.engine.models.configs.mixers import MixerConfig
from infer.engine.models.configs.mlps import MlpConfig
from infer.kernels.specs import Activation


class LayerStyle(NamedTuple):
    """What all of a family's layers have around their two parts. The defaults are Llama's."""

    zero_centred: bool = False  # a norm multiplies by 1 + its weight
    post_norms: bool = False  # a norm follows the mixer and the MLP too
    scaled: bool = False  # the layer ends by multiplying the residual stream by a learned number


class PerLayerInputsConfig(NamedTuple):
    """Gemma 4's per-layer embeddings: a token has a small input for each layer, which the layer gates and adds."""

    size: int  # of one input
    activation: Activation
    spare_rows: int  # that their table has beyond the vocabulary


class LayerKind(NamedTuple):
    mixer: MixerConfig
    mlp: MlpConfig

    def split(self, rank: int, ranks: int) -> Self:
        return self._replace(mixer=self.mixer.split(rank, ranks), mlp=self.mlp.split(rank, ranks))
