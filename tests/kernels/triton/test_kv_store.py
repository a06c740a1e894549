"""What the triton kernels write to the cache, and how they copy its blocks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from infer.kernels.interface import HeadNorm, PagedBatch
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec
from support.triton_kernels import DEVICE, assert_close, every_dtype, normal, triton_kernels, wide

pytest.importorskip("triton")

from infer.kernels.triton import launch

LATENT = AttentionSpec(3, 1, 27, latent=21)


def turned(x, angles):
    """RoPE as a product of complex numbers. x: [tokens, heads, size]."""
    pairs = angles.shape[1]
    product = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles[:, None])
    return torch.cat([product.real, product.imag, x[..., 2 * pairs :]], dim=-1)


@pytest.mark.parametrize(
    ("heads", "pairs", "normed", "dtype"),
    [
        (AttentionSpec(4, 2, 512), 256, "all", torch.bfloat16),
        (AttentionSpec(3, 1, 21), 3, "all", torch.float32),
        (AttentionSpec(4, 2, 256), 32, "keys", torch.float16),
        (AttentionSpec(20, 1, 576, latent=512), 32, None, torch.bfloat16),
        (LATENT, 3, "keys", torch.float32),
        (LATENT, 13, None, torch.float32),
    ],
    ids=str,
)
def test_heads_are_normalised_rotated_and_stored_in_a_view_of_a_pool(poisoned, heads, pairs, normed, dtype):
    rng, kernels, tokens = np.random.default_rng(0), triton_kernels(dtype, False, 90), 3
    qkv = normal(rng, tokens, heads.query + heads.stored_heads, heads.size, dtype=dtype)
    angles, weights = (normal(rng, *shape, dtype=torch.float32) for shape in ((tokens, pairs), (2, heads.size)))
    rotation, slots = torch.cat([angles.cos(), angles.sin()], dim=1), torch.tensor([47, 0, 17], device=DEVICE)
    norm = HeadNorm(weights, 0.1, values=normed == "all") if normed else None
    elements = 2 * BLOCK_SIZE * heads.stored_heads * heads.size
    pool = torch.full((3, elements + 48), torch.nan, dtype=dtype, device=DEVICE)
    cache = kernels.layer_caches(pool[:, 16 : 16 + elements], [heads] * 2)[1]

    queries = kernels.rotate_and_store(qkv.flatten(1), rotation, slots, cache, heads, norm)

    parts = list(wide(qkv).tensor_split([heads.query, heads.query + heads.kv], dim=1))
    for at, weight in enumerate([*wide(weights), None][: {None: 0, "keys": 2, "all": 3}[normed]]):
        parts[at] = torch.nn.functional.rms_norm(parts[at], [heads.size], weight, 0.1)
    assert_close(queries, turned(parts[0], wide(angles)).flatten(1), dtype)
    stored = cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE].flatten(1, 2)
    assert_close(stored, torch.cat([turned(parts[1], wide(angles)), parts[2]], dim=1), dtype)
    assert int((~pool.isnan()).sum()) == stored.numel()
    assert torch.equal(kernels.rotate(qkv[:, : heads.query].flatten(1).contiguous(), rotation, heads, norm), queries)


@pytest.mark.parametrize("layout", ["block_major", "layer_major"])
def test_a_latent_layer_has_half_the_room_of_one_with_values(layout):
    kernels, plain = triton_kernels(torch.float16), replace(LATENT, latent=None)
    kernels = kernels.configured(replace(kernels.config, cache_layout=layout))
    for layers, halves in (([LATENT, LATENT], [1, 1]), ([LATENT, plain], [1, 2])):
        views = kernels.layer_caches(cache := kernels.new_cache(4, layers), layers)
        assert [view.shape for view in views] == [(4, count, BLOCK_SIZE, 1, 27) for count in halves]
        assert cache.numel() == sum(view.numel() for view in views)


@every_dtype
def test_blocks_of_any_bytes_are_copied_exactly_in_one_launch(dtype, monkeypatch):
    """They hold every pattern of 16 bits, and so every kind of NaN."""
    kernels, launches, start = triton_kernels(dtype), [], launch.start
    monkeypatch.setattr(launch, "start", lambda *given, **named: (launches.append(given[1]), start(*given, **named)))
    patterns = np.resize(np.random.default_rng(0).permutation(2**16), (8, 22_000)).astype(np.int16)
    bits = torch.from_numpy(patterns.copy()).to(DEVICE)
    pool, staged = bits.view(dtype), torch.zeros_like(bits[:2])
    kernels.copy_blocks(pool, pool, [(0, 7), (1, 4), (2, 3), (1, 5)])
    kernels.copy_blocks(pool, staged.view(dtype), [(6, 1)])
    kernels.copy_blocks(pool, pool, [])
    assert np.array_equal(bits.cpu(), patterns[[0, 1, 2, 2, 1, 1, 6, 0]])
    assert np.array_equal(staged.cpu(), [0 * patterns[0], patterns[6]])
    assert len(launches) == 2
    assert launches[1] > 1


def test_a_view_of_a_pool_is_written_copied_and_read_beyond_32_bit_offsets():
    kernels, heads = triton_kernels(torch.float16), AttentionSpec(2, 1, 24, latent=16)
    try:  # 8 GiB, of which a CPU touches a few pages
        pool = torch.empty(2**18 + 2, 2**14, dtype=torch.float16, device=DEVICE)
    except RuntimeError:
        pytest.skip("no room for a pool of 8 GiB")
    (cache,), last = kernels.layer_caches(pool[:, -BLOCK_SIZE * 24 :], [heads]), len(pool) - 1
    rows, slots = normal(np.random.default_rng(0), 1, 72, dtype=torch.float16), torch.tensor([(last - 1) * BLOCK_SIZE])

    queries = kernels.rotate_and_store(rows, torch.ones(1, 8, device=DEVICE), slots.to(DEVICE), cache, heads)
    kernels.copy_blocks(pool, pool, [(last - 1, last)])
    plan = kernels.plan_attention(PagedBatch.of([1], [1], [[last]]), heads)

    assert torch.equal(cache[last, 0, 0, :, 8:], rows[:, -16:])
    assert torch.equal(kernels.attention(queries, cache, plan, heads, 1.0), rows[:, -16:].repeat(1, 2))
