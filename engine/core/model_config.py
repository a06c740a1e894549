"""What every model's config.json and generation_config.json say, whichever code runs the model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.engine.core.errors import Refusal

INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = (
    *("config.json", "generation_config.json", INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"),
)

_GENERATION_FIELDS = {
    "max_new_tokens": "max_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
}
_OVERFLOWING_FLOAT16 = ("gemma2", "gemma3")  # how their values of model_type begin


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    intermediate: int  # the widest that a token's activations get within a layer
    context: int
    short_context: int | None  # under longrope, a longer sequence has other rotary frequencies at all its positions
    dtype: str
    overflows_float16: bool  # its activations do, whatever type its weights are stored as
    eos_tokens: frozenset[int]
    generation_defaults: dict[str, Any]  # under the names of the sampling settings

    @property
    def longest_context(self) -> int:
        """The longest that a job may ask for. A rotary scaling can reach past `context`."""
        return self.context

    @property
    def parameters(self) -> int:
        """Those that every token is multiplied by."""
        raise NotImplementedError

    @property
    def state_size(self) -> int:
        """The floats that its recurrent layers keep for each sequence."""
        return 0

    @property
    def recordable(self) -> bool:
        """Whether a pass through it asks the device for no value, so that a CUDA graph can capture it."""
        return True


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path}: {error}. Is this a complete model in Hugging Face's format?") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold a JSON object. Is this a model in Hugging Face's format?")
    return content


def common_fields(raw: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    """The fields of `ModelConfig` that all families spell alike. A vision wrapper may keep them in `text_config`."""
    text = raw.get("text_config") or {}
    stored = (part.get(name) for part in (raw, text) for name in ("dtype", "torch_dtype"))
    return {
        "dtype": str(next(filter(None, stored), "float32")),
        "overflows_float16": str((raw | text).get("model_type")).startswith(_OVERFLOWING_FLOAT16),
        "eos_tokens": frozenset().union(*(_token_set(part.get("eos_token_id")) for part in (raw, text, generation))),
        "generation_defaults": _generation_defaults(generation),
    }


def _token_set(value: Any) -> frozenset[int]:
    return frozenset() if value is None else frozenset(map(int, value if isinstance(value, list) else [value]))


def _generation_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {ours: generation[name] for name, ours in _GENERATION_FIELDS.items() if generation.get(name) is not None}
    if generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    elif generation.get("do_sample") is False:
        defaults.pop("temperature", None)
    return defaults
