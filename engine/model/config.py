"""Reads a model's config.json and generation_config.json, without importing transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.engine.errors import Refusal

FAMILIES = ("llama",)
ROTARY_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_GENERATION_FIELDS = {
    "max_new_tokens": "max_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
}


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_eps: float
    rotary: dict[str, Any]  # transformers' rope_parameters
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    dtype: str
    eos_tokens: frozenset[int]
    generation_defaults: dict[str, Any]  # under the names of the sampling settings

    @property
    def parameters(self) -> int:
        """Those that every token is multiplied by."""
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * self.intermediate)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path}: {error}. Is this a complete model in Hugging Face's format?") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold a JSON object. Is this a model in Hugging Face's format?")
    return content


def read_config(folder: Path) -> ModelConfig:
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    raw = {name: value for name, value in read_json(path).items() if value is not None}
    try:
        return parse_config(raw, read_json(generation_path) if generation_path.exists() else {})
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Refusal(f"{path} has a missing or malformed field ({error}). Download the model again") from None


def parse_config(raw: dict[str, Any], generation: dict[str, Any]) -> ModelConfig:
    rotary = {
        "rope_theta": raw.get("rope_theta", 10000.0),
        **raw.get("rope_scaling", raw.get("rope_parameters", {})),
    }
    rotary.setdefault("rope_type", rotary.get("type", "default"))
    _refuse_unsupported(raw, rotary)
    return ModelConfig(
        vocabulary=int(raw["vocab_size"]),
        hidden=int(raw["hidden_size"]),
        intermediate=int(raw["intermediate_size"]),
        layers=int(raw["num_hidden_layers"]),
        query_heads=int(raw["num_attention_heads"]),
        kv_heads=int(raw.get("num_key_value_heads", raw["num_attention_heads"])),
        head_size=int(raw.get("head_dim", raw["hidden_size"] // raw["num_attention_heads"])),
        context=int(raw.get("max_position_embeddings", 2048)),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rotary=rotary,
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        tied_head=bool(raw.get("tie_word_embeddings")),
        dtype=str(raw.get("dtype", raw.get("torch_dtype", "float32"))),
        eos_tokens=_token_set(raw.get("eos_token_id")) | _token_set(generation.get("eos_token_id")),
        generation_defaults=_generation_defaults(generation),
    )


def _refuse_unsupported(raw: dict[str, Any], rotary: dict[str, Any]) -> None:
    if raw.get("model_type") not in FAMILIES:
        problem = f"its type is {raw.get('model_type')!r}"
    elif "quantization_config" in raw:
        problem = "it is quantized"
    elif raw.get("hidden_act", "silu") not in ("silu", "swish"):
        problem = f"its activation is {raw['hidden_act']!r}"
    elif rotary["rope_type"] not in ROTARY_TYPES:
        problem = f"its rotary scaling is {rotary['rope_type']!r}"
    elif rotary.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1:
        problem = "it rotates only part of each head"
    else:
        return
    raise Refusal(
        f"this model is not supported: {problem}. Choose an unquantized model of the Llama family, such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )


def _token_set(value: Any) -> frozenset[int]:
    return frozenset() if value is None else frozenset(map(int, value if isinstance(value, list) else [value]))


def _generation_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {ours: generation[name] for name, ours in _GENERATION_FIELDS.items() if generation.get(name) is not None}
    if generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    elif generation.get("do_sample") is False:
        defaults.pop("temperature", None)
    return defaults
