"""Reads from config.json how a checkpoint is quantized, and refuses the formats that dequantize.py lacks."""

from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import read_json

METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "bitsandbytes", "metal")
_COMPRESSED_FORMATS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_PACKED_BITS = (2, 4, 8)


class Quantization(NamedTuple):
    method: str
    bits: tuple[int, ...] = ()  # the widths of the integers that are packed into words
    blocks: tuple[tuple[int, int], ...] = ()  # the declared block shapes: rows and columns that share a scale

    @property
    def notice(self) -> str:
        return (
            f"the checkpoint is quantized ({self.method}). It is dequantized as it loads, and then takes the memory "
            "and the time of an unquantized model"
        )


def read_quantization(folder: Path) -> Quantization | None:
    config = read_json(folder / "config.json")
    try:
        text = config.get("text_config") or {}
        if given := config.get("quantization_config") or text.get("quantization_config"):
            return _parsed(given)
        if given := config.get("compression_config"):
            return _compressed_tensors(given)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{folder / 'config.json'} has a malformed quantization_config ({error!r})") from None
    if config.get("quantization"):
        _refuse("MLX")
    if (folder / "hf_quant_config.json").exists():
        _refuse("modelopt")
    return None


def _parsed(given: dict[str, Any]) -> Quantization:
    method = str(given.get("quant_method") or "an unnamed method").lower()
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        return Quantization("bitsandbytes")
    if method not in METHODS:
        _refuse(method)
    if method == "compressed-tensors":
        return _compressed_tensors(given)
    if method == "metal":
        return Quantization(method, (int(given.get("bits", 4)),))
    if given.get("expert_dtype", "fp8") != "fp8":
        _refuse(f"{method} and {given['expert_dtype']} experts")
    rows, columns = given.get("weight_block_size") or (128, 128)
    return Quantization(method, blocks=((int(rows), int(columns)),))


def _compressed_tensors(given: dict[str, Any]) -> Quantization:
    if given.get("transform_config"):
        _refuse("compressed-tensors and transforms of the activations")
    bits, blocks = [], []
    formats = [given.get("format"), (given.get("sparsity_config") or {}).get("format")]
    for group in (given.get("config_groups") or {}).values():
        formats.append(stored_as := group.get("format") or given.get("format"))
        weights = group.get("weights") or {}
        if stored_as in ("pack-quantized", "mixed-precision") and weights.get("type", "int") == "int":
            bits.append(int(weights["num_bits"]))
        if block := weights.get("block_structure") or (weights.get("group_size") and (1, weights["group_size"])):
            rows, columns = block.split("x") if isinstance(block, str) else block
            blocks.append((int(rows), int(columns)))
    for name in formats:
        if name and name not in _COMPRESSED_FORMATS:
            _refuse(f"compressed-tensors in the format {name}")
    if odd := set(bits) - set(_PACKED_BITS):
        _refuse(f"compressed-tensors at {min(odd)} bits")
    return Quantization("compressed-tensors", tuple(bits), tuple(block for block in blocks if min(block) > 0))


def _refuse(how: str) -> NoReturn:
    raise Refusal(
        f"this model is not supported: it is quantized with {how}. Use the unquantized model, or a checkpoint in "
        "FP8, MXFP4, compressed-tensors or bitsandbytes"
    )
