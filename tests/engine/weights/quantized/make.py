"""Writes samples.safetensors: a small matrix in each format, and what the format's own library makes of it.

It needs two packages that the tests do not. This gives the same tensors again, though the header's order varies:

    pip install compressed-tensors==0.21.0 bitsandbytes==0.50.2 && python tests/engine/weights/quantized/make.py
"""

import json
from pathlib import Path

import torch
from bitsandbytes import functional
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

WEIGHT = torch.randn(12, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
GROUPS = {"strategy": "group", "group_size": 16}
COMPRESSED = {
    "fp8-tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8-channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8-block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [8, 32]}),
    "int8-channel": ("int-quantized", {"strategy": "channel"}),
    "int8-asymmetric": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "int8-packed": ("pack-quantized", {"strategy": "channel"}),
    "int4": ("pack-quantized", {"num_bits": 4, **GROUPS}),
    "int4-asymmetric": ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}),
    "int2": ("pack-quantized", {"num_bits": 2, **GROUPS}),
    "nvfp4": ("nvfp4-pack-quantized", "NVFP4A16"),
    "mxfp4": ("mxfp4-pack-quantized", "MXFP4A16"),
    "mxfp8": ("mxfp8-quantized", "MXFP8A16"),
}


def compressed(format, settings):
    if isinstance(settings, str):
        scheme = preset_name_to_scheme(settings, ["Linear"])
    else:
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    arguments = scheme.weights
    block = arguments.block_structure or (12 if arguments.strategy == "tensor" else 1, arguments.group_size or 64)
    highest, lowest = (sign * torch.max_pool2d(sign * WEIGHT[None], block, ceil_mode=True)[0] for sign in (1, -1))
    state = {"weight": WEIGHT}
    if settings == "NVFP4A16":
        state["weight_global_scale"] = generate_gparam(WEIGHT.min(), WEIGHT.max())
    scale, zero = calculate_qparams(lowest, highest, arguments, global_scale=state.get("weight_global_scale"))
    state |= {"weight_scale": scale.flatten() if scale.numel() == 1 else scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return config, stored, compressor.decompress(stored, scheme)["weight"]


def four_bits(kind, nested):
    packed, state = functional.quantize_4bit(WEIGHT, quant_type=kind, compress_statistics=nested)
    stored = {"weight": packed} | {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    return {"quant_method": "bitsandbytes", "load_in_4bit": True}, stored, functional.dequantize_4bit(packed, state)


def eight_bits():
    values, largest, _ = functional.int8_vectorwise_quant(WEIGHT.half())
    stored = {"weight": values, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return {"load_in_8bit": True}, stored, functional.int8_vectorwise_dequant(values, largest)


if __name__ == "__main__":
    cases = {f"compressed-{name}": compressed(*how) for name, how in COMPRESSED.items()}
    cases |= {"bnb-nf4-nested": four_bits("nf4", True), "bnb-fp4": four_bits("fp4", False), "bnb-int8": eight_bits()}
    tensors = {
        f"{case}/{name}": tensor.detach().clone().contiguous()
        for case, (_, stored, expected) in cases.items()
        for name, tensor in (stored | {"expected": expected}).items()
    }
    configs = {case: json.dumps(config) for case, (config, _, _) in cases.items()}
    save_file(tensors, Path(__file__).with_name("samples.safetensors"), configs)
