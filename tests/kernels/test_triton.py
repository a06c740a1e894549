"""The triton kernels against the reference: on a GPU where there is one, and otherwise under the interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from infer.kernels.interface import BLOCK_SIZE, Heads, KernelsUnavailable, PagedBatch
from infer.kernels.reference import ReferenceKernels
from infer.kernels.triton.backend import TritonKernels

pytest.importorskip("triton")

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
# Against float32 arithmetic on the same inputs: about two roundings of the type. TF32 would miss float32's by far.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
HEADS = [
    Heads(2, 2, 8),
    Heads(9, 3, 64),
    Heads(8, 2, 80),
    Heads(7, 1, 96),
    Heads(8, 1, 128),
    Heads(2, 1, 256),
    Heads(71, 1, 10),  # a group that is larger than a GPU's tile
]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_shape = pytest.mark.parametrize("heads", HEADS, ids=lambda heads: f"{heads.query}-{heads.kv}-{heads.size}")
both_tilings = pytest.mark.parametrize("gpu_tiles", [True, False], ids=["gpu-tiles", "interpreter-tiles"])


def triton_kernels(dtype, gpu_tiles=True):
    """Kernels for DEVICE. The interpreter can run a GPU's tiles, but its own do not fit a GPU."""
    kernels = TritonKernels(DEVICE, dtype)
    if not gpu_tiles and not kernels.interpreted:
        pytest.skip("a GPU never runs the interpreter's tiles")
    kernels.interpreted = not gpu_tiles
    return kernels


def normal(rng, *shape, dtype):
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)).to(DEVICE, dtype)


def paged_batch(counts, lengths, tables):
    padded = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return PagedBatch(np.cumsum([0, *counts], dtype=np.int32), np.array(lengths, np.int32), padded)


def random_step(rng, kernels, heads, counts, lengths):
    """Queries, the middle layer of a cache, and a batch whose sequences share leading blocks with the first.

    Every slot that no sequence owns holds NaN, and so does block 0, which pads the tables.
    """
    needed = [-(-length // BLOCK_SIZE) for length in lengths]
    cache = kernels.new_cache(sum(needed) + 1, 3, heads).fill_(torch.nan)[:, 1]
    free = (1 + rng.permutation(sum(needed))).tolist()
    tables = []
    for length, blocks in zip(lengths, needed, strict=True):
        shared = tables[0][: rng.integers(min(length, lengths[0]) // BLOCK_SIZE + 1)] if tables else []
        tables.append(shared + [free.pop() for _ in range(blocks - len(shared))])
        for index in range(len(shared), blocks):
            used = min(BLOCK_SIZE, length - index * BLOCK_SIZE)
            cache[tables[-1][index], :, :used] = normal(rng, 2, used, heads.kv, heads.size, dtype=kernels.dtype)
    queries = normal(rng, sum(counts), heads.query * heads.size, dtype=kernels.dtype)
    return queries, cache, paged_batch(counts, lengths, tables)


def attend(kernels, queries, cache, batch, heads, scale=None):
    return kernels.attention(queries, cache, kernels.plan_attention(batch, heads), heads, scale or heads.size**-0.5)


def assert_attends_as_reference(kernels, queries, cache, batch, heads, scale=None):
    result = attend(kernels, queries, cache, batch, heads, scale)
    expected = attend(
        ReferenceKernels(CPU, torch.float32), queries.cpu().float(), cache.cpu().float(), batch, heads, scale
    )
    assert result.dtype == kernels.dtype
    tolerance = TOLERANCE[kernels.dtype]
    torch.testing.assert_close(result.cpu().float(), expected, atol=tolerance, rtol=tolerance)


@both_tilings
@every_dtype
@every_shape
def test_attention_agrees_with_the_reference_on_ragged_batches(heads, dtype, gpu_tiles):
    rng = np.random.default_rng([heads.size, dtype.itemsize, gpu_tiles])
    kernels = triton_kernels(dtype, gpu_tiles)
    rows = 24 if gpu_tiles and dtype == torch.float32 else 140  # more than a tile
    chunk = rows * heads.kv // heads.query + 1
    # A long decode, a chunk on top of cached positions, a whole prompt, a one-token prompt and a short decode.
    counts = [1, chunk, int(rng.integers(2, 6)), 1, 1]
    cached = [rng.integers(128, 150), rng.integers(17, 70), 0, 0, rng.integers(16, 40)]
    step = random_step(rng, kernels, heads, counts, np.add(counts, cached).tolist())
    assert_attends_as_reference(kernels, *step, heads)


@every_dtype
def test_attention_is_right_at_the_edges_of_blocks_and_tiles(dtype):
    kernels, heads = triton_kernels(dtype), Heads(4, 1, 16)
    counts, lengths = [1, 1, 1, 16, 17, 4, 2, 1], [128, 15, 16, 16, 17, 64, 65, 33]
    step = random_step(np.random.default_rng(0), kernels, heads, counts, lengths)
    assert_attends_as_reference(kernels, *step, heads)


def test_attention_takes_scores_whose_exponential_would_overflow():
    kernels, heads = triton_kernels(torch.float16), Heads(4, 1, 16)
    step = random_step(np.random.default_rng(1), kernels, heads, [5, 1], [150, 70])
    assert_attends_as_reference(kernels, *step, heads, scale=30.0)


@every_dtype
def test_a_query_gets_the_same_bits_in_a_prefill_as_in_a_decode(dtype, monkeypatch):
    # The interpreter's tl.dot is numpy's matmul, whose BLAS rounds a row differently by its place in the tile.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b.astype(dtype)).sum(axis=1))
    kernels, heads, length = triton_kernels(dtype), Heads(3, 1, 32), 75
    queries, cache, batch = random_step(np.random.default_rng(2), kernels, heads, [length], [length])
    prefilled = attend(kernels, queries, cache, batch, heads)

    positions = [0, 21, 31, 63, 64, 74]
    decodes = paged_batch([1] * 6, [position + 1 for position in positions], [batch.block_tables[0]] * 6)
    assert torch.equal(attend(kernels, queries[positions], cache, decodes, heads), prefilled[positions])


@both_tilings
@every_dtype
@every_shape
def test_rotation_agrees_with_the_reference_and_writes_only_its_slots(heads, dtype, gpu_tiles):
    rng = np.random.default_rng([heads.size, dtype.itemsize, gpu_tiles])
    kernels, tokens = triton_kernels(dtype, gpu_tiles), int(rng.integers(15, 30))
    qkv = normal(rng, tokens, (heads.query + 2 * heads.kv) * heads.size, dtype=dtype)
    angles = 10 * normal(rng, tokens, heads.size // 2, dtype=torch.float32)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    slots = torch.from_numpy(rng.permutation(4 * BLOCK_SIZE)[:tokens]).to(DEVICE)
    cache, expected_cache = (kernels.new_cache(4, 3, heads).fill_(torch.nan) for _ in range(2))

    queries = kernels.rotate_and_store(qkv, rotation, slots, cache[:, 1], heads)
    expected = ReferenceKernels(DEVICE, dtype).rotate_and_store(qkv, rotation, slots, expected_cache[:, 1], heads)

    torch.testing.assert_close(queries, expected)
    torch.testing.assert_close(cache, expected_cache, equal_nan=True)
    torch.testing.assert_close(cache[:, :, 1], expected_cache[:, :, 1], equal_nan=True, atol=0, rtol=0)


def test_blocks_are_reached_beyond_32_bit_offsets():
    kernels, heads = triton_kernels(torch.float16), Heads(2, 1, 16)
    try:  # 4 GiB, of which a CPU touches a page
        cache = kernels.new_cache(4097, 1024, heads)[:, 0]
    except RuntimeError:
        pytest.skip("no room for a cache of 4 GiB")
    last = len(cache) - 1
    assert last * cache.stride(0) >= 2**31
    qkv = normal(np.random.default_rng(3), 1, 4 * heads.size, dtype=torch.float16)
    rotation = torch.ones(1, heads.size, device=DEVICE)

    queries = kernels.rotate_and_store(qkv, rotation, torch.tensor([last * BLOCK_SIZE], device=DEVICE), cache, heads)
    result = attend(kernels, queries, cache, paged_batch([1], [1], [[last]]), heads)

    value = qkv[:, -heads.size :]
    assert torch.equal(cache[last, 1, 0], value)
    assert torch.equal(result, value.repeat(1, 2))  # attention over one position gives its value


def run_python(program, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", program], env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("interpret", ["0", "1"])
def test_runs_on_a_cpu_after_triton_was_imported_and_leaves_it_as_it_was(interpret):
    program = """
import numpy as np, torch, triton, triton.language as tl
from infer.kernels.interface import Heads, PagedBatch
from infer.kernels.triton.backend import TritonKernels

def language():
    return tl.load, tl.core.load, tl.core.reduce, tl.tensor.__add__, triton.JITFunction.__call__

before = language()
kernels, heads = TritonKernels(torch.device("cpu"), torch.float32), Heads(1, 1, 8)
batch = PagedBatch(np.int32([0, 1]), np.int32([2]), np.int32([[0]]))
cache = kernels.new_cache(1, 1, heads)[:, 0]
cache[0, :, 0], cache[0, :, 1] = 1, 4
result = kernels.attention(torch.zeros(1, 8), cache, kernels.plan_attention(batch, heads), heads, 1.0)
print(result.unique().item(), language() == before)
"""
    assert run_python(program, TRITON_INTERPRET=interpret).split() == ["2.5", "True"]


def test_says_how_to_install_triton_where_it_is_missing():
    program = """
import sys, torch
sys.modules["triton"] = None
from infer.kernels.interface import KernelsUnavailable
from infer.kernels.triton.backend import TritonKernels
try:
    TritonKernels(torch.device("cpu"), torch.float32)
except KernelsUnavailable as error:
    print(error)
"""
    assert "pip install" in run_python(program)


@pytest.mark.parametrize(
    ("device", "dtype", "reason"),
    [("mps", torch.float32, "not mps"), ("cpu", torch.bfloat16, "interpreter"), ("cpu", torch.float64, "float64")],
)
def test_refuses_what_it_cannot_run(device, dtype, reason):
    with pytest.raises(KernelsUnavailable, match=reason):
        TritonKernels(torch.device(device), dtype)


@pytest.mark.parametrize(("present", "reason"), [(False, "no CUDA device"), (True, "Tesla T4 is older")])
def test_refuses_a_missing_or_old_gpu(monkeypatch, present, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(KernelsUnavailable, match=reason):
        TritonKernels(torch.device("cuda"), torch.float16)


def test_refuses_heads_that_outgrow_a_tile():
    with pytest.raises(KernelsUnavailable, match="512"):
        triton_kernels(torch.float32).plan_attention(paged_batch([1], [1], [[0]]), Heads(1, 1, 512))
