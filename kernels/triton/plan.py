"""Cuts a step's queries into tiles on the host, so that no program has to search for its work."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from infer.kernels.interface import Heads, PagedBatch
from infer.kernels.triton.tiling import Tiling


@dataclass(frozen=True)
class AttentionPlan:
    """A step's tiles, on the device.

    For one KV head, the step's queries are rows: row r is head r % group of token r // group. A tile is a run of one
    sequence's rows. It may begin or end inside a token, so that no group size wastes any. Its four fields are:

    0. its first row;
    1. the row after its last;
    2. what to add to a token's index in the step to get its position in the sequence;
    3. where its sequence's blocks begin in `block_tables`.

    Every size of the step is in these tensors or in the grid, where the compiler cannot specialise on it.
    """

    tiles: Tensor  # [tiles, 4] int32
    block_tables: Tensor  # [sequences * blocks of the longest] int32
    tiling: Tiling


def plan_tiles(batch: PagedBatch, heads: Heads, tiling: Tiling, device: torch.device) -> AttentionPlan:
    group = heads.query // heads.kv
    starts, ends = batch.query_starts[:-1] * group, batch.query_starts[1:] * group
    counts = -((starts - ends) // tiling.query_rows)
    sequence = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence]

    first = starts[sequence] + within * tiling.query_rows
    stop = np.minimum(first + tiling.query_rows, ends[sequence])
    shift = (batch.lengths - batch.query_starts[1:])[sequence]
    tiles = np.stack([first, stop, shift, sequence * batch.block_tables.shape[1]], axis=1)
    # Tiles with the most keys go first, so that the short ones fill the device's idle end.
    tiles = tiles[np.argsort(-((stop - 1) // group + shift), kind="stable")]

    # A copy from pinned memory does not wait for the device, and torch keeps the buffer until it is done.
    staged = torch.empty(tiles.size + batch.block_tables.size, dtype=torch.int32, pin_memory=device.type == "cuda")
    np.concatenate([tiles.ravel(), batch.block_tables.ravel()], out=staged.numpy())
    sent = staged.to(device, non_blocking=True)
    return AttentionPlan(sent[: tiles.size].view(tiles.shape), sent[tiles.size :], tiling)
