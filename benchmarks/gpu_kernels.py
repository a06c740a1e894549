"""Prints each triton kernel's share of what the card's measured FLOP/s or bandwidth allow, at a model's shapes.

python benchmarks/gpu_kernels.py [Llama-3.1-8B|Llama-3.2-1B|tiny]
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import card
import torch
from cpu_kernels import paged_batch
from torch import Tensor

from infer.engine.models.decoder_config import parse_config
from infer.engine.runner import backend
from infer.engine.runner.builder import shapes_of
from infer.kernels.checks import Shapes
from infer.kernels.interface import SamplingBatch
from infer.kernels.triton import norm_act
from infer.kernels.triton.backend import TritonKernels

# Groups, sequences in each, positions that a group shares, each sequence's own positions, and its queries.
ATTENTION = {
    "512 decodes of 800": (512, 1, 0, 800, 1),
    "4 decodes of 32,000": (4, 1, 0, 32_000, 1),
    "512 decodes of 100 on a shared 2,048": (1, 512, 2048, 100, 1),
    "32 x 16 decodes of 60 on a shared 512": (32, 16, 512, 60, 1),
    "8 prompts of 1,024": (8, 1, 0, 1024, 1024),
}


class Case(NamedTuple):
    name: str
    work: Callable[[], Any]
    flops: float
    bytes: float  # each needed one counted once


def cases(kernels: TritonKernels, exact: TritonKernels, shapes: Shapes, shrink: int) -> Iterator[Case]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=kernels.device, dtype=kernels.dtype)

    def new_cache(blocks: int) -> Tensor:
        return kernels.layer_caches(kernels.new_cache(blocks, [heads]), [heads])[0]

    (heads, *_), hidden, intermediate, vocabulary = shapes[:4]
    query, kv, tokens = heads.query * heads.size, 2 * heads.kv * heads.size, 8192 // shrink
    for name, sizes in ATTENTION.items():
        groups, members, shared, own, queries = (-(-size // shrink) for size in sizes)
        batch, x = paged_batch(groups, members, shared, own, queries), normal(groups * members * queries, query)
        cache = new_cache(int(batch.blocks.max()) + 1).normal_()
        flops = 4 * x.numel() * (shared + own - (queries - 1) / 2)
        moved = 2 * x.nbytes + 2 * kv * groups * (shared + members * own)
        for each, label in ((kernels, "attention"), (exact, "deterministic attention")):
            work = partial(each.attention, x, cache, each.plan_attention(batch, heads), heads, heads.size**-0.5)
            yield Case(f"{label}, {name}", work, flops, moved)

    x, both, qkv = normal(tokens, hidden), normal(tokens, 2 * intermediate), normal(tokens, query + kv)
    yield Case("add and norm", partial(kernels.add_rms_norm, x.clone(), x, x[0].float(), 1e-5), 0, 4 * x.nbytes)
    yield Case("gated activation", partial(norm_act.gate, both, "silu", kernels.chip), 0, 1.5 * both.nbytes)
    places = normal(tokens, heads.size).float(), torch.arange(tokens, device=kernels.device)
    cache = new_cache(tokens // 16 + 1)
    yield Case("rotate and store", partial(kernels.rotate_and_store, qkv, *places, cache, heads), 0, 2 * qkv.nbytes)
    weight = normal(2 * intermediate, hidden)
    for count in (tokens // 128 + 1, tokens):
        for each, label in ((kernels, "cuBLAS"), (exact, "deterministic")):
            work = partial(each.linear, x[:count], weight)
            yield Case(f"{label} matmul, {count} tokens", work, 2 * count * weight.numel(), weight.nbytes)

    logits = 3 * normal(512 // shrink, vocabulary).float()
    ones = torch.ones_like(logits[:, 0])
    for temperature, top_k, top_p in ((0, 0, 1), (1, 0, 1), (1, 0, 0.9), (1, 50, 0.9)):
        rows = SamplingBatch(
            ones * temperature, ones.int() * top_k, ones * top_p, ones * 0, ones.cumsum(0).long(), False
        )
        name = f"sampling, temperature {temperature}, top-k {top_k}, top-p {top_p}"
        yield Case(name, partial(kernels.sample, logits, rows), 0, logits.nbytes)


@torch.inference_mode()
def main(model: str = "Llama-3.1-8B") -> None:
    device = backend.choose_device("auto")
    limits, shapes = card.measure_limits(device), shapes_of(parse_config(card.MODELS[model], {}))
    print(f"\n{device}: {limits.flops / 1e12:.0f} TFLOP/s and {limits.bytes / 1e9:.0f} GB/s. {model}, bfloat16\n")
    print("| kernel | us | bound by | share of it |\n|---|---|---|---|")
    kernels, exact = (TritonKernels(device.place, torch.bfloat16, deterministic) for deterministic in (False, True))
    for name, work, flops, moved in cases(kernels, exact, shapes, shrink=128 if model == "tiny" else 1):
        seconds, bound = (
            card.fastest(device, work),
            "FLOP/s" if flops / limits.flops > moved / limits.bytes else "bandwidth",
        )
        print(f"| {name} | {seconds * 1e6:,.0f} | {bound} | {limits.seconds(flops, moved) / seconds:.0%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
