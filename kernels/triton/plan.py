"""Builds attention's plan on the host: a table of tasks, so that no program has to search for its work.

The step's tokens, in the plan's own order, are its members. For one KV head the queries are rows: row r is head r %
group of member r // group. A task is a tile of rows against a range of keys. A tile may begin or end inside a member,
so no GQA group size wastes rows.

A prefill's rows go through all their keys in one task. A decode's may go through them in parts, as in cascade
attention: first the shared prefixes, each read once for a run of members, and then its own blocks. The parts are joined
in one of two ways.

- Merged, as in Flash-Decoding: they run in parallel, long ones are split further to fill the GPU, and a last kernel
  combines them.
- Carried, for --deterministic: each resumes the online softmax where the last left it. A query then does the same
  arithmetic in the same order, whether or not its prefix is shared, and in prefill as in decode.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.kernels.interface import PagedBatch
from infer.kernels.specs import AttentionSpec
from infer.kernels.staging import StaticBuffer, StaticBufferTooSmall, upload
from infer.kernels.triton.launch_config import LaunchConfig, Tile
from infer.kernels.triton.shared_prefix import LEVELS, Ints, Level, find_levels

# The table is int32: a header, the members, the block tables and each pass's tasks.
HEADER = 2 * (LEVELS + 1)  # for each pass, where its tasks begin and how many they are
TOKEN, POSITION, FIRST_PART, PART_COUNT = range(MEMBER := 4)
FIRST_ROW, STOP_ROW, FIRST_KEY, STOP_KEY, BLOCKS, PART, CARRIES_ON = range(TASK := 7)
WHOLE = -1  # as a task's PART: it finishes its rows, and writes their result

_TASKS_PER_PROCESSOR = 4  # the number that splitting aims at
_SHORTEST_SPLIT = 256  # keys
_MOST_SPLITS = 32


class Pass(NamedTuple):
    """One launch. Its programs loop over its tasks, so any number of programs is correct."""

    number: int
    tile: Tile
    programs: int


class AttentionPlan(NamedTuple):
    table: Tensor
    passes: list[Pass]
    parts: int  # how many to allocate, each a partial softmax for all of one member's heads
    merged_members: int  # this many leading members may have parts to merge
    carried: bool

    def crowded(self) -> "AttentionPlan":
        """For checks: the plan with so few programs that each takes several tasks, as in a large CUDA graph."""
        return self._replace(passes=[each._replace(programs=3) for each in self.passes])


class Planner:
    """For a step of `tokens` tokens, which choose the tiles."""

    def __init__(self, device: torch.device, config: LaunchConfig, heads: AttentionSpec, tokens: int) -> None:
        self._device = device
        self._chip = chip = config.chip
        self._heads = heads
        self._carried = config.deterministic
        self._group = heads.query // heads.kv
        narrow, self._wide = config.attention_tiles(heads, tokens)
        self._own = self._wide if self._carried else narrow  # for a decode's own blocks
        self._own_tiles = -(-self._group // self._own.rows)
        # Where one decode's heads fill whole wide tiles, as DeepSeek's do, sharing a tile would save no reads.
        self._levels = 0 if heads.latent and self._own_tiles * self._wide.rows == self._group else LEVELS
        self._unit = self._wide.columns  # key ranges begin at its multiples, so a key is always in the same tile
        self._enough_tasks = -(-_TASKS_PER_PROCESSOR * chip.processors // heads.kv)

    def plan(self, batch: PagedBatch, static: StaticBuffer | None) -> AttentionPlan:
        counts = np.diff(batch.query_starts)
        decodes, prefills = np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)
        starts, lengths = batch.block_starts.astype(np.int64), batch.lengths.astype(np.int64)
        levels: list[Level] = []
        if self._levels:
            order, levels = find_levels(batch.blocks, starts[decodes], lengths[decodes], self._unit, self._heads.window)
            decodes = decodes[order]
        sequences = np.append(decodes, prefills)
        owners, within = _spread(counts[sequences])
        owners = sequences[owners]
        members = np.zeros((MEMBER, len(owners)), np.int64)
        members[TOKEN] = batch.query_starts[owners] + within
        members[POSITION] = (lengths - counts)[owners] + within

        *shared, own = self._decode_tasks(members[:, : len(decodes)], levels)
        whole = self._prefill_tasks(members[POSITION], np.flatnonzero(within == 0)[len(decodes) :])
        parts = members[PART_COUNT].clip(max=1) if self._carried else members[PART_COUNT]
        members[FIRST_PART] = parts.cumsum() - parts
        if self._carried:
            unused = [whole[:, :0]] * (self._levels - len(shared))
            passes = [(self._wide, tasks) for tasks in (*unused, *shared, np.hstack([own, whole]))]
        else:
            passes = [(self._wide, np.hstack([*shared, whole])), (self._own, own)]

        header = np.zeros(HEADER, np.int64)
        sections: list[NDArray[Any]] = [members.T.ravel(), batch.blocks]
        for number, (_, tasks) in enumerate(passes):
            tasks[BLOCKS] = HEADER + members.size + starts[owners[tasks[FIRST_ROW] // self._group]]
            header[2 * number : 2 * number + 2] = HEADER + sum(map(len, sections)), tasks.shape[1]
            # The longest tasks go first, so that the short ones fill the idle processors at the end.
            sections.append(tasks.T[np.argsort(tasks[FIRST_KEY] - tasks[STOP_KEY])].ravel())
        (table,) = upload(self._device, np.concatenate([header, *sections], dtype=np.int32), static=static)
        if static:
            most_decodes = min(len(owners), static.most_decodes or len(owners))
            if len(decodes) > most_decodes:
                raise StaticBufferTooSmall
            return self._static_plan(table, len(owners), most_decodes, [tile for tile, _ in passes])
        needed = [Pass(n, tile, tasks.shape[1] * self._heads.kv) for n, (tile, tasks) in enumerate(passes)]
        merged = 0 if self._carried else len(decodes)
        return AttentionPlan(table, [each for each in needed if each.programs], int(parts.sum()), merged, self._carried)

    def _static_plan(self, table: Tensor, tokens: int, decodes: int, tiles: list[Tile]) -> AttentionPlan:
        """For a CUDA graph: grids and scratch space for any batch of these tokens and up to these decodes."""
        likely = (tokens + self._enough_tasks) * self._heads.kv
        passes = [Pass(n, tile, min(likely, self._chip.processors * 256 // tile.rows)) for n, tile in enumerate(tiles)]
        if self._carried:
            return AttentionPlan(table, passes, decodes if self._levels else 0, 0, True)
        # A level gives a member one part, and splitting it adds fewer than `_enough_tasks` tiles' worth.
        shared = self._levels * (decodes + -(-self._enough_tasks * self._wide.rows // self._group))
        from_splits = -(-self._enough_tasks // self._own_tiles)
        merged = decodes if self._levels else min(decodes, from_splits)  # without levels, only those that are split
        return AttentionPlan(table, passes, shared + merged + from_splits, decodes, False)

    def _decode_tasks(self, members: Ints, levels: list[Level]) -> list[Ints]:
        """The tasks for each level of shared prefix, and last for the members' own blocks. Fills in PART_COUNT."""
        positions, parts, count = members[POSITION], members[PART_COUNT], members.shape[1]
        reached, by_level = np.zeros(count, np.int64), []
        own = Level(np.arange(count), positions + 1)
        for level in (*levels, own):
            firsts, sizes = level.firsts, np.diff(level.firsts, append=count)
            tile = self._own if level is own else self._wide
            begins = reached[firsts]
            if self._heads.window and count:
                begins = np.maximum(begins, self._first_key(np.minimum.reduceat(positions, firsts)))
            keys = np.maximum(level.depths - begins, 0)
            split_size = self._split_size(keys, -(-sizes * self._group // tile.rows))
            splits = -(-keys // split_size)
            run, split = _spread(splits)

            tasks = np.zeros((TASK, len(run)), np.int64)
            tasks[FIRST_ROW], tasks[STOP_ROW] = firsts[run] * self._group, (firsts + sizes)[run] * self._group
            tasks[FIRST_KEY] = begins[run] + split * split_size[run]
            tasks[STOP_KEY] = np.minimum(tasks[FIRST_KEY] + split_size[run], level.depths[run])
            if self._carried:
                tasks[PART], tasks[CARRIES_ON] = WHOLE if level is own else 0, parts[firsts[run]] > 0
            else:
                tasks[PART] = parts[firsts[run]] + split
            by_level.append(_in_tiles(tasks, tile.rows))
            parts += np.repeat(splits, sizes)
            reached = np.maximum(reached, np.repeat(level.depths, sizes))
        if self._heads.latent:  # a part may be as large as 200 keys, so a member that would have one has none
            alone = parts == 1
            by_level[-1][PART, alone[by_level[-1][FIRST_ROW] // self._group]], parts[alone] = WHOLE, 0
        return by_level

    def _split_size(self, keys: Ints, tiles: Ints) -> Ints:
        """For each run of members, how many of its keys go into one task."""
        if self._carried:
            return np.maximum(keys, 1)
        even_share = max(_SHORTEST_SPLIT, -(-int(keys @ tiles) // self._enough_tasks))
        split_size: Ints = np.maximum(even_share, -(-keys // _MOST_SPLITS))
        return split_size + -split_size % self._unit

    def _prefill_tasks(self, positions: Ints, firsts: Ints) -> Ints:
        tasks = np.zeros((TASK, len(firsts)), np.int64)
        if len(firsts):
            tasks[FIRST_ROW] = firsts * self._group
            tasks[STOP_ROW] = np.append(firsts[1:], len(positions)) * self._group
            tasks = _in_tiles(tasks, self._wide.rows)
            tasks[FIRST_KEY] = self._first_key(positions[tasks[FIRST_ROW] // self._group])
            tasks[STOP_KEY], tasks[PART] = positions[(tasks[STOP_ROW] - 1) // self._group] + 1, WHOLE
        return tasks

    def _first_key(self, positions: Ints) -> Ints:
        window = self._heads.window
        return np.maximum(positions + 1 - window, 0) // self._unit * self._unit if window else np.zeros_like(positions)


def _in_tiles(tasks: Ints, rows: int) -> Ints:
    counts = -((tasks[FIRST_ROW] - tasks[STOP_ROW]) // rows)
    if counts.sum() == len(counts):
        return tasks
    task, tile = _spread(counts)
    tasks = tasks[:, task]
    tasks[FIRST_ROW] += tile * rows
    tasks[STOP_ROW] = np.minimum(tasks[STOP_ROW], tasks[FIRST_ROW] + rows)
    return tasks


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 0, 3]: the owners [0, 0, 2, 2, 2], and the places within them [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
