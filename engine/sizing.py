"""Sizes the cache, the host pool and the steps from the model and the memory that is free."""

from typing import Any

import torch

from infer.engine import machine
from infer.engine.errors import Refusal
from infer.engine.model.config import ModelConfig
from infer.engine.options import Capacity, EngineOptions
from infer.kernels.interface import BLOCK_SIZE, Heads, Kernels

GIB = 2**30
_HOST_SHARE = 0.6  # of the free memory, for the cache and the host pool together
_USUAL_SWAP = 4 * GIB
_SWAP_PAYS_FROM = 15_000  # parameters for each byte that a token caches: below it, a GPU recomputes faster


def capacity_for(config: ModelConfig, context: int, options: EngineOptions, kernels: Kernels[Any, Any]) -> Capacity:
    """Call it once the weights are loaded."""
    device = kernels.device
    on_gpu = device.type == "cuda"
    step_tokens = options.max_num_batched_tokens or (8192 if on_gpu else 256)
    max_sequences = options.max_num_seqs or (512 if on_gpu else 256)
    heads = Heads(config.query_heads, config.kv_heads, config.head_size)
    token_bytes = kernels.new_cache(1, config.layers, heads, host=True).nbytes // BLOCK_SIZE
    step_bytes = 4 * (
        step_tokens * (8 * config.hidden + 4 * config.intermediate) + 4 * max_sequences * config.vocabulary
    )

    host_free = machine.free_memory()
    if options.swap_space is not None:
        swap_bytes = options.swap_space * GIB
        if swap_bytes > host_free:
            raise Refusal(f"--swap-space is {options.swap_space:g} GiB, but only {host_free / GIB:.1f} GiB are free")
    elif on_gpu and config.parameters < _SWAP_PAYS_FROM * token_bytes:
        swap_bytes = 0
    else:
        swap_bytes = min(_USUAL_SWAP, host_free * _HOST_SHARE / (1 if on_gpu else 4))

    if on_gpu:
        free, total = torch.cuda.mem_get_info(device)
        usual_bytes = free - (1 - options.gpu_memory_utilization) * total - step_bytes
    else:
        free = host_free
        usual_bytes = max((free - step_bytes) * _HOST_SHARE - swap_bytes, free / 8)
    cache_tokens = options.kv_cache_tokens or min(int(usual_bytes / token_bytes), max_sequences * context)
    if options.kv_cache_tokens and cache_tokens * token_bytes > free:
        raise Refusal(
            f"--kv-cache-tokens {cache_tokens} needs {cache_tokens * token_bytes / GIB:.1f} GiB, and "
            f"{free / GIB:.1f} GiB are free. Lower it, or leave it out"
        )
    if not options.kv_cache_tokens and cache_tokens < min(context, 256):
        raise Refusal(
            f"the model leaves no room for a KV cache: {free / GIB:.1f} GiB are free on {device}. Free some memory, "
            "use a smaller model, or lower --max-num-batched-tokens"
        )
    swap_tokens = int(swap_bytes / token_bytes) // BLOCK_SIZE * BLOCK_SIZE
    cheap_step_tokens = 256 if on_gpu else 48
    return Capacity(context, cache_tokens, swap_tokens, BLOCK_SIZE, max_sequences, step_tokens, cheap_step_tokens)
