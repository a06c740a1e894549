"""Reads a model's configuration, and so chooses the code that will run it, or refuses it."""

from pathlib import Path
from typing import Any

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import ModelConfig, read_json
from infer.engine.models.decoder_config import parse_config
from infer.engine.models.families.settings import NotFused
from infer.engine.models.hf.config import Code, HFConfig, Unsupported
from infer.engine.weights.quantization import read_quantization


def read_config(folder: Path, implementation: str = "auto", trust_remote_code: bool = False) -> ModelConfig:
    """`implementation` is auto, fused or transformers. Only the last imports transformers."""
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    stored = read_json(path)
    raw = {name: value for name, value in stored.items() if value is not None}
    generation = read_json(generation_path) if generation_path.exists() else {}
    read_quantization(folder)  # which may refuse it
    raw.pop("quantization_config", None)  # the model is handed floats
    code = Code(folder, trusted=trust_remote_code and bool(raw.get("auto_map")))
    try:
        if implementation == "fused" or (implementation == "auto" and not code.trusted):
            try:
                return parse_config(stored, generation)
            except NotFused as problem:
                if implementation == "fused":
                    raise Refusal(f"the fused decoder cannot run this model: {problem}. Drop --model-impl") from None
        return _probed(code, raw, generation)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Refusal(f"{path} has a missing or malformed field ({error}). Download the model again") from None


def _probed(code: Code, raw: dict[str, Any], generation: dict[str, Any]) -> HFConfig:
    from infer.engine.probe.launcher import model_spec_of

    try:
        return HFConfig.of(code, model_spec_of(code), raw, generation)
    except Unsupported as problem:
        advice = "If transformers has the family, drop --trust-remote-code. " if code.trusted else ""
        raise Refusal(f"this model is not supported: {problem}. {advice}See docs/models.md for what runs") from None
