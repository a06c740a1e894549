"""The rotary embedding and the write to the KV cache, in one pass over a layer's projections."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.interface import BLOCK_SIZE, Heads
from infer.kernels.triton import launch
from infer.kernels.triton.settings import Chip, elements_per_program, padded


def rotate_and_store(qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor, heads: Heads, chip: Chip) -> Tensor:
    """Shapes are those of `Kernels.rotate_and_store`. cache: [blocks, key or value, position, kv head, size]."""
    queries = qkv.new_empty(len(qkv), heads.query * heads.size)
    row_count, rows = qkv.numel() // heads.size, elements_per_program(chip) // padded(heads.size)
    launch.start(
        _rotary_kernel,
        -(-row_count // rows),
        qkv=qkv,
        rotation=rotation.contiguous(),
        slots=slots.contiguous(),
        queries=queries,
        cache=cache,
        block_stride=cache.stride(0),
        row_count=row_count,
        QUERY_HEADS=heads.query,
        KV_HEADS=heads.kv,
        SIZE=heads.size,
        BLOCK_SIZE=BLOCK_SIZE,
        HALF_WIDTH=padded(heads.size) // 2,
        ROWS=rows,
    )
    return queries


# Triton would otherwise compile again for a count that is a multiple of 16, or for slots cut from a larger buffer.
@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["slots"])
def _rotary_kernel(
    qkv: tl.tensor,  # [tokens, QUERY_HEADS + 2 * KV_HEADS, SIZE]
    rotation: tl.tensor,  # [tokens, SIZE]
    slots: tl.tensor,  # [tokens] int64
    queries: tl.tensor,  # [tokens, QUERY_HEADS, SIZE]
    cache: tl.tensor,  # [blocks, 2, BLOCK_SIZE, KV_HEADS, SIZE], with blocks `block_stride` apart
    block_stride: int,
    row_count: tl.int32,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS rows of `qkv`, each one head of one token, be it a query, a key or a value."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (rows // (QUERY_HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = rows % (QUERY_HEADS + 2 * KV_HEADS)
    is_value = head >= QUERY_HEADS + KV_HEADS
    columns = tl.arange(0, HALF_WIDTH)[None, :]
    inside = (rows < row_count) & (columns < SIZE // 2)

    source = qkv + rows.to(tl.int64) * SIZE + columns
    first, second = tl.load(source, mask=inside), tl.load(source + SIZE // 2, mask=inside)
    angles = rotation + token * SIZE + columns
    cos, sin = tl.load(angles, mask=inside), tl.load(angles + SIZE // 2, mask=inside)
    x, y = first.to(tl.float32), second.to(tl.float32)
    # A key that is NaN spoils the queries that see it. Its value would spoil earlier ones in their tile as well, and
    # with them a prefix that other rows share, since a weight of 0 does not cancel it. So it is stored as 0.
    its_key = tl.load(qkv + (rows - KV_HEADS).to(tl.int64) * SIZE, mask=is_value & (rows < row_count)).to(tl.float32)
    first = tl.where(is_value, tl.where(its_key == its_key, x, 0.0), x * cos - y * sin).to(first.dtype)
    second = tl.where(is_value, tl.where(its_key == its_key, y, 0.0), y * cos + x * sin).to(second.dtype)

    # Two pairs of stores, because a tl.where between pointers loses their alignment, and with it the wide stores.
    target = queries + (token * QUERY_HEADS + head) * SIZE + columns
    tl.store(target, first, mask=inside & (head < QUERY_HEADS))
    tl.store(target + SIZE // 2, second, mask=inside & (head < QUERY_HEADS))

    slot = tl.load(slots + token, mask=rows < row_count)
    row_in_block = (tl.where(is_value, BLOCK_SIZE, 0) + slot % BLOCK_SIZE) * KV_HEADS + (head - QUERY_HEADS) % KV_HEADS
    target = cache + slot // BLOCK_SIZE * block_stride + row_in_block * SIZE + columns
    tl.store(target, first, mask=inside & (head >= QUERY_HEADS))
    tl.store(target + SIZE // 2, second, mask=inside & (head >= QUERY_HEADS))
