"""Lists the shapes and features with which a fused decoder calls the kernels, for the self-check and for tuning."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from infer.engine.models.configs.mixers import AttentionConfig, MixerConfig
from infer.engine.models.configs.mlps import DenseConfig, ExpertsConfig, MlpConfig
from infer.engine.models.decoder_config import DecoderConfig
from infer.kernels.checks import ExpertShape, RotaryShape, Shapes

_Calls = Iterator[tuple[str, Any]]
"""Each is a field of `Shapes`, with its value or one of its values."""

_SINGLE = ("activation", "experts")


def decoder_shapes(config: DecoderConfig) -> Shapes:
    found: dict[str, dict[Any, None]] = defaultdict(dict)
    for mixer, mlp in dict.fromkeys(config.kinds):
        for field, value in (*_of_mixer(mixer), *_of_mlp(mlp)):
            found[field][value] = None
    fields: dict[str, Any] = {name: next(iter(each)) if name in _SINGLE else (*each,) for name, each in found.items()}
    intermediate, *others = fields.pop("mlps", None) or [fields["experts"].intermediate]
    sizes = config.hidden, intermediate, config.vocabulary
    return Shapes(fields.pop("heads"), *sizes, mlps=tuple(others), logit_cap=config.logit_cap, **fields)


def _of_mixer(mixer: MixerConfig) -> _Calls:
    match mixer:
        case AttentionConfig(spec=heads, rotary=rotary):
            yield "heads", heads
            yield "rotaries", RotaryShape(heads, rotary.width if rotary else heads.size, mixer.head_norm)


def _of_mlp(mlp: MlpConfig) -> _Calls:
    match mlp:
        case DenseConfig():
            yield "activation", mlp.activation
            yield "mlps", mlp.units.length
        case ExpertsConfig():
            yield "activation", mlp.activation
            yield "experts", ExpertShape(mlp.experts, mlp.routing, mlp.units.length)
