"""An experiment that gives each kernel's share of the card's limits. A kernel joins by a line in `KERNELS`.

A line's function makes the inputs at a real model's shapes, and says how much work the call is.
"""

import itertools
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_kit import card, experiment
from infer.engine.core.batch import PromptSpan
from infer.engine.core.request import tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.runner import backend
from infer.engine.sampling import logprobs
from infer.kernels.delta_rule import DeltaRule, Runs
from infer.kernels.interface import HeadNorm, Kernels, PagedBatch, SamplingBatch
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec, Routing

# Llama-3.1-8B's sizes. The experts are Qwen3-30B-A3B's, and the delta rule is Qwen3.5-9B's.
HEADS, LAYERS, HIDDEN, INTERMEDIATE, VOCABULARY = AttentionSpec(32, 8, 128), 32, 4096, 14336, 128256
GEMMA_2 = AttentionSpec(16, 8, 256, soft_cap=50.0)
GPT_OSS = AttentionSpec(64, 8, 64, window=128)
_LAYERS_IN_TURN = 4  # so that a call finds nothing of its own in the L2 cache


class Case(NamedTuple):
    work: Callable[[], Any]
    flops: float
    bytes: float  # each needed one counted once


class Unavailable(Exception):
    """This card cannot run the case. The message says why."""


class Bench(NamedTuple):
    kernels: Kernels[Any, Any]
    memory: int  # bytes
    tiny: bool

    def size(self, real: int, tiny: int = 16) -> int:
        return min(real, tiny) if self.tiny else real

    def heads(self, real: AttentionSpec) -> AttentionSpec:
        return replace(real, query=self.size(real.query, 2), kv=self.size(real.kv, 1), size=self.size(real.size))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.kernels.device, dtype=self.kernels.dtype)

    def layer_caches(self, blocks: int, heads: AttentionSpec) -> list[Tensor]:
        """Some layers of a cache with as many as a model's, or as fit, since its size decides the TLB's misses."""
        layer_bytes = blocks * BLOCK_SIZE * 2 * heads.kv * heads.size * self.kernels.dtype.itemsize
        layers = [heads] * max(1, min(self.size(LAYERS, 2), int(0.7 * self.memory / layer_bytes)))
        caches = self.kernels.layer_caches(self.kernels.new_cache(blocks, layers), layers)
        return [cache.normal_() for cache in caches[:_LAYERS_IN_TURN]]


def attention(bench: Bench, *sizes: int, heads: AttentionSpec = HEADS) -> Case:
    """`sizes`: groups, sequences in each, positions that a group shares, a sequence's own, and its queries."""
    groups, members, shared, own, queries = map(bench.size, sizes, (1, 2, 32, 20, 20))
    heads, length, fresh, tables = bench.heads(heads), shared + own, itertools.count(), []
    for _ in range(groups):
        prefix = list(itertools.islice(fresh, shared // BLOCK_SIZE))
        rest = -(-length // BLOCK_SIZE) - len(prefix)
        tables += [prefix + list(itertools.islice(fresh, rest)) for _ in range(members)]
    scattered = np.random.default_rng(0).permutation(next(fresh))
    batch = PagedBatch.of([queries] * len(tables), [length] * len(tables), scattered[np.array(tables)].tolist())
    x, plan = bench.normal(len(tables) * queries, heads.query * heads.size), bench.kernels.plan_attention(batch, heads)
    caches, window = itertools.cycle(bench.layer_caches(len(scattered), heads)), heads.window or length
    keys = np.minimum(np.arange(length - queries, length) + 1, window).mean()  # that a query sees
    read = groups * min(shared + members * own, members * (window + queries - 1))
    return Case(
        lambda: bench.kernels.attention(x, next(caches), plan, heads, heads.size**-0.5),
        4 * x.numel() * float(keys),
        2 * x.nbytes + read * 2 * heads.kv * heads.size * x.itemsize,
    )


def experts(bench: Bench, tokens: int) -> Case:
    """A whole layer: routing, grouping, both grouped matmuls and the weighted sum."""
    kernels, count, chosen = bench.kernels, bench.size(128, 4), bench.size(8, 2)
    tokens, hidden, width = map(bench.size, (tokens, 2048, 768))
    gate, up = (bench.normal(width, hidden) * hidden**-0.5 for _ in range(2))
    gated = kernels.pack_experts((kernels.pack_gated(gate, up) for _ in range(count)), count)
    down = kernels.pack_experts((kernels.pack(gate.T.contiguous()) for _ in range(count)), count)
    x, logits = bench.normal(tokens, hidden), bench.normal(tokens, count)

    def work() -> Tensor:
        choices, weights = kernels.route(logits, Routing(chosen))
        starts, sources, places = kernels.group(choices, count)
        inner = kernels.expert_linear(x, gated, starts, sources, "silu")
        return kernels.mix(kernels.expert_linear(inner, down, starts), places, weights)

    used = len(logits.topk(chosen).indices.unique())
    return Case(work, 2 * tokens * chosen * 3 * gate.numel(), used * 3 * gate.nbytes + 2 * x.nbytes)


def matmul(bench: Bench, tokens: int, gated: bool = False) -> Case:
    kernels, x = bench.kernels, bench.normal(bench.size(tokens), bench.size(HIDDEN))
    weight = bench.normal(2 * bench.size(INTERMEDIATE), x.shape[1]) * x.shape[1] ** -0.5
    packed = kernels.pack_gated(*weight.chunk(2)) if gated else kernels.pack(weight)
    work = partial(kernels.gated_linear if gated else kernels.linear, x, packed)
    return Case(work, 2 * len(x) * weight.numel(), weight.nbytes)


def float8_matmul(bench: Bench, tokens: int) -> Case:
    """torch's, as a bar: what a quantized model could gain. Its share is of the 16-bit rate, and may pass 100%."""
    if bench.kernels.device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 9)):
        raise Unavailable("it needs compute capability 8.9")
    rows = bench.size(tokens), 2 * bench.size(INTERMEDIATE)
    x, weight = (bench.normal(count, bench.size(HIDDEN)).to(torch.float8_e4m3fn) for count in rows)
    one = torch.ones((), device=x.device)
    work = partial(torch._scaled_mm, x, weight.T, one, one, out_dtype=bench.kernels.dtype)
    return Case(work, 2 * len(x) * weight.numel(), weight.nbytes)


def add_and_norm(bench: Bench) -> Case:
    residual, update = bench.normal(2, bench.size(8192), bench.size(HIDDEN))
    return Case(partial(bench.kernels.add_rms_norm, residual, update, update[0].float(), 1e-5), 0, 4 * update.nbytes)


def rotate_and_store(bench: Bench, normed: bool = False) -> Case:
    heads, tokens = bench.heads(HEADS), bench.size(8192)
    qkv, rotation = bench.normal(tokens, (heads.query + 2 * heads.kv) * heads.size), bench.normal(tokens, heads.size)
    caches = itertools.cycle(bench.layer_caches(tokens // BLOCK_SIZE, heads))
    inputs = qkv, rotation.float(), torch.arange(tokens, device=qkv.device)
    norm = HeadNorm(bench.normal(2, heads.size).float(), 1e-6) if normed else None
    return Case(lambda: bench.kernels.rotate_and_store(*inputs, next(caches), heads, norm), 0, 2 * qkv.nbytes)


def _logits(bench: Bench, rows: int = 512) -> Tensor:
    return 3 * bench.normal(bench.size(rows, 2), bench.size(VOCABULARY, 304))


def sampling(bench: Bench, temperature: float, top_k: int = 0, top_p: float = 1) -> Case:
    logits = _logits(bench)
    ones = torch.ones(len(logits), device=logits.device)
    settings = ones * temperature, ones.int() * top_k, ones * top_p, ones * 0
    rows = SamplingBatch(*settings, ones.cumsum(0).long(), all_greedy=not temperature)
    return Case(partial(bench.kernels.sample, logits, rows), 0, logits.nbytes)


def soft_cap(bench: Bench) -> Case:
    logits = _logits(bench).float()
    return Case(partial(bench.kernels.soft_cap, logits, 30.0), 0, 2 * logits.nbytes)


def _no_download(*tensors: Tensor) -> Callable[[], list[Any]]:
    return list


def sampled_logprobs(bench: Bench) -> Case:
    logits = _logits(bench)
    params, sampled = [SamplingParams(logprobs=5)] * len(logits), logits.argmax(dim=1)
    return Case(lambda: logprobs.of_sampled(logits, params, _no_download)(sampled), 0, logits.nbytes)


def prompt_logprobs(bench: Bench) -> Case:
    """Without the head's matmul."""
    logits = _logits(bench, 256)
    spans, hidden = [PromptSpan(tokens_of(range(len(logits))), 0, 0)], bench.normal(len(logits), 16)
    work = partial(logprobs.of_prompts, spans, hidden, lambda hidden: logits, len(logits), _no_download)
    return Case(work, 0, logits.nbytes)


def delta_rule(bench: Bench, sequences: int, tokens: int) -> Case:
    sequences, tokens, size = bench.size(sequences, 2), bench.size(tokens), bench.size(128)
    key_heads, value_heads = bench.size(16, 1), bench.size(32, 2)
    x = bench.normal(sequences * tokens, (2 * key_heads + value_heads) * size)
    rule = DeltaRule(key_heads, value_heads, size, size, bench.normal(4, x.shape[1]).float())
    states, strength = 0.1 * bench.normal(sequences, rule.state_size).float(), x[:, :value_heads].float().sigmoid()
    runs = Runs.of([(slot, tokens, 0, None) for slot in range(sequences)], x.device)
    # For each token, a memory is read by the key, updated, and read by the query.
    flops = 3 * 2 * len(x) * value_heads * size * size
    return Case(partial(rule.advance, states, runs, x, -strength, strength), flops, 2 * states.nbytes + x.nbytes)


KERNELS: dict[str, Callable[[Bench], Case]] = {
    "attention, 512 decodes of 800": lambda bench: attention(bench, 512, 1, 0, 800, 1),
    "attention, 8 prompts of 1,024": lambda bench: attention(bench, 8, 1, 0, 1024, 1024),
    "attention, a prompt of 8,192": lambda bench: attention(bench, 1, 1, 0, 8192, 8192),
    "attention, the last 8,192 of 32,768": lambda bench: attention(bench, 1, 1, 0, 32768, 8192),
    "attention, 4 decodes of 32,000": lambda bench: attention(bench, 4, 1, 0, 32_000, 1),
    "attention, 512 decodes of 100 on a shared 2,048": lambda bench: attention(bench, 1, 512, 2048, 100, 1),
    "attention, 32 x 16 decodes of 60 on a shared 512": lambda bench: attention(bench, 32, 16, 512, 60, 1),
    "experts, 64 tokens": partial(experts, tokens=64),
    "experts, 512 tokens": partial(experts, tokens=512),
    "experts, 8,192 tokens": partial(experts, tokens=8192),
    "sampling, greedy": partial(sampling, temperature=0),
    "sampling, temperature 1": partial(sampling, temperature=1),
    "sampling, top-p 0.9": partial(sampling, temperature=1, top_p=0.9),
    "sampling, top-k 50 and top-p 0.9": partial(sampling, temperature=1, top_k=50, top_p=0.9),
    "delta rule, 256 decodes": partial(delta_rule, sequences=256, tokens=1),
    "delta rule, 8 prompts of 256": partial(delta_rule, sequences=8, tokens=256),
    "matmul, 64 tokens": partial(matmul, tokens=64),
    "matmul, 8,192 tokens": partial(matmul, tokens=8192),
    "matmul and gated activation, 8,192 tokens": partial(matmul, tokens=8192, gated=True),
    "torch's float8 matmul, 64 tokens": partial(float8_matmul, tokens=64),
    "torch's float8 matmul, 8,192 tokens": partial(float8_matmul, tokens=8192),
    "add and norm": add_and_norm,
    "rotate and store": rotate_and_store,
    "rotate and store, with head norms": partial(rotate_and_store, normed=True),
    "logprobs of 512 sampled tokens": sampled_logprobs,
    "logprobs of 256 prompt tokens": prompt_logprobs,
    "soft cap of logits": soft_cap,
    "attention, soft cap, 256 decodes of 800": lambda bench: attention(bench, 256, 1, 0, 800, 1, heads=GEMMA_2),
    "attention, soft cap, 8 prompts of 1,024": lambda bench: attention(bench, 8, 1, 0, 1024, 1024, heads=GEMMA_2),
    "attention, window, 512 decodes of 800": lambda bench: attention(bench, 512, 1, 0, 800, 1, heads=GPT_OSS),
}
DETERMINISTIC = [
    *("attention, 512 decodes of 800", "attention, 8 prompts of 1,024"),
    *("attention, 512 decodes of 100 on a shared 2,048", "matmul, 64 tokens", "matmul, 8,192 tokens"),
]
"""Those that are timed under --deterministic too."""


def time_case(name: str, bench: Bench, limits: card.Limits) -> None:
    work, flops, moved = KERNELS[name](bench)
    took, bound = card.fastest(bench.kernels.device, work), flops / limits.flops > moved / limits.bytes
    experiment.record(
        "kernel",
        name=name + ", deterministic" * bench.kernels.batch_invariant,
        seconds=took.device,
        host=took.host,
        bound="FLOP/s" if bound else "bandwidth",
        share=limits.seconds(flops, moved) / took.device,
    )


@torch.inference_mode()
def main() -> None:
    place, measured, failed = card.choose_place(), card.measured(), []
    experiment.record("table", table="tuned" if card.has_tuned_table(place) else "built-in")
    for deterministic, names in ((False, KERNELS), (True, DETERMINISTIC)):
        kernels, _ = backend.choose_kernels("triton", place, measured.dtype, deterministic)
        for name in names:
            torch.cuda.empty_cache()  # the next case's cache may take most of the card
            try:
                time_case(name, Bench(kernels, measured.memory, experiment.setting().tiny), measured.burst)
            except (Unavailable, torch.OutOfMemoryError) as why:
                experiment.leave_out(name, str(why).partition(". ")[0])
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        experiment.fail(f"these raised an error: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
