"""The kernels in plain torch: they run on any device, and are the truth that the others are tested against."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infer.kernels import noise
from infer.kernels.interface import BLOCK_SIZE, NO_TOKEN, Heads, PagedBatch, SamplingBatch
from infer.kernels.staging import Shelf, upload

_SAMPLED_AT_ONCE = 1 << 22  # logits; the sort and the noise each take several times their memory


class TorchOperations:
    """All but the paged operations, for back ends that leave these to torch."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def new_cache(self, blocks: int, layers: int, heads: Heads, *, host: bool = False) -> Tensor:
        """[blocks, layers, key or value, position, kv head, size]: a block is contiguous, for swapping."""
        shape = (blocks, layers, 2, BLOCK_SIZE, heads.kv, heads.size)
        pinned = host and self.device.type == "cuda"
        return torch.empty(shape, dtype=self.dtype, device="cpu" if host else self.device, pin_memory=pinned)

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.pack(torch.cat([gate, up]))

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        return table[tokens]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight)

    def gated_linear(self, x: Tensor, weights: Tensor) -> Tensor:
        gate, up = functional.linear(x, weights).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        wide = residual.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(self.dtype)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        best, tokens = logits.max(dim=-1)
        if not batch.all_greedy:
            stride = max(1, _SAMPLED_AT_ONCE // logits.shape[1])
            parts = [slice(start, start + stride) for start in range(0, len(logits), stride)]
            drawn = torch.cat([_draw(logits[rows] - best[rows, None], batch, rows) for rows in parts])
            tokens = torch.where(batch.temperature > 0, drawn, tokens)
        return torch.where(best.isfinite(), tokens, NO_TOKEN)


class ReferenceKernels(TorchOperations):
    """Attention one sequence at a time, over a gathered copy of its keys and values."""

    name = "reference"
    batch_invariant = recordable = False

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor, heads: Heads) -> Tensor:
        by_head = torch.unflatten(qkv, 1, (-1, heads.size))
        queries, keys, values = torch.split(by_head, [heads.query, heads.kv, heads.kv], dim=1)
        blocks, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        cache[blocks, 0, offsets] = _rotate(keys, rotation)
        cache[blocks, 1, offsets] = values
        return _rotate(queries, rotation).flatten(1)

    def plan_attention(
        self, batch: PagedBatch, heads: Heads, shelf: Shelf | None = None
    ) -> list[tuple[slice, int, Tensor]]:
        """For each sequence: its queries, its length and its blocks."""
        starts, (blocks,) = batch.query_starts.tolist(), upload(self.device, batch.blocks)
        return [
            (slice(starts[i], starts[i + 1]), length, blocks[first:][: -(-length // BLOCK_SIZE)])
            for i, (length, first) in enumerate(zip(batch.lengths.tolist(), batch.block_starts.tolist(), strict=True))
        ]

    def attention(self, queries: Tensor, cache: Tensor, plan: Any, heads: Heads, scale: float) -> Tensor:
        result = torch.empty_like(queries)
        for rows, length, blocks in plan:
            own = queries[rows].view(-1, heads.query, heads.size).transpose(0, 1)
            keys, values = (cache[blocks, part].flatten(0, 1)[:length].transpose(0, 1) for part in (0, 1))
            positions = torch.arange(length, device=self.device)
            behind = positions[length - own.shape[1] :, None] - positions
            visible = (behind >= 0) & (behind < (heads.window or length))
            attended = functional.scaled_dot_product_attention(
                own[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
            )
            result[rows] = attended[0].transpose(0, 1).flatten(1)
        return result


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x: [tokens, heads, size]."""
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def _draw(logits: Tensor, batch: SamplingBatch, rows: slice) -> Tensor:
    """logits: [rows, vocabulary], each row's highest being 0."""
    temperature, top_k, top_p, min_p = (
        setting[rows, None] for setting in (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
    )
    vocabulary = logits.shape[1]
    scaled = logits / torch.where(temperature > 0, temperature, 1)
    ranked = scaled.sort(dim=-1, descending=True).values

    last = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1
    cut = torch.maximum(min_p.log(), ranked.gather(1, last))
    mass = torch.where(ranked >= cut, ranked.exp(), 0).double().cumsum(dim=-1)
    crossing = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True).clamp(max=vocabulary - 1)
    cut = torch.where(top_p < 1, torch.maximum(cut, ranked.gather(1, crossing)), cut)

    scores = scaled + noise.gumbel(noise.random_bits(batch.keys[rows], vocabulary))
    return scores.masked_fill(scaled < cut, -torch.inf).argmax(dim=-1)
