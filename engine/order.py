"""The order in which waiting sequences start."""

from heapq import nsmallest
from typing import NamedTuple

from infer.engine.prefixes import Prefix
from infer.engine.sequence import Sequence

WORTH_GROUPING = 32  # tokens. Prompts share fewer by chance, and that should not decide their order
_QUICK_ONES = 4
_NOT_OVERDUE = 2**62
_CACHED, _QUICK, _ORDINARY = range(3)


class Lineage(NamedTuple):
    """What a prompt's place in the tree tells."""

    groups: tuple[Prefix, ...] = ()  # the long prefixes that it shares with others, outermost first
    instructions: int = 0  # a hash of how the last of them ends
    uncomputed: float = 0.0  # tokens, each shared prefix being split among its users


class Lineages:
    """Holds only while the tree stays as it is."""

    def __init__(self, root: Prefix) -> None:
        self._known = {root: Lineage()}

    def of(self, leaf: Prefix) -> Lineage:
        path, node = [], leaf
        while node not in self._known and node.parent:
            path.append(node)
            node = node.parent
        lineage = self._known[node]
        for node in reversed(path):
            groups, instructions, uncomputed = lineage
            if node.users > 1 and node.end - (groups[-1].end if groups else 0) >= WORTH_GROUPING:
                groups = (*groups, node)
                instructions = hash(node.tokens[node.end - WORTH_GROUPING : node.end].tobytes())
            if node.holder is None and node.kept is None:
                uncomputed += (node.end - node.start) / node.users
            lineage = self._known[node] = Lineage(groups, instructions, uncomputed)
        return lineage


Waiting = tuple[Sequence, int, int, tuple[Prefix, ...]]
"""A sequence, its number in order of arrival, the steps that it is likely to need, and its groups."""


def in_order(waiting: list[Waiting], overdue_before: int, *, quick_ones_first: bool) -> list[Waiting]:
    """Depth first through the groups, so that a prefix is needed for one stretch and can then be freed.

    Among sequences and groups that stand side by side, first come those that are overdue, then groups whose prefix
    is in the cache, then the longest. A group ranks as its best member. At the job's start a few quick sequences
    lead, so that the first records do not wait for the longest answers.
    """
    quickest = nsmallest(_QUICK_ONES, waiting, key=lambda w: (w[2], len(w[0].prompt))) if quick_ones_first else []
    quick = {sequence for sequence, *_ in quickest}
    ranks: list[tuple[int, ...]] = []
    best: dict[Prefix, tuple[int, ...]] = {}
    for sequence, number, steps, groups in waiting:
        age = number if number < overdue_before else _NOT_OVERDUE
        ranks.append((age, _QUICK if sequence in quick else _ORDINARY, -steps, -sequence.cap, number))
        for group in groups:
            if group not in best or ranks[-1] < best[group]:
                best[group] = ranks[-1]
    for group, rank in best.items():
        if group.kept is not None or group.holder is not None:
            best[group] = (rank[0], _CACHED, *rank[2:])
    keys = [(*map(best.__getitem__, each[3]), rank) for each, rank in zip(waiting, ranks, strict=True)]
    return [waiting[place] for place in sorted(range(len(waiting)), key=keys.__getitem__)]
