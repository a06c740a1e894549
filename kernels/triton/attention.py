"""Paged causal attention: one kernel for prefill chunks and decodes alike."""

# mypy: allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.interface import BLOCK_SIZE, Heads
from infer.kernels.triton.launch import launch
from infer.kernels.triton.plan import AttentionPlan


def attend(queries: Tensor, cache: Tensor, plan: AttentionPlan, heads: Heads, scale: float) -> Tensor:
    """queries and the result: [tokens, query * size]. cache: [blocks, key or value, position, kv head, size]."""
    result = torch.empty_like(queries)
    launch(
        _attention_kernel,
        len(plan.tiles) * heads.kv,
        queries.device,
        queries=queries,
        result=result,
        keys=cache[:, 0],
        values=cache[:, 1],
        tiles=plan.tiles,
        block_tables=plan.block_tables,
        scale=scale * math.log2(math.e),  # the hardware's exponential is to base 2
        KV_HEADS=heads.kv,
        GROUP=heads.query // heads.kv,
        SIZE=heads.size,
        BLOCK_SIZE=BLOCK_SIZE,
        BLOCK_STRIDE=cache.stride(0),
        WIDTH=plan.tiling.width,
        ROWS=plan.tiling.query_rows,
        KEYS=plan.tiling.keys,
        num_warps=plan.tiling.warps,
        num_stages=plan.tiling.stages,
    )
    return result


@triton.jit(do_not_specialize_on_alignment=["block_tables"])
def _attention_kernel(
    queries: tl.tensor,  # [tokens, KV_HEADS, GROUP, SIZE]
    result: tl.tensor,  # the same
    keys: tl.tensor,  # [blocks, BLOCK_SIZE, KV_HEADS, SIZE], with blocks BLOCK_STRIDE apart
    values: tl.tensor,  # the same
    tiles: tl.tensor,  # see AttentionPlan
    block_tables: tl.tensor,
    scale: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one tile for one KV head, whose keys and values it reads once for the whole group."""
    tile = tiles + tl.program_id(0) // KV_HEADS * 4
    kv_head = tl.program_id(0) % KV_HEADS
    first_row, stop_row, shift = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    blocks = block_tables + tl.load(tile + 3)

    rows = first_row + tl.arange(0, ROWS)
    tokens = rows // GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    in_head = columns < SIZE
    in_tile = (rows < stop_row)[:, None] & in_head
    row_offsets = ((tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP) * SIZE
    query = tl.load(queries + row_offsets[:, None] + columns, mask=in_tile, other=0.0)
    query_positions = (tokens + shift)[:, None]
    head_columns = kv_head * SIZE + columns

    # Online softmax: the highest score so far, and the sums of weights and of weighted values relative to it.
    highest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    weighted = tl.full([ROWS, WIDTH], 0.0, tl.float32)

    # Every row sees position 0, so `highest` is finite from the first turn on. Key tiles start at multiples of KEYS,
    # and one that a row cannot see leaves its state as it was: its arithmetic does not depend on its neighbours.
    end = (stop_row - 1) // GROUP + shift + 1
    for start in range(0, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        written = positions < end
        block = tl.load(blocks + positions // BLOCK_SIZE, mask=written, other=0).to(tl.int64)
        offsets = (block * BLOCK_STRIDE + positions % BLOCK_SIZE * (KV_HEADS * SIZE))[:, None] + head_columns
        # Unwritten slots are never loaded: a weight of 0 would not cancel a NaN.
        readable = written[:, None] & in_head
        key = tl.load(keys + offsets, mask=readable, other=0.0)
        value = tl.load(values + offsets, mask=readable, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(positions[None, :] <= query_positions, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        highest = new_highest

    tl.store(result + row_offsets[:, None] + columns, (weighted / total[:, None]).to(query.dtype), mask=in_tile)
