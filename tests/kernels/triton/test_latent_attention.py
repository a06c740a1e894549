"""Latent attention on the triton kernels, against attention over each head's own keys and values."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from infer.kernels.interface import PagedBatch
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec
from infer.kernels.staging import StaticBuffer
from support.caches import layer_cache
from support.triton_kernels import (
    DEVICE,
    assert_close,
    normal,
    random_batch,
    slots_of,
    sum_rows_alike,
    triton_kernels,
    wide,
)

pytest.importorskip("triton")

SCALE = 0.1


def latent(query, lead, size):
    return AttentionSpec(query, 1, lead + size, latent=size)


def stored(rng, kernels, heads, batch):
    """A key for each slot, and a cache that has those of the batch, and NaN elsewhere."""
    blocks = int(batch.blocks.max()) + 1
    keys, cache = normal(rng, blocks * BLOCK_SIZE, heads.size, dtype=kernels.dtype), layer_cache(kernels, blocks, heads)
    slots = np.unique(np.hstack([slots_of(batch, sequence) for sequence in range(len(batch.lengths))]))
    slots = torch.from_numpy(slots).to(DEVICE, torch.int64)
    kernels.store(keys[slots], keys[slots], slots, cache, heads)
    return keys, cache


def attend(kernels, queries, cache, batch, heads, static=None):
    plan = kernels.plan_attention(batch, heads, static)
    return kernels.attention(queries, cache, plan.crowded() if static else plan, heads, SCALE)


def one_query_at_a_time(queries, keys, batch, heads):
    results, queries, keys = [], wide(queries).double(), wide(keys).double()
    for sequence, stop in enumerate(batch.query_starts[1:]):
        slots = slots_of(batch, sequence)
        for token in range(batch.query_starts[sequence], stop):
            seen = keys[slots[: len(slots) - (stop - 1 - token)]]
            weights = (SCALE * queries[token].view(heads.query, -1) @ seen.T).softmax(dim=1)
            results.append((weights @ seen[:, -heads.latent :]).flatten())
    return torch.stack(results).float()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("carried", [False, True], ids=["merged", "carried"])
@pytest.mark.parametrize(
    ("heads", "dtype", "architecture"),
    [
        (latent(3, 6, 21), torch.float32, None),
        (latent(20, 64, 512), torch.bfloat16, None),
        slow(latent(5, 40, 8), torch.float16, 90),
        slow(latent(4, 0, 32), torch.float32, 80),
        slow(latent(8, 64, 512), torch.float16, 90),
        slow(latent(20, 64, 512), torch.bfloat16, 86),
        slow(latent(16, 64, 512), torch.float16, 75),
        slow(latent(128, 64, 512), torch.bfloat16, 90),
    ],
    ids=str,
)
def test_decodes_and_prompts_agree_on_random_ragged_batches(poisoned, heads, dtype, architecture, carried):
    rng, kernels = np.random.default_rng([heads.query, carried]), triton_kernels(dtype, carried, architecture)
    batch = random_batch(rng, rng.permutation([1, 1, 1, 1, 2, 140 // heads.query + 1]), 200)
    keys, cache = stored(rng, kernels, heads, batch)
    queries = normal(rng, batch.query_starts[-1], heads.query * heads.size, dtype=dtype)
    result = attend(kernels, queries, cache, batch, heads, StaticBuffer(DEVICE, 2**16) if carried else None)
    assert_close(result, one_query_at_a_time(queries, keys, batch, heads), dtype)


def test_it_is_the_attention_of_heads_whose_keys_and_values_are_projected_from_the_latent(poisoned):
    """As DeepSeek-V2's paper has it. The shared prefix and the long decode's own blocks are both split."""
    rng, kernels, heads = np.random.default_rng(0), triton_kernels(torch.float32), latent(3, 4, 24)
    trunk = list(range(1, 21))
    batch = PagedBatch.of([1, 1], [630, 321], [[*trunk, *range(30, 50)], [*trunk, 21]])
    assert kernels.plan_attention(batch, heads).parts == 2 * 2 + 2 + 1
    keys, cache = stored(rng, kernels, heads, batch)
    to_keys, to_values = (wide(normal(rng, 3, 7, 24, dtype=torch.float32)) / 5 for _ in range(2))
    rotated, plain = (wide(normal(rng, 2, 3, size, dtype=torch.float32)) for size in (4, 7))

    absorbed = torch.cat([rotated, torch.einsum("thd,hdl->thl", plain, to_keys)], dim=2).flatten(1).to(DEVICE)
    attended = wide(attend(kernels, absorbed, cache, batch, heads, StaticBuffer(DEVICE, 2**16))).view(2, 3, 24)
    for token, result in enumerate(torch.einsum("thl,hdl->thd", attended, to_values)):
        shared, latents = wide(keys)[slots_of(batch, token)].split([4, 24], dim=1)
        own_keys = torch.cat([shared.expand(3, -1, -1), latents @ to_keys.mT], dim=2)
        query = torch.cat([rotated[token], plain[token]], dim=1)[:, None]
        expected = functional.scaled_dot_product_attention(query, own_keys, latents @ to_values.mT, scale=SCALE)
        assert_close(result, expected[:, 0], torch.float32)


@pytest.mark.parametrize(("query", "architecture"), [(3, None), slow(20, 90), slow(32, 90)])
def test_a_query_has_the_same_bits_in_a_prompt_a_decode_and_a_shared_pass(poisoned, query, architecture, monkeypatch):
    sum_rows_alike(monkeypatch)
    rng, kernels = np.random.default_rng(0), triton_kernels(torch.bfloat16, True, architecture)
    heads, table = latent(query, 6, 24), range(1, 11)
    prompt = PagedBatch.of([30], [150], [table])
    _, cache = stored(rng, kernels, heads, prompt)
    queries = normal(rng, 30, query * heads.size, dtype=torch.bfloat16)
    expected = attend(kernels, queries, cache, prompt, heads)
    for tokens in ([29], [0, 7, 8, 20, 29]):
        decodes = PagedBatch.of([1] * len(tokens), np.add(tokens, 121), [table] * len(tokens))
        assert torch.equal(attend(kernels, queries[tokens], cache, decodes, heads), expected[tokens])


@pytest.mark.parametrize("rotating", [False, True])
def test_a_token_that_is_nan_reaches_just_the_queries_that_see_it(rotating):
    kernels, heads = triton_kernels(torch.float16), latent(2, 8, 24)
    rows, cache = normal(np.random.default_rng(0), 30, 3 * 32, dtype=torch.float16), layer_cache(kernels, 2, heads)
    rows[20], slots = torch.nan, torch.arange(30, device=DEVICE)
    if rotating:
        kernels.rotate_and_store(rows, torch.ones(30, 8, device=DEVICE), slots, cache, heads)
    else:
        kernels.store(rows[:, 64:], rows[:, 64:], slots, cache, heads)
    result = attend(kernels, rows[:, :64].contiguous(), cache, PagedBatch.of([30], [30], [[0, 1]]), heads)
    assert torch.equal(result.isnan(), (slots >= 20)[:, None].expand_as(result))


def test_a_recorded_launch_serves_later_plans_of_its_size(poisoned):
    """A graph keeps the first plan's grids and scratch memory, and only the buffer's contents change."""
    rng, kernels, heads = np.random.default_rng(0), triton_kernels(torch.float32), latent(20, 4, 16)
    static, trunk = StaticBuffer(DEVICE, 2**16), list(range(1, 9))
    first = kernels.plan_attention(PagedBatch.of([1] * 4, [1] * 4, [[0]] * 4), heads, static)
    batch = PagedBatch.of([1, 2, 1], [129, 40, 450], [[*trunk, 9], [10, 11, 12], [*trunk, *range(20, 41)]])
    keys, cache = stored(rng, kernels, heads, batch)
    queries = normal(rng, 4, 20 * heads.size, dtype=torch.float32)
    kernels.plan_attention(batch, heads, static)
    result = kernels.attention(queries, cache, first, heads, SCALE)
    assert_close(result, one_query_at_a_time(queries, keys, batch, heads), torch.float32)
