"""Builds the gated delta rule's plan on the host: which sequences take which form, and where their chunks lie.

A sequence is all its runs in the step. One program takes it through them in turn, so its state stays in registers.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infer.kernels.interface import NEXT, StateBatch
from infer.kernels.staging import StaticBuffer, upload
from infer.kernels.triton.launch_config import DELTA_CHUNK, LaunchConfig

# The table is int32: a header, each token's run, the runs, their slots, and the lists. A run is named by its address.
# A list's items are pairs: a sequence's first run and the end of its last, or a chunk's first token and its end.
SEQUENCES, RECURRENT, CHUNKED, CHUNKS = range(LISTS := 4)
HEADER = 2 * LISTS  # for each list, where it begins and how many items it has
# ORIGIN is the first token of the run's sequence, and BEGINNING is that token's. At SLOTS, each column has a pair: the
# slot and the snapshot.
FIRST_TOKEN, STOP_TOKEN, ORIGIN, BEGINNING, SLOTS = range(RUN := 5)

_FEWEST_CHUNKED = 5  # tokens. A chunk takes about as many instructions as four steps of the recurrent form
_PROGRAMS_PER_PROCESSOR = 32  # the most that one holds at once


class DeltaPlan(NamedTuple):
    table: Tensor
    sizes: tuple[int, ...]  # of the lists, or for a CUDA graph the most that they can be
    most_programs: int

    def programs(self, which: int, parts: int) -> int:
        """For a list whose items each have these parts. Programs loop over those, so any number of them is correct."""
        return min(self.sizes[which] * parts, self.most_programs)

    def crowded(self) -> "DeltaPlan":
        """For checks: the plan with so few programs that each takes several parts, as in a large step."""
        return self._replace(most_programs=3)


def plan_delta_rule(
    batch: StateBatch, device: torch.device, config: LaunchConfig, static: StaticBuffer | None
) -> DeltaPlan:
    starts, (runs, columns) = batch.token_starts, batch.slots.shape
    tokens, counts = int(starts[-1]), np.diff(starts)
    begins_sequence = np.append(True, (batch.beginnings[1:] != NEXT) | (batch.slots[1:, 0] != batch.slots[:-1, 0]))
    bounds, owners = np.append(np.flatnonzero(begins_sequence), runs), begins_sequence.cumsum() - 1
    addresses = HEADER + tokens + RUN * np.arange(runs + 1)
    slots_at, first_runs = addresses[-1] + 2 * columns * np.arange(runs), bounds[owners]
    records = np.stack([starts[:-1], starts[1:], starts[first_runs], batch.beginnings[first_runs], slots_at], axis=1)

    lengths = np.diff(starts[bounds])
    fewest_chunked = _FEWEST_CHUNKED if config.chunks_delta_rule else tokens + 1
    chunked = lengths >= fewest_chunked
    # The longest go first, so that the short ones fill the idle processors at the end.
    order = np.argsort(-lengths, kind="stable")
    sequences = np.stack([addresses[bounds[:-1]], addresses[bounds[1:]]], axis=1)[order]
    run_of = np.repeat(np.arange(runs), counts)
    firsts = np.flatnonzero(chunked[owners][run_of] & ((np.arange(tokens) - starts[run_of]) % DELTA_CHUNK == 0))
    chunks = np.stack([firsts, np.minimum(firsts + DELTA_CHUNK, starts[run_of[firsts] + 1])], axis=1)
    lists = [sequences, sequences[~chunked[order]], sequences[chunked[order]], chunks]

    sections = [addresses[run_of], records, np.stack([batch.slots, batch.snapshots], axis=2), *lists]
    places, sizes = HEADER + np.cumsum([0, *(each.size for each in sections[:-1])]), tuple(map(len, lists))
    header = np.stack([places[-LISTS:], sizes], axis=1)
    (table,) = upload(device, np.concatenate([header, *sections], axis=None, dtype=np.int32), static=static)
    if static:
        sizes = tokens, tokens, tokens // fewest_chunked, tokens if tokens >= fewest_chunked else 0
    return DeltaPlan(table, sizes, _PROGRAMS_PER_PROCESSOR * config.chip.processors)
