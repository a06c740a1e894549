"""The order in which waiting sequences start."""

from collections.abc import Mapping
from heapq import nsmallest
from typing import NamedTuple

from infer.engine.lengths import steps_left
from infer.engine.prefixes import Prefix
from infer.engine.sequence import Sequence

WORTH_GROUPING = 32  # tokens. Prompts share fewer by chance, and that should not decide their order
_QUICK_ONES = 4


class Arrival(NamedTuple):
    number: int
    overdue: bool


def groups_of(path: list[Prefix]) -> list[Prefix]:
    """The long prefixes that a sequence shares with others, outermost first. `path` is longest first."""
    groups, end = [], 0
    for node in reversed(path):
        if node.users > 1 and node.end - end >= WORTH_GROUPING:
            groups.append(node)
            end = node.end
    return groups


def in_order(
    arrivals: Mapping[Sequence, Arrival], groups: Mapping[Sequence, list[Prefix]], *, quick_ones_first: bool
) -> list[Sequence]:
    """Depth first through the groups, so that a prefix is needed for one stretch and can then be freed.

    Among sequences and groups that stand side by side, first come those that are overdue, then groups whose prefix
    is in the cache, then the longest. A group ranks as its best member. At the job's start a few quick sequences
    lead, so that the first records do not wait for the longest answers.
    """
    quick = set(nsmallest(_QUICK_ONES * quick_ones_first, arrivals, key=lambda s: (steps_left(s), len(s.prompt))))
    ranks: dict[Sequence, tuple[float, ...]] = {}
    best: dict[Prefix, tuple[float, ...]] = {}
    for sequence, (number, overdue) in arrivals.items():
        urgency = number if overdue else float("inf")
        rank: tuple[float, ...] = (urgency, 2 - (sequence in quick), -steps_left(sequence), -sequence.cap, number)
        ranks[sequence] = rank
        for group in groups[sequence]:
            if group not in best or rank < best[group]:
                best[group] = rank
    for group, rank in best.items():
        if group.kept is not None or group.holder is not None:
            best[group] = (rank[0], 0, *rank[2:])
    return sorted(arrivals, key=lambda sequence: [*(best[group] for group in groups[sequence]), ranks[sequence]])
