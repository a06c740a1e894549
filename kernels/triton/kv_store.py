"""Writes keys and values to the KV cache: unchanged, or fused with QK-norm and RoPE from a layer's QKV projection.

If a key is NaN, its value is stored as 0. The key rightly spoils the queries that see it. But 0 * NaN is NaN, so the
value would also spoil the earlier queries in their tile, and with them a prefix that other sequences share.
"""

import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.interface import HeadNorm
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec
from infer.kernels.triton import launch
from infer.kernels.triton.launch_config import Chip, elements_per_program, padded


def store(keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor, heads: AttentionSpec, chip: Chip) -> None:
    """Shapes are those of `Kernels.store`. cache: [blocks, key or value, position, kv head, size]."""
    row_count, rows = len(slots) * heads.kv, elements_per_program(chip) // padded(heads.size)
    launch.start(
        _store_kernel,
        -(-row_count // rows),
        keys=keys.contiguous(),
        values=values.contiguous(),
        slots=slots.contiguous(),
        cache=cache,
        block_stride=cache.stride(0),
        row_count=row_count,
        KV_HEADS=heads.kv,
        SIZE=heads.size,
        BLOCK_SIZE=BLOCK_SIZE,
        WIDTH=padded(heads.size),
        ROWS=rows,
    )


def rotate_and_store(
    qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor, heads: AttentionSpec, norm: HeadNorm | None, chip: Chip
) -> Tensor:
    """Shapes are those of `Kernels.rotate_and_store`."""
    queries, pairs = qkv.new_empty(len(qkv), heads.query * heads.size), rotation.shape[1] // 2
    row_count, rows = qkv.numel() // heads.size, elements_per_program(chip) // padded(heads.size)
    launch.start(
        _rotary_kernel,
        -(-row_count // rows),
        qkv=qkv,
        rotation=rotation.contiguous(),
        norm_weights=norm.weights if norm else None,
        slots=slots.contiguous(),
        queries=queries,
        cache=cache,
        block_stride=cache.stride(0),
        row_count=row_count,
        eps=norm.eps if norm else 0.0,
        QUERY_HEADS=heads.query,
        KV_HEADS=heads.kv,
        SIZE=heads.size,
        PAIRS=pairs,
        BLOCK_SIZE=BLOCK_SIZE,
        PAIRS_WIDTH=padded(2 * pairs) // 2,
        REST_WIDTH=padded(heads.size - 2 * pairs),
        ROWS=rows,
    )
    return queries


# Triton would otherwise compile again for a count that is a multiple of 16, or for slots cut from a larger buffer.
@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["slots"])
def _store_kernel(
    keys: tl.tensor,  # [tokens, KV_HEADS, SIZE]
    values: tl.tensor,  # the same
    slots: tl.tensor,  # [tokens] int64
    cache: tl.tensor,  # [blocks, 2, BLOCK_SIZE, KV_HEADS, SIZE], with blocks `block_stride` apart
    block_stride: int,
    row_count: tl.int32,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS rows, each one head of one token."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    starts, inside = rows.to(tl.int64) * SIZE, (rows < row_count) & (columns < SIZE)
    key, value = tl.load(keys + starts + columns, mask=inside), tl.load(values + starts + columns, mask=inside)
    its_key = tl.load(keys + starts, mask=rows < row_count).to(tl.float32)
    slot = tl.load(slots + rows // KV_HEADS, mask=rows < row_count)
    target = cache + slot // BLOCK_SIZE * block_stride + (slot % BLOCK_SIZE * KV_HEADS + rows % KV_HEADS) * SIZE
    tl.store(target + columns, key, mask=inside)
    value = tl.where(its_key == its_key, value.to(tl.float32), 0.0).to(value.dtype)
    tl.store(target + BLOCK_SIZE * KV_HEADS * SIZE + columns, value, mask=inside)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["slots"])
def _rotary_kernel(
    qkv: tl.tensor,  # [tokens, QUERY_HEADS + 2 * KV_HEADS, SIZE]
    rotation: tl.tensor,  # [tokens, 2 * PAIRS]
    norm_weights: tl.tensor,  # [2, SIZE], or None
    slots: tl.tensor,
    queries: tl.tensor,  # [tokens, QUERY_HEADS, SIZE]
    cache: tl.tensor,
    block_stride: int,
    row_count: tl.int32,
    eps: tl.float32,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAIRS_WIDTH: tl.constexpr,
    REST_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS rows of `qkv`, each one head of one token, be it a query, a key or a value.

    A row has three parts: the first of each pair, the second, and the rest, which is not rotated.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (rows // (QUERY_HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = rows % (QUERY_HEADS + 2 * KV_HEADS)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    columns, rest_columns = tl.arange(0, PAIRS_WIDTH)[None, :], 2 * PAIRS + tl.arange(0, REST_WIDTH)[None, :]
    inside, in_rest = (rows < row_count) & (columns < PAIRS), (rows < row_count) & (rest_columns < SIZE)

    source = qkv + rows.to(tl.int64) * SIZE
    x = tl.load(source + columns, mask=inside, other=0.0).to(tl.float32)
    y = tl.load(source + PAIRS + columns, mask=inside, other=0.0).to(tl.float32)
    if 2 * PAIRS < SIZE:
        rest = tl.load(source + rest_columns, mask=in_rest, other=0.0).to(tl.float32)
    if norm_weights is not None:
        squares = tl.sum(x * x + y * y, axis=1)[:, None]
        if 2 * PAIRS < SIZE:
            squares += tl.sum(rest * rest, axis=1)[:, None]
        scale, weights = tl.rsqrt(squares / SIZE + eps), norm_weights + tl.where(is_query, 0, SIZE)
        x = tl.where(is_value, x, x * scale * tl.load(weights + columns, mask=inside))
        y = tl.where(is_value, y, y * scale * tl.load(weights + PAIRS + columns, mask=inside))
        if 2 * PAIRS < SIZE:
            rest = tl.where(is_value, rest, rest * scale * tl.load(weights + rest_columns, mask=in_rest))

    angles = rotation + token * 2 * PAIRS + columns
    cos, sin = tl.load(angles, mask=inside), tl.load(angles + PAIRS, mask=inside)
    its_key = tl.load(source - KV_HEADS * SIZE, mask=is_value & (rows < row_count), other=0.0).to(tl.float32)
    first = tl.where(is_value, tl.where(its_key == its_key, x, 0.0), x * cos - y * sin)
    second = tl.where(is_value, tl.where(its_key == its_key, y, 0.0), y * cos + x * sin)

    slot = tl.load(slots + token, mask=rows < row_count)
    row_in_block = (tl.where(is_value, BLOCK_SIZE, 0) + slot % BLOCK_SIZE) * KV_HEADS + (head - QUERY_HEADS) % KV_HEADS
    as_query = queries + (token * QUERY_HEADS + head) * SIZE
    in_cache = cache + slot // BLOCK_SIZE * block_stride + row_in_block * SIZE
    _put(first, as_query + columns, in_cache + columns, is_query, inside)
    _put(second, as_query + PAIRS + columns, in_cache + PAIRS + columns, is_query, inside)
    if 2 * PAIRS < SIZE:
        rest = tl.where(its_key == its_key, rest, 0.0)
        _put(rest, as_query + rest_columns, in_cache + rest_columns, is_query, in_rest)


@triton.jit
def _put(part: tl.tensor, as_query: tl.tensor, in_cache: tl.tensor, is_query: tl.tensor, inside: tl.tensor) -> None:
    """Two stores, because a tl.where between pointers loses their alignment, and with it the wide stores."""
    rounded = part.to(as_query.dtype.element_ty)
    tl.store(as_query, rounded, mask=inside & is_query)
    tl.store(in_cache, rounded, mask=inside & ~is_query)
