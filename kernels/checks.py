"""Checks each kernel of a back end against the reference, on its own device and at a model's shapes.

The self-check at start-up and `infer doctor` run these. Each case is named for the operation that it tests.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infer.kernels.interface import Groups, HeadNorm, Kernels, PagedBatch, SamplingBatch
from infer.kernels.reference import ReferenceKernels
from infer.kernels.specs import BLOCK_SIZE, Activation, AttentionSpec, Routing

# The relative error allowed in a row: a few roundings of the type. TF32 would fail float32's.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}

_INPUTS = 448  # of the matmuls: enough for more loop iterations than their pipelines have stages
_ROWS = 150  # more than a tile
_DISTINCT_OUTPUTS = 1031  # a prime. Weights repeat after so many rows, since generating more is slow
# Temperature, top-k, top-p and min-p. At a high temperature, a filter that is ignored all but surely changes the token.
_SAMPLING_CASES = [(0, 0, 1, 0), (1, 0, 1, 0), (9, 200, 1, 0), (9, 0, 0.05, 0), (9, 20, 0.2, 0), (9, 0, 0.9, 0.8)]


class ExpertShape(NamedTuple):
    experts: int
    chosen: int  # experts per token (top-k)
    intermediate: int
    normalised: bool = True  # whether the chosen experts' weights are rescaled to sum to 1


class Shapes(NamedTuple):
    """The shapes and features with which a model calls the kernels."""

    heads: tuple[AttentionSpec, ...]  # one for each kind of attention layer
    hidden: int
    intermediate: int
    vocabulary: int
    sinks: bool = False
    rotated: tuple[int, ...] = ()  # its RoPE widths. Empty if the model applies RoPE itself, and calls `store`
    head_norm: bool = False
    activation: Activation = "silu"
    logit_cap: float | None = None
    experts: ExpertShape | None = None


Case = Callable[[Kernels[Any, Any], Shapes], list[Tensor]]


class Finding(NamedTuple):
    """The result of one check."""

    subject: str
    passed: bool
    detail: str
    trace: str = ""  # the traceback, if it raised

    @classmethod
    def of(cls, subject: str, measure_error: Callable[[], float], tolerance: float) -> "Finding":
        try:
            error = measure_error()
        except torch.OutOfMemoryError:
            raise  # running out of memory is not the kernel's fault
        except Exception as raised:
            # CUDA's errors open with their cause. Triton's open with a place, "at 12:4:", and end with it.
            lines = str(raised).strip().splitlines() or [""]
            cause = lines[-1] if lines[0].endswith(":") else lines[0]
            return cls(subject, False, f"{type(raised).__name__}: {cause[:200]}", traceback.format_exc())
        if not tolerance:
            return cls(subject, not error, "not equal" if error else "equal")
        return cls(subject, error <= tolerance, f"error {error:.1e}, of {tolerance:.0e} allowed")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The relative L2 error of the worst row, since one wrong row is one wrong answer. NaN if any row has a NaN."""
    error, size = (each.square().sum(dim=-1) for each in (actual.float() - expected.float(), expected.float()))
    return float((error / size).max().sqrt())


def check_kernels(kernels: Kernels[Any, Any], shapes: Shapes) -> Iterator[Finding]:
    """Yields a finding for each operation. Attention is checked after the kernel that fills its cache."""
    return (check(case, kernels, shapes) for case in cases_for(shapes))


def check(case: Case, kernels: Kernels[Any, Any], shapes: Shapes) -> Finding:
    @torch.inference_mode()
    def error() -> float:
        expected = case(ReferenceKernels(kernels.device, torch.float32), shapes)
        results = (case(each, shapes) for each in variants_for(case, kernels))
        pairs = (pair for result in results for pair in zip(result, expected, strict=True))
        return float(np.max([relative_error(*pair) for pair in pairs]))

    return Finding.of(case.__name__, error, 0 if case in (group, sample) else TOLERANCE[kernels.dtype])


def variants_for(case: Case, kernels: Kernels[Any, Any]) -> Sequence[Kernels[Any, Any]]:
    """A job may launch any tile of the operations whose tiles follow the step's size."""
    return kernels.variants() if case in (attention, expert_linear) else [kernels]


def cases_for(shapes: Shapes) -> list[Case]:
    of_experts = [route, group, expert_linear, mix] if shapes.experts else []
    storing, capping = [] if shapes.rotated else [store], [soft_cap] if shapes.logit_cap else []
    return [linear, gated_linear, *of_experts, add_rms_norm, rotate_and_store, attention, *storing, *capping, sample]


def _normal(kernels: Kernels[Any, Any], seed: int, *shape: int, scale: float = 1) -> Tensor:
    """Normal values that every type holds exactly, so that all back ends get the same inputs."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.bfloat16().to(kernels.device, kernels.dtype)


def _inputs_for(width: int) -> int:
    """Few, but a multiple of 16 only if the model's are, since Triton compiles anew for that."""
    return _INPUTS + width % 16


def _weight(kernels: Kernels[Any, Any], seed: int, outputs: int, inputs: int) -> Tensor:
    distinct = _normal(kernels, seed, _DISTINCT_OUTPUTS, inputs, scale=0.05)
    return distinct.repeat(-(-outputs // _DISTINCT_OUTPUTS), 1)[:outputs]


def linear(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    """A rank's slice of the head is a multiple of 16, whatever the vocabulary."""
    hidden, vocabularies = shapes.hidden, (shapes.vocabulary, shapes.vocabulary + -shapes.vocabulary % 16)
    outputs = *vocabularies, *(shapes.experts or ())[:1], *((h.query + 2 * h.kv) * h.size for h in shapes.heads)
    inputs = shapes.intermediate, *(heads.query * heads.size for heads in shapes.heads)
    sizes = {(each, _inputs_for(hidden)) for each in outputs} | {(hidden, _inputs_for(each)) for each in inputs}
    return [
        kernels.linear(_normal(kernels, 0, _ROWS, size[1]), kernels.pack(_weight(kernels, 1, *size)))
        for size in sorted(sizes)
    ]


def gated_linear(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    x = _normal(kernels, 0, _ROWS, _inputs_for(shapes.hidden))
    gate, up = (_weight(kernels, seed, shapes.intermediate, x.shape[1]) for seed in (1, 2))
    return [kernels.gated_linear(x, kernels.pack_gated(gate, up), shapes.activation)]


def route(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    assert shapes.experts
    experts, chosen, _, normalised = shapes.experts
    choices, weights = kernels.route(_normal(kernels, 0, _ROWS, experts, scale=2), Routing(chosen, normalised))
    return [choices[:, :, None] == torch.arange(experts, device=kernels.device), weights]


def group(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    return [each.reshape(-1, 1) + 1 for each in _grouped(kernels, shapes, 1100)]  # more than a tile of choices


def expert_linear(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    assert shapes.experts
    (experts, _, intermediate, _), (starts, sources, _) = shapes.experts, _grouped(kernels, shapes, _ROWS)
    x, inner = (_normal(kernels, 3, len(sources), _inputs_for(width)) for width in (shapes.hidden, intermediate))
    gate, up = (_weight(kernels, seed, intermediate, x.shape[1]) for seed in (0, 1))
    down = _weight(kernels, 2, shapes.hidden, inner.shape[1])
    gated = kernels.pack_experts((kernels.pack_gated(gate.roll(e, 1), up.roll(e, 1)) for e in range(experts)), experts)
    plain = kernels.pack_experts((kernels.pack(down.roll(e, 1)) for e in range(experts)), experts)
    return [
        kernels.expert_linear(x, gated, starts, sources, shapes.activation),
        kernels.expert_linear(inner, plain, starts),
    ]


def mix(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    places = _grouped(kernels, shapes, _ROWS).places
    rows, weights = _normal(kernels, 0, places.numel(), shapes.hidden), _normal(kernels, 1, *places.shape).float()
    return [kernels.mix(rows, places, weights)]


def _grouped(kernels: Kernels[Any, Any], shapes: Shapes, tokens: int) -> Groups:
    """A routing in which the first expert gets more than a tile of tokens, and the last gets none if possible."""
    assert shapes.experts
    preference = np.random.default_rng(0).random((tokens, shapes.experts.experts))
    preference[::2, 0], preference[:, -1] = -1, 2
    choices = preference.argsort()[:, : shapes.experts.chosen].copy()
    return kernels.group(torch.from_numpy(choices).to(kernels.device), shapes.experts.experts)


def add_rms_norm(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    """A model that applies RoPE itself also does its QK-norm with this kernel, on each head or on all together."""

    def normed(x: Tensor, update: Tensor | None = None) -> Tensor:
        return kernels.add_rms_norm(x, update, _normal(kernels, 1, x.shape[1]).float(), 0.1)

    residual, update = (_normal(kernels, seed, _ROWS, shapes.hidden, scale=3) for seed in (0, 2))
    widths = () if shapes.rotated else {count * h.size for h in shapes.heads for count in (1, h.kv, h.query)}
    of_heads = [normed(_normal(kernels, 0, _ROWS, width, scale=3)) for width in sorted(widths)]
    return [normed(residual), normed(residual, update), residual, *of_heads]


def rotate_and_store(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    widths, blocks = shapes.rotated or (None,), -(-_ROWS // BLOCK_SIZE)
    return [
        _fill(kernels, heads, _poisoned_cache(kernels, heads, blocks)[1], np.arange(_ROWS), width, shapes.head_norm)
        for heads in shapes.heads
        for width in widths
    ]


def attention(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    """One batch with decodes on two levels of shared prefix, long and short unshared ones, and two prefill chunks.

    As after a fork, the last sequence's blocks are copies.
    """
    fresh = count(1)

    def extended(table: list[int], length: int) -> list[int]:
        return table + list(islice(fresh, -(-length // BLOCK_SIZE) - len(table)))

    trunk = extended([], 320)
    branch = extended(trunk, 448)
    stems = [branch, [], trunk, branch, [], trunk, branch, [], []]
    counts, lengths = [1, 1, 1, 1, 35, 20, 1, 1, 1], [460, 600, 321, 449, 35, 350, 483, 1, 17]
    tables = list(map(extended, stems, lengths))
    slots = [
        table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
        for table, n in zip(tables, lengths, strict=True)
        for p in range(n)
    ]
    copies = [(block, next(fresh)) for block in tables[-1]]
    tables[-1], blocks = [copy for _, copy in copies], next(fresh)
    results = []
    for kind in shapes.heads:
        # At these lengths a model's own window may mask nothing, and its cap may not bend scores of the usual size.
        heads = replace(kind, window=kind.window and min(kind.window, 100))
        scale, sinks = heads.size**-0.5 * (heads.soft_cap or 4) / 4, _sinks(kernels, heads, shapes)
        whole, cache = _poisoned_cache(kernels, heads, blocks)
        _fill(kernels, heads, cache, np.unique(slots), min(shapes.rotated, default=None), shapes.head_norm)
        kernels.copy_blocks(whole, whole, copies)
        queries = _normal(kernels, 2, sum(counts), heads.query * heads.size)
        plan = kernels.plan_attention(PagedBatch.of(counts, lengths, tables), heads)
        plans = plan, plan.crowded() if kernels.recordable else plan
        results += [kernels.attention(queries, cache, each, heads, scale, sinks) for each in plans]
    return results


def store(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    """The cache's layout is the back end's own, so what was stored is read back through attention."""
    results, tokens = [], 35
    for heads in shapes.heads:
        cache, slots = _poisoned_cache(kernels, heads, 4)[1], torch.arange(tokens, device=kernels.device) + BLOCK_SIZE
        keys, values = (_normal(kernels, seed, tokens, heads.kv * heads.size) for seed in (0, 1))
        kernels.store(keys, values, slots, cache, heads)
        plan = kernels.plan_attention(PagedBatch.of([tokens], [tokens], [[1, 2, 3]]), heads)
        queries, sinks = _normal(kernels, 2, tokens, heads.query * heads.size), _sinks(kernels, heads, shapes)
        results.append(kernels.attention(queries, cache, plan, heads, heads.size**-0.5, sinks))
    return results


def _sinks(kernels: Kernels[Any, Any], heads: AttentionSpec, shapes: Shapes) -> Tensor | None:
    return _normal(kernels, 3, heads.query, scale=3).float() if shapes.sinks else None


def _poisoned_cache(kernels: Kernels[Any, Any], heads: AttentionSpec, blocks: int) -> tuple[Tensor, Tensor]:
    """A cache of two layers that is all NaN, and its second layer."""
    cache = kernels.new_cache(blocks, [heads] * 2).fill_(torch.nan)
    return cache, kernels.layer_caches(cache, [heads] * 2)[1]


def _fill(
    kernels: Kernels[Any, Any], heads: AttentionSpec, cache: Tensor, slots: Any, rotated: int | None, normed: bool
) -> Tensor:
    """Fills these slots of one layer's cache. Returns the rotated queries."""
    qkv = _normal(kernels, 0, len(slots), (heads.query + 2 * heads.kv) * heads.size)
    angles = _normal(kernels, 1, len(slots), (rotated or heads.size) // 2, scale=4).float()
    rotation, places = torch.cat([angles.cos(), angles.sin()], dim=1), torch.from_numpy(slots).to(kernels.device)
    norm = HeadNorm(_normal(kernels, 2, 2, heads.size).float(), 0.1) if normed else None
    return kernels.rotate_and_store(qkv, rotation, places, cache, heads, norm)


def soft_cap(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    cap = shapes.logit_cap or 1.0
    return [kernels.soft_cap(_normal(kernels, 0, 3, shapes.vocabulary, scale=cap).float(), cap)]


def sample(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    """A step's logits come in the model's type, or as float32 if anything has changed them."""
    return [_sampled(kernels, shapes, seed, dtype) for seed, dtype in enumerate((kernels.dtype, torch.float32))]


def _sampled(kernels: Kernels[Any, Any], shapes: Shapes, seed: int, dtype: torch.dtype) -> Tensor:
    cases = [*_SAMPLING_CASES, (9, 0, 0.01, 0), (1, 3, 1, 0), (1, 0, 1, 0)]
    settings = torch.tensor(cases, dtype=torch.float32, device=kernels.device)
    temperature, top_k, top_p, min_p = (column.clone() for column in settings.T.contiguous())
    logits = _normal(kernels, seed, len(settings), shapes.vocabulary, scale=3).to(dtype)
    # A kernel takes its slow paths where the rivals share a lane, so two rows allow only tokens that do.
    logits[-3:-1].masked_fill_(torch.arange(shapes.vocabulary, device=kernels.device) % 4096 > 0, -torch.inf)
    logits[-1, -1] = torch.nan
    keys = torch.from_numpy(np.random.default_rng(seed).integers(2**63, size=len(settings))).to(kernels.device)
    tokens = kernels.sample(logits, SamplingBatch(temperature, top_k.int(), top_p, min_p, keys, all_greedy=False))
    return tokens[:, None] + 2  # shifted away from 0, so that each has a relative error
