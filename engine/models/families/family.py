"""A family's entry: the keys of config.json that it reads, and the parts that its layers are made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from infer.engine.models.configs.layer import LayerStyle
from infer.engine.models.configs.mixers import MixerConfig
from infer.engine.models.configs.mlps import MlpConfig
from infer.engine.models.families.parts import attention, dense
from infer.engine.models.families.settings import REQUIRED, NotFused, Settings

_COMMON_DEFAULTS: Mapping[str, Any] = {
    "vocab_size": REQUIRED,
    "hidden_size": REQUIRED,
    "intermediate_size": REQUIRED,
    "num_hidden_layers": REQUIRED,
    "num_attention_heads": REQUIRED,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": REQUIRED,
    "original_max_position_embeddings": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "partial_rotary_factor": None,
}
# For these keys null is a value, such as no window or no cap. Elsewhere it means "unset".
_NULLABLE = {"sliding_window", "num_key_value_heads", "attn_logit_softcapping", "final_logit_softcapping"}


@dataclass(frozen=True)
class Family:
    """`defaults` has the keys that transformers' class for the family reads, with that class's defaults.

    Other keys are ignored, as transformers ignores them.
    """

    defaults: Mapping[str, Any]  # which extend or override the common ones
    mixer: Callable[[Settings, int], MixerConfig] = attention  # by layer
    mlp: Callable[[Settings, int], MlpConfig] = dense
    style: LayerStyle = LayerStyle()  # noqa: RUF009
    scaled_embedding: bool = False  # by the root of the hidden size

    def settings(self, raw: Mapping[str, Any]) -> Settings:
        if raw.get("use_bidirectional_attention") or raw.get("is_causal") is False:
            raise NotFused("its attention is bidirectional")
        if raw.get("per_layer_config"):
            raise NotFused("its layers have settings of their own")
        stated = {key: value for key, value in raw.items() if value is not None or key in _NULLABLE}
        defaults = {**_COMMON_DEFAULTS, **self.defaults}
        settings = Settings({key: stated.get(key, default) for key, default in defaults.items()})
        if missing := [key for key, value in settings.items() if value is REQUIRED]:
            raise KeyError(missing[0])
        return settings


class Wrapper(NamedTuple):
    """A vision-language model whose logits on text are just its text model's."""

    text_type: str  # unless its `text_config` names another

    def text_config(self, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        if not raw.get("text_config"):
            return raw
        text = {"model_type": self.text_type, **raw["text_config"]}
        if text.get("final_logit_softcapping"):
            raise NotFused("its text model caps the logits, and its wrapper does not")
        tied = raw.get("tie_word_embeddings") is not False or text.get("tie_word_embeddings")
        return text | {"tie_word_embeddings": tied}
