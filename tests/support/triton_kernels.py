"""The triton kernels for tests: on a GPU where there is one, and otherwise under the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from infer.kernels.interface import PagedBatch
from infer.kernels.reference import ReferenceKernels
from infer.kernels.specs import BLOCK_SIZE
from infer.kernels.triton.backend import TritonKernels
from infer.kernels.triton.launch_config import Chip

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
REFERENCE = ReferenceKernels(CPU, torch.float32)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Against float32 arithmetic on the same inputs: about two roundings of the type. TF32 would miss float32's by far.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def triton_kernels(dtype, deterministic=False, architecture=None):
    """The interpreter can run any architecture's tiles. A GPU runs its own."""
    chip = Chip(architecture, 2) if architecture and DEVICE == CPU else None
    return TritonKernels(DEVICE, dtype, deterministic, chip)


def normal(rng, *shape, dtype):
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)).to(DEVICE, dtype)


def wide(tensor):
    return tensor.to(CPU, torch.float32, copy=True)


def assert_close(result, expected, dtype):
    assert result.dtype == dtype
    torch.testing.assert_close(wide(result), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def sum_rows_alike(monkeypatch):
    """The interpreter's tl.dot is numpy's matmul, whose BLAS rounds a row differently by its place in the tile."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b.astype(dtype)).sum(axis=1))


def random_batch(rng, counts, longest):
    """Each sequence may take the leading blocks of an earlier one. No sequence has block 0."""
    lengths, tables, used = [], [], 0
    for count in counts:
        table = []
        if tables and rng.random() < 0.75:
            parent = rng.integers(len(tables))
            whole = lengths[parent] // BLOCK_SIZE
            table = tables[parent][: rng.choice([whole, rng.integers(whole + 1)])]
        own = (
            rng.choice([0, 1, 16, rng.integers(1, 40)]) if table else rng.choice([1, 64, *rng.integers(1, longest, 3)])
        )
        lengths.append(int(max(count, len(table) * BLOCK_SIZE + own)))
        fresh = -(-lengths[-1] // BLOCK_SIZE) - len(table)
        tables.append(table + list(range(used, used := used + fresh)))
    scattered = 1 + rng.permutation(used)
    return PagedBatch.of(counts, lengths, [scattered[table] for table in tables])


def first_seen(batch, sequence, window):
    first_query = batch.lengths[sequence] - np.diff(batch.query_starts)[sequence]
    return max(0, first_query + 1 - window) if window else 0


def with_stale_blocks(rng, batch, window):
    """Blocks that lie before all their sequences' windows get numbers that the batch has elsewhere, or 0.

    Sharers keep the same ones. Often it is the number that another sequence has at the same place.
    """
    tables = np.split(batch.blocks, batch.block_starts[1:])
    live = {block for i, table in enumerate(tables) for block in table[first_seen(batch, i, window) // BLOCK_SIZE :]}
    stale = {}
    for table in tables:
        other = tables[rng.integers(len(tables))]
        for place, block in enumerate(table):
            if block not in live:
                alike = place < len(other) and rng.random() < 0.8
                stale.setdefault(block, other[place] if alike else rng.choice([0, rng.choice(batch.blocks)]))
    return replace(batch, blocks=np.array([stale.get(block, block) for block in batch.blocks], np.int32))


def slots_of(batch, sequence, window=None):
    """Those that any of its queries sees."""
    positions = np.arange(first_seen(batch, sequence, window), batch.lengths[sequence])
    return batch.blocks[batch.block_starts[sequence] + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
