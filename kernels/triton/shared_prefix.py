"""Finds the prefixes that a step's decodes share, for cascade attention, by sorting their block tables."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer.kernels.specs import BLOCK_SIZE

LEVELS = 2
"""How many nested shared prefixes are used: say, few-shot examples, and then a question with several samples."""

Ints = NDArray[np.int64]


class Level(NamedTuple):
    """Partitions the sorted sequences into runs that share a prefix. Each run lies within one of the level before."""

    firsts: Ints  # [runs]
    depths: Ints  # [runs], the positions that all of a run share, or 0 for a sequence by itself


def find_levels(
    blocks: NDArray[np.int32], starts: Ints, lengths: Ints, unit: int, window: int | None
) -> tuple[Ints, list[Level]]:
    """Returns an order in which sequences that share a prefix are neighbours, and up to LEVELS levels, outermost first.

    Depths are multiples of `unit` positions, and never include a sequence's last position.
    """
    units, stride = (lengths - 1) // unit, unit // BLOCK_SIZE
    openings = blocks[starts[units > 0] + stride - 1].tolist()
    if len(set(openings)) == len(openings):
        return np.arange(len(starts)), []
    raw, size = blocks.tobytes(), blocks.itemsize
    bounds = zip((size * starts).tolist(), (size * (starts + units * stride)).tolist(), strict=True)
    tables = [raw[start:end] for start, end in bounds]
    order = np.array(sorted(range(len(tables)), key=tables.__getitem__))
    common = np.append(0, _common_units(blocks, starts[order], units[order], stride))
    if window:
        _end_at_first_difference(common, [tables[each] for each in order.tolist()], size * stride)
        order, common = _within_windows(order, common, np.maximum(lengths[order] - window, 0) // unit)

    levels, beyond = [], common.max() + 1
    for least in _best_depths(common):
        firsts = np.flatnonzero(common < least)
        depths = np.minimum.reduceat(np.where(common < least, beyond, common), firsts)
        levels.append(Level(firsts, np.where(depths == beyond, 0, depths * unit)))
    return order, levels


def _common_units(blocks: NDArray[np.int32], starts: Ints, units: Ints, stride: int) -> Ints:
    """How many units each sequence shares with the next, by bisection, since a shared block implies all before it.

    Under a window it does not, and this is only an upper bound.
    """
    limits, ones, others = np.minimum(units[:-1], units[1:]), starts[:-1] - 1, starts[1:] - 1
    common = np.zeros_like(limits)
    for bit in reversed(range(int(limits.max()).bit_length())):
        trial = np.minimum(common + (1 << bit), limits)
        end = trial * stride
        common = np.where(blocks[ones + end] == blocks[others + end], trial, common)
    return common


def _end_at_first_difference(common: Ints, tables: list[bytes], unit_bytes: int) -> None:
    """Lowers, in place, the bounds that a block which was given back has made too high. Few are."""
    for at, end in enumerate((common * unit_bytes).tolist()):
        if end and not tables[at].startswith(before := tables[at - 1][:end]):
            differs = np.frombuffer(before, np.uint8) != np.frombuffer(tables[at], np.uint8, end)
            common[at] = differs.argmax() // unit_bytes


def _within_windows(order: Ints, common: Ints, passed: Ints) -> tuple[Ints, Ints]:
    """Keeps only the prefixes that reach into both neighbours' windows. passed: the units before each one's window.

    Any other saves no reads, and may be no prefix at all, but one sequence's old blocks in the hands of another.
    Sequences that are left with none go last, so that they do not part those that have one.
    """
    gains = np.maximum(common, np.append(common[1:], 0)) > passed
    kept, joined = np.flatnonzero(gains), np.zeros_like(common)
    if len(kept) > 1:
        between = np.minimum.reduceat(common[: kept[-1] + 1], kept[:-1] + 1)
        joined[1 : len(kept)] = np.where(between > np.maximum(passed[kept[:-1]], passed[kept[1:]]), between, 0)
    return np.append(order[gains], order[~gains]), joined


def _best_depths(common: Ints) -> list[int]:
    """Greedily picks the depths that save the most reads. A level joins neighbours that share at least its depth."""
    pairs = np.bincount(common)[::-1].cumsum()[::-1]  # that share at least so many units
    depths, shallower, served, chosen = np.arange(len(pairs)), np.zeros_like(pairs), np.zeros_like(pairs), []
    for _ in range(LEVELS):
        savings = (depths - shallower) * (pairs - served)
        if savings[best := int(savings.argmax())] > 0:
            chosen.append(best)
            shallower[best:] = np.maximum(shallower[best:], best)
            served[:best] = np.maximum(served[:best], pairs[best])
    return sorted(chosen)
