"""What the GPU benchmarks have in common: the models' sizes, a stopwatch, and the card's measured limits."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from infer.engine.runner.device import Device, Gpu

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3 |= {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096, "dtype": "bfloat16"}
_TINY = {"vocab_size": 300, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "Llama-3.2-1B": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "tiny": _LLAMA_3 | _TINY | {"hidden_size": 32, "intermediate_size": 32},
}


class Limits(NamedTuple):
    flops: float  # a second, in a large bfloat16 matrix product
    bytes: float  # a second, read and written in a large copy

    def seconds(self, flops: float, bytes: float) -> float:
        """The roofline: no program does this work in less."""
        return max(flops / self.flops, bytes / self.bytes)


def fastest(device: Device, work: Callable[[], Any]) -> float:
    """Seconds. On a GPU the work is replayed from a graph, so that Python's launches are not what is timed."""
    repeats = 10 if isinstance(device, Gpu) else 1

    def repeated() -> Any:
        for _ in range(repeats):
            work()

    run, best = device.recorder()(repeated) if isinstance(device, Gpu) else repeated, math.inf
    for _ in range(3):
        device.mark().synchronize()
        began = time.perf_counter()
        run()
        device.mark().synchronize()
        best = min(best, time.perf_counter() - began)
    return best / repeats


def measure_limits(device: Device) -> Limits:
    side = 8192 if device.place.type == "cuda" else 64
    square = torch.randn(side, side, device=device.place, dtype=torch.bfloat16)
    source = square.repeat(4, 1)
    target = torch.empty_like(source)
    product, copy = fastest(device, lambda: square @ square.T), fastest(device, lambda: target.copy_(source))
    return Limits(2 * side**3 / product, 2 * source.nbytes / copy)
