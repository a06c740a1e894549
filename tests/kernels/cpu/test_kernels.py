"""The cpu kernels agree with the reference, and give a row the same bits in any batch."""

import platform
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from infer.kernels.cpu.backend import CpuKernels
from infer.kernels.cpu.matrix import Format
from infer.kernels.interface import KernelsUnavailable, PagedBatch, SamplingBatch
from infer.kernels.reference import ReferenceKernels
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec
from support.caches import layer_cache

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
HAS_AVX2 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
TARGETS = [
    pytest.param(None, id="native"),
    pytest.param(["-march=x86-64-v3"], id="avx2", marks=[ON_X86, HAS_AVX2]),
    pytest.param(["-march=x86-64"], id="sse2", marks=[ON_X86, pytest.mark.slow]),
]
HEADS = [
    AttentionSpec(4, 2, 6),
    AttentionSpec(3, 3, 8),
    AttentionSpec(7, 1, 16),
    AttentionSpec(9, 3, 64),
    AttentionSpec(2, 2, 80),
    AttentionSpec(4, 1, 96),
    AttentionSpec(8, 2, 128),
    AttentionSpec(2, 1, 256),
    AttentionSpec(100, 1, 2),
    AttentionSpec(3, 1, 7, window=1),
    AttentionSpec(4, 2, 16, window=5),
    AttentionSpec(1, 1, 33, window=64, soft_cap=2.0),
    AttentionSpec(7, 1, 64, window=100),
    AttentionSpec(2, 1, 512, soft_cap=50.0),
]


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(target):
    return CpuKernels(torch.float32, target=target)


@pytest.fixture(autouse=True)
def seed_and_restore_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def random_weight(outputs, inputs, dtype=torch.float32):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


# The matmul

SHAPES = [(1, 1), (301, 24), (24, 37), (96, 576), (1100, 1031), (40, 2500)]


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_matmuls_match_float64(kernels, outputs, inputs, stored):
    gate, up = random_weight(outputs, inputs, stored), random_weight(outputs, inputs, stored)
    plain, gated = kernels.pack(gate), kernels.pack_gated(gate, up)
    for rows in (0, 1, 13, 200):
        x = torch.randn(rows, inputs)
        first, second = x.double() @ gate.double().T, x.double() @ up.double().T
        torch.testing.assert_close(kernels.linear(x, plain), first.float(), atol=2e-5, rtol=1e-5)
        expected = (torch.nn.functional.silu(first) * second).float()
        torch.testing.assert_close(kernels.gated_linear(x, gated), expected, atol=4e-5, rtol=1e-5)


def test_the_gate_is_right_far_from_zero(kernels):
    x = torch.tensor([-1e30, -200, -80, -20, -1e-30, 0, 20, 90, 200, 1e30])[:, None]
    packed = kernels.pack_gated(torch.tensor([[1.0, 0]]), torch.tensor([[0, 1.0]]))
    result = kernels.gated_linear(torch.cat([x, torch.ones_like(x)], dim=1), packed)
    torch.testing.assert_close(result, torch.nn.functional.silu(x), atol=1e-37, rtol=1e-5)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(301, 25), (70, 2100)])
def test_a_matmuls_row_has_the_same_bits_in_any_batch(target, outputs, inputs, stored, precision):
    kernels = CpuKernels(precision, target=target)
    gate, up, x = (
        random_weight(outputs, inputs, stored),
        random_weight(outputs, inputs, stored),
        torch.randn(230, inputs),
    )
    for multiply, packed in (
        (kernels.linear, kernels.pack(gate)),
        (kernels.gated_linear, kernels.pack_gated(gate, up)),
    ):
        whole = multiply(x, packed)
        torch.set_num_threads(1)
        for rows in range(1, 15):
            assert_same_bits(multiply(x[rows : 2 * rows], packed), whole[rows : 2 * rows])
        torch.set_num_threads(7)
        assert_same_bits(multiply(x, packed), whole)
        torch.set_num_threads(2)


def test_weights_are_narrowed_only_when_nothing_is_lost(kernels):
    exact = random_weight(40, 50, torch.bfloat16).float()
    inexact = exact.clone()
    inexact[-1, -1] = 1 + 2**-20
    narrow, wide = kernels.pack(exact), kernels.pack(inexact)
    assert (narrow.format, wide.format) == (Format.BFLOAT16, Format.FLOAT32)
    assert kernels.pack_gated(exact, inexact).format == Format.FLOAT32
    x = torch.randn(20, 50)
    assert_same_bits(kernels.linear(x, narrow)[:, :-1], kernels.linear(x, wide)[:, :-1])


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(301, 37), (40, 2500)])
def test_a_lower_precision_rounds_the_weights(target, precision, outputs, inputs):
    kernels, weight, x = CpuKernels(precision, target=target), random_weight(outputs, inputs), torch.randn(30, inputs)
    packed = kernels.pack(weight)
    assert kernels.dtype == torch.float32
    assert_same_bits(kernels.embed(torch.arange(outputs), packed), weight.to(precision).float())
    seen = x.bfloat16() if packed.format == Format.BFLOAT16_DOT else x
    expected = (seen.double() @ weight.to(precision).double().T).float()
    torch.testing.assert_close(kernels.linear(x, packed), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float64])
def test_embedding_returns_the_rows_that_were_packed(kernels, stored):
    weight, tokens = random_weight(25, 301, stored).T, torch.randint(301, (50,))
    assert_same_bits(kernels.embed(tokens, kernels.pack(weight)), weight[tokens].float())
    assert kernels.embed(tokens[:0], kernels.pack(weight)).shape == (0, 25)


# The norm


@pytest.mark.parametrize("hidden", [2, 24, 37, 576])
@pytest.mark.parametrize("with_update", [False, True])
def test_the_norm_matches_the_reference_and_ignores_other_rows(kernels, hidden, with_update):
    start, update, weight = torch.randn(40, hidden) / 100, torch.randn(40, hidden) / 100, torch.randn(hidden)

    def run(backend, rows):
        residual = start[rows].clone()
        return backend.add_rms_norm(residual, update[rows] if with_update else None, weight, 1e-5), residual

    torch.testing.assert_close(run(kernels, slice(40)), run(REFERENCE, slice(40)))
    assert_same_bits(run(kernels, slice(7, 8))[0], run(kernels, slice(40))[0][7:8])
    assert run(kernels, slice(0))[0].shape == (0, hidden)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_nan_fills_its_own_row_and_no_other(target, precision):
    kernels, weight, x = (
        CpuKernels(precision, target=target),
        random_weight(70, 37, torch.bfloat16),
        torch.randn(20, 37),
    )
    x[5, 0] = x[11, 36] = torch.nan
    for result in (
        kernels.linear(x, kernels.pack(weight)),
        kernels.gated_linear(x, kernels.pack_gated(weight, weight)),
        kernels.add_rms_norm(x.clone(), None, torch.ones(37), 1e-5),
    ):
        assert torch.equal(result.isnan(), x.isnan().any(dim=1, keepdim=True).expand_as(result))


# Attention


class Forest:
    """Sequences that branch off one another, with the projections and rotations of all their positions."""

    def __init__(self, heads, seed, sequences=7, spread=1.0, sinks=False):
        rng = random.Random(seed)
        self.heads, self.qkv, self.branches = heads, [], []
        self.sinks = 2 * spread * torch.randn(heads.query) if sinks else None
        for i in range(sequences):
            parent = rng.randrange(i) if i and rng.random() < 0.8 else None
            trunk = (
                self.qkv[parent] if parent is not None else torch.empty(0, (heads.query + 2 * heads.kv) * heads.size)
            )
            blocks = max(0, len(trunk) // BLOCK_SIZE - rng.choice([0, 0, 1, 5]))
            own = torch.randn(rng.choice([1, 15, 16, 64, 70, 135] if i else [150]), trunk.shape[1])
            own[:, : heads.query * heads.size] *= spread
            self.qkv.append(torch.cat([trunk[: blocks * BLOCK_SIZE], own]))
            self.branches.append((parent, blocks))
        self.lengths = [len(qkv) for qkv in self.qkv]
        angles = torch.rand(max(self.lengths), heads.size // 2) * 7
        self.rotation = torch.cat([angles.cos(), angles.sin()], dim=1)

    def store(self, backend, *, share=True, seed=0):
        """Fill random blocks of a cache that is otherwise NaN. Returns it, the block tables and the queries."""
        counts = [-(-length // BLOCK_SIZE) for length in self.lengths]
        free = random.Random(seed).sample(range(1, sum(counts) + 1), sum(counts))
        cache = layer_cache(backend, len(free) + 1, self.heads)
        tables, queries = np.zeros((len(counts), max(counts)), np.int32), []
        for i, (qkv, (parent, blocks)) in enumerate(zip(self.qkv, self.branches, strict=True)):
            tables[i, : counts[i]] = [free.pop() for _ in range(counts[i])]
            if share and blocks:
                tables[i, :blocks] = tables[parent, :blocks]
            positions = np.arange(len(qkv))
            slots = torch.from_numpy(tables[i, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE)
            queries.append(backend.rotate_and_store(qkv, self.rotation[: len(qkv)], slots, cache, self.heads))
        return cache, tables, queries

    def attend(self, backend, stored, chunks):
        """One step. chunks: (sequence, first position, end) for each of its sequences."""
        cache, tables, queries = stored
        sequences, starts, ends = (np.array(column, np.int32) for column in zip(*chunks, strict=True))
        batch = PagedBatch.of(ends - starts, ends, tables[sequences])
        stacked = torch.cat([queries[i][start:end] for i, start, end in chunks])
        plan = backend.plan_attention(batch, self.heads)
        return backend.attention(stacked, cache, plan, self.heads, self.heads.size**-0.5, self.sinks)

    def random_chunks(self, rng):
        """Decodes and prefill chunks, at the sequences' ends or before them, in any order."""
        chunks = []
        for i in rng.sample(range(len(self.lengths)), rng.randint(2, len(self.lengths))):
            end = rng.choice([self.lengths[i], self.lengths[i], rng.randint(1, self.lengths[i])])
            chunks.append((i, max(0, end - rng.choice([1, 1, 1, 2, 9, 70, 200])), end))
        return chunks


@pytest.mark.parametrize("spread", [1, 30], ids=["flat", "peaked"])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention_matches_the_reference(kernels, heads, spread):
    forest, rng = Forest(heads, seed=heads.size, spread=spread, sinks=heads.query in (3, 4)), random.Random(1)
    ours, theirs = forest.store(kernels), forest.store(REFERENCE)
    torch.testing.assert_close(ours[2], theirs[2])
    for _ in range(3):
        chunks = forest.random_chunks(rng)
        actual, expected = forest.attend(kernels, ours, chunks), forest.attend(REFERENCE, theirs, chunks)
        torch.testing.assert_close(actual, expected, atol=1e-5 * spread, rtol=1e-5)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention_has_the_same_bits_whatever_the_chunks_sharing_blocks_and_threads(kernels, heads):
    forest, rng = Forest(heads, seed=heads.query, sequences=10, spread=8, sinks=heads.query in (3, 4)), random.Random(2)
    torch.set_num_threads(1)
    apart = forest.store(kernels, share=False)
    alone = [forest.attend(kernels, apart, [(i, 0, length)]) for i, length in enumerate(forest.lengths)]
    shared = forest.store(kernels, seed=1)
    for threads in (1, 2, 2, 5, 24):
        torch.set_num_threads(threads)
        chunks = forest.random_chunks(rng)
        expected = torch.cat([alone[i][start:end] for i, start, end in chunks])
        assert_same_bits(forest.attend(kernels, shared, chunks), expected)


@pytest.mark.parametrize(
    "heads", [AttentionSpec(2, 1, 16), AttentionSpec(2, 1, 16, window=30, soft_cap=5.0)], ids=["plain", "window"]
)
@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_a_nan_reaches_just_the_queries_that_see_it(kernels, part, heads):
    forest, position = Forest(heads, seed=3, sequences=1), 70
    forest.qkv[0][position, {"query": 0, "key": 32, "value": 48}[part]] = torch.nan
    result = forest.attend(kernels, forest.store(kernels), [(0, 0, 150)])
    behind, reach = torch.arange(150) - position, 1 if part == "query" else heads.window or 150
    assert torch.equal(result.isnan().any(dim=1), (behind >= 0) & (behind < reach))


def test_the_plan_finds_nested_sharing_in_any_order(kernels):
    """Sharing changes no result, so this reads plan.h's structures."""
    trunk, branch = list(range(10, 18)), list(range(20, 25))
    tables = [
        trunk + branch,
        list(range(30, 43)),
        trunk + list(range(50, 55)),
        trunk + branch[:4] + [60],
        trunk[:6] + [70] * 7,
    ]
    batch = PagedBatch.of([1] * 5, [200] * 5, tables)
    plan = kernels.plan_attention(batch, AttentionSpec(1, 1, 2))
    queries = plan.memory[24 : 24 + 5 * 24].view(np.int32).reshape(5, 6)
    assert queries[:, 2].tolist() == [0, 3, 2, 4, 1]  # the tokens, in their new order
    assert queries[:, 4].tolist() == [0, 3, 2, 1, 0]  # spans of four blocks shared with the one before


def test_a_step_may_have_no_sequences(kernels):
    heads = HEADS[0]
    plan = kernels.plan_attention(PagedBatch.of([], [], []), heads)
    assert kernels.attention(torch.empty(0, 24), layer_cache(kernels, 1, heads), plan, heads, 1).shape == (0, 24)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_a_block_beyond_32_bit_offsets_can_be_copied_and_read_without_touching_the_rest(kernels):
    heads, before = AttentionSpec(8, 8, 128), resident_bytes()
    blocks = 2**31 // (heads.kv * 2 * BLOCK_SIZE * heads.size) + 2
    try:
        cache = kernels.new_cache(blocks, [heads])
    except MemoryError:
        pytest.skip("needs 8 GiB of address space")
    (layer,) = kernels.layer_caches(cache, [heads])
    qkv, slots = torch.randn(1, 3 * 1024), torch.tensor([(blocks - 2) * BLOCK_SIZE])
    queries = kernels.rotate_and_store(qkv, torch.randn(1, 128), slots, layer, heads)
    cache[blocks - 1] = cache[blocks - 2]
    plan = kernels.plan_attention(PagedBatch.of([1], [1], [[blocks - 1]]), heads)
    assert_same_bits(kernels.attention(queries, layer, plan, heads, 1), qkv[:, 2048:])
    assert resident_bytes() - before < 2**26


# Sampling, whose distributions test_sampling.py checks


def test_every_vector_width_draws_the_references_tokens(kernels):
    rows, logits = 300, torch.randn(300, 301) * 3
    options = ([0, 0.7, 1.5], [0, 1, 20], [1, 0.9, 0.2], [0, 0.0, 0.05])
    settings = [torch.tensor(values)[torch.randint(3, (rows,))] for values in options]
    batch = SamplingBatch(settings[0], settings[1].int(), *settings[2:], torch.randint(-(2**62), 2**62, (rows,)), False)
    assert torch.equal(kernels.sample(logits, batch), REFERENCE.sample(logits, batch))


# Bad input


def test_tensors_that_c_would_misread_are_refused(kernels):
    packed = kernels.pack(random_weight(8, 6))
    for x in (torch.randn(3, 7), torch.randn(6, 3).T, torch.randn(3, 6).double(), torch.empty(3, 6, device="meta")):
        with pytest.raises(ValueError, match=r"x must be a contiguous torch.float32 tensor of shape \(3, 6\)"):
            kernels.linear(x, packed)
    with pytest.raises(ValueError, match="pack_gated"):
        kernels.gated_linear(torch.randn(3, 6), packed)
    with pytest.raises(ValueError, match="of one shape"):
        kernels.pack_gated(random_weight(8, 6), random_weight(7, 6))
    with pytest.raises(ValueError, match="not from layer_caches"):
        kernels.store(
            x := torch.ones(1, 32),
            x,
            torch.tensor([0]),
            layer_cache(kernels, 1, AttentionSpec(1, 1, 16)),
            AttentionSpec(1, 1, 32),
        )
    with pytest.raises(KernelsUnavailable, match="up to 512"):
        kernels.new_cache(1, [AttentionSpec(1, 1, 514)])


def test_indices_out_of_range_are_refused(kernels):
    heads = HEADS[0]
    cache = layer_cache(kernels, 2, heads)
    for token in (-1, 8):
        with pytest.raises(IndexError, match=rf"token {token} \(row 1\)"):
            kernels.embed(torch.tensor([0, token]), kernels.pack(random_weight(8, 6)))
    with pytest.raises(IndexError, match="slot 32"):
        kernels.rotate_and_store(torch.randn(1, 48), torch.randn(1, 6), torch.tensor([32]), cache, heads)
    batch = PagedBatch.of([1], [17], [[0, 2]])
    with pytest.raises(IndexError, match="block 2"):
        kernels.attention(torch.randn(1, 24), cache, kernels.plan_attention(batch, heads), heads, 1)
    for field, value in (
        ("lengths", [33]),
        ("query_starts", [0, 18]),
        ("query_starts", [0, 0]),
        ("blocks", [0, -1]),
        ("block_starts", [1]),
        ("block_starts", [-1]),
    ):
        with pytest.raises(ValueError, match="sequence 0"):
            kernels.plan_attention(replace(batch, **{field: np.array(value, np.int32)}), heads)
