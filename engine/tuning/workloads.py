"""The work on which each kernel is timed, at full size, and torch's own kernels as bars to compare it with."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from infer.engine.core.options import SMALL_STEP
from infer.engine.core.wording import plural
from infer.engine.runner.batch_layout import GroupLayout
from infer.engine.runner.device import Device, Gpu
from infer.engine.tuning.steps import Job, scores_in, typical_step
from infer.kernels.checks import Shapes, relative_error
from infer.kernels.interface import Groups, PagedBatch
from infer.kernels.reference import ReferenceKernels
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec, Routing
from infer.kernels.staging import StaticBuffer
from infer.kernels.triton.backend import TritonKernels

_LAYERS = 32
_PASS_FLOPS = 2e12  # a pass goes through fewer layers if all would take more
_CHECKED_ROWS, _CHECKED_HEADS = 24, 8
_PLAN_BYTES = 4 * 2**20

_typical_step = cache(typical_step)


class Work(NamedTuple):
    name: str
    run: Callable[[], Any]
    flops: float
    bytes: float  # that it cannot avoid reading
    error: Callable[[], float] = lambda: 0.0  # against the reference, on a sample of its rows


class Workbench:
    """Makes the inputs. It keeps the last large one, since filling it takes longer than most trials."""

    def __init__(self, device: Device, cache_bytes: int, shrink: int) -> None:
        self._device = device
        self._cache_bytes = cache_bytes
        self._shrink = shrink  # every size is divided by this
        self._kept: dict[object, Tensor] = {}

    def attention(self, kernels: TritonKernels, shapes: Shapes, jobs: tuple[Job, ...]) -> Iterator[Work]:
        """A pass through the layers, each of which stores the step's keys and values and then attends.

        A window is left out, as it only shortens the work.
        """
        heads, depth = replace(shapes.heads[0], window=None), max(2, _LAYERS // self._shrink)
        sinks = torch.zeros(heads.query, device=kernels.device) if shapes.sinks else None
        token_bytes = heads.stored_heads * heads.size * kernels.dtype.itemsize
        blocks = self._cache_bytes // (depth * BLOCK_SIZE * token_bytes)
        key = heads.kv, heads.stored_heads, heads.size, kernels.config.cache_layout
        whole = self._keep(key, lambda: _filled(kernels, blocks, [heads] * depth))
        for job in jobs:
            step = _typical_step(job if self._shrink == 1 else job.shrunk(self._shrink), blocks)
            flops = 2 * heads.query * (heads.size + heads.value_size) * scores_in(step.paged)
            layers = kernels.layer_caches(whole, [heads] * depth)[: max(1, int(_PASS_FLOPS / flops))]
            read = len(np.unique(step.paged.blocks)) * BLOCK_SIZE * token_bytes
            run, error = _attention_pass(kernels, heads, sinks, step, layers)
            yield Work(job.name, run, flops * len(layers), read * len(layers), error)

    def attention_bars(self, kernels: TritonKernels, shapes: Shapes) -> Iterator[Work]:
        """One prompt with no paging, which is the most that prefill can hope for."""
        heads, tokens = shapes.heads[0], 8192 // self._shrink
        query, key = (_normal(kernels, 1, count, tokens, heads.size) for count in (heads.query, heads.kv))

        def attend(backend: SDPBackend) -> Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)

        flops, read = 2 * heads.query * heads.size * tokens * (tokens + 1), query.nbytes + 2 * key.nbytes
        for name, backend in (("flash", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION)):
            yield Work(f"torch's {name} attention", partial(attend, backend), flops, read)

    def experts(self, kernels: TritonKernels, shapes: Shapes, loads: tuple[int, ...]) -> Iterator[Work]:
        """A layer's two grouped matmuls. A load is the mean rows of an expert, and some are chosen more than others."""
        assert shapes.experts
        (count, routing, intermediate, *_), hidden = shapes.experts, shapes.hidden
        chosen = routing.chosen
        weights = self._keep(shapes.experts, lambda: _normal(kernels, 3, count, intermediate, hidden).mul_(0.02))
        up, down = weights[:2].view(count, 2 * intermediate, hidden), weights[2].view(count, hidden, intermediate)
        for load in loads:
            tokens = max(1, load * count // chosen // self._shrink)
            popularity = torch.linspace(0, 1, count, device=kernels.device)
            groups = kernels.group(
                kernels.route(_normal(kernels, tokens, count) + popularity, Routing(chosen))[0], count
            )
            run, error = _experts_pass(kernels, _normal(kernels, tokens, hidden), up, down, groups)
            used = int(groups.starts.diff().count_nonzero())
            flops = 2 * tokens * chosen * weights.numel() / count
            yield Work(plural(tokens, "token"), run, flops, weights.nbytes * used / count, error)

    def matmul_bars(self, kernels: TritonKernels, shapes: Shapes) -> Iterator[Work]:
        side = 8192 // self._shrink
        x, weight = _normal(kernels, side, shapes.hidden), _normal(kernels, side, shapes.hidden)
        yield Work("torch's dense matmul", partial(functional.linear, x, weight), 2 * side * x.numel(), 2 * x.nbytes)

    def _keep(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._kept:
            self._kept.clear()
            if isinstance(self._device, Gpu):
                self._device.release_unused_memory()
            self._kept[key] = make()
        return self._kept[key]


def _normal(kernels: TritonKernels, *shape: int) -> Tensor:
    """Every trial gets the same values. They are not zeros, on which a GPU draws less power and runs faster."""
    generator = torch.Generator(kernels.device).manual_seed(sum(shape))
    return torch.randn(shape, device=kernels.device, dtype=kernels.dtype, generator=generator)


def _filled(kernels: TritonKernels, blocks: int, layers: list[AttentionSpec]) -> Tensor:
    whole = kernels.new_cache(blocks, layers)
    for layer in kernels.layer_caches(whole, layers):
        layer.normal_()
    return whole


def _sample_of(rows: int) -> list[int]:
    return sorted({(rows - 1) * part // (_CHECKED_ROWS - 1) for part in range(_CHECKED_ROWS)})


def _attention_pass(
    kernels: TritonKernels, heads: AttentionSpec, sinks: Tensor | None, step: GroupLayout, layers: list[Tensor]
) -> tuple[Callable[[], Tensor], Callable[[], float]]:
    scale, tokens = heads.size**-0.5, len(step.slot_mapping)
    # A job replays a small step from a graph, whose grids are not fitted to its tasks.
    static = StaticBuffer(kernels.device, _PLAN_BYTES) if tokens <= SMALL_STEP else None
    plan = kernels.plan_attention(step.paged, heads, static)
    queries, keys = _normal(kernels, tokens, heads.query * heads.size), _normal(kernels, tokens, heads.kv, heads.size)
    keys = keys.flatten(1)  # drawn in another shape, since a key that equals its query would hide all the others
    slots = torch.from_numpy(step.slot_mapping).to(kernels.device)

    def run() -> Tensor:
        for layer in layers:
            kernels.store(keys, keys, slots, layer, heads)
            result = kernels.attention(queries, layer, plan, heads, scale, sinks)
        return result

    def error() -> float:
        """The reference takes each sampled query as a decode at its position.

        It copies the keys for each query head, so it is given only a few of each group at a time.
        """
        rows, paged, reference = _sample_of(tokens), step.paged, ReferenceKernels(kernels.device, kernels.dtype)
        owners = np.searchsorted(paged.query_starts, rows, side="right") - 1
        lengths = (paged.lengths[owners] - paged.query_starts[owners + 1] + rows + 1).astype(np.int32)
        alone = PagedBatch(np.arange(len(rows) + 1, dtype=np.int32), lengths, paged.blocks, paged.block_starts[owners])
        result = run()[rows]  # first, since it stores the keys that the reference reads
        own_plan, group, expected = reference.plan_attention(alone, heads), heads.query // heads.kv, []
        for some in torch.split(queries[rows].view(len(rows), heads.kv, group, -1), _CHECKED_HEADS, dim=2):
            few = replace(heads, query=heads.kv * some.shape[2])
            its_sinks = None if sinks is None else sinks[: few.query]  # all are 0
            attended = reference.attention(some.flatten(1), layers[-1], own_plan, few, scale, its_sinks)
            expected.append(attended.view(len(rows), heads.kv, -1))
        return relative_error(result, torch.cat(expected, dim=2).flatten(1))

    return run, error


def _experts_pass(
    kernels: TritonKernels, x: Tensor, up: Tensor, down: Tensor, groups: Groups
) -> tuple[Callable[[], Tensor], Callable[[], float]]:
    def run() -> Tensor:
        gated = kernels.expert_linear(x, up, groups.starts, groups.sources, "silu")
        return kernels.expert_linear(gated, down, groups.starts)

    def error() -> float:
        rows, reference = _sample_of(len(groups.sources)), ReferenceKernels(kernels.device, torch.float32)
        experts = (np.searchsorted(groups.starts.cpu().numpy(), rows, side="right") - 1).tolist()
        expected = [
            reference.linear(reference.gated_linear(row.float(), up[expert].float()), down[expert].float())
            for row, expert in zip(x[groups.sources[rows]], experts, strict=True)
        ]
        return relative_error(run()[rows], torch.stack(expected))

    return run, error
