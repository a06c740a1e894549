"""The scheduling policy: the order in which waiting sequences start.

An offline job has no deadlines, so the order serves throughput. Sequences that share a prefix run together, as under
SGLang's depth-first policy, and those that are predicted to be long go first, so that the job has no slow tail.
"""

from collections.abc import Hashable, Iterable
from heapq import nlargest, nsmallest
from itertools import dropwhile
from typing import NamedTuple

from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixNode

_WORTH_GROUPING = 32  # tokens. Prompts share fewer by chance, and that should not decide their order
_WORTH_GROUPING_IF_MOST = 8  # of what is left of the prompt
_QUICK_ONES = 4
_MOST_STRAGGLERS = 32
_NOT_OVERDUE = 2**62
_STRAGGLER, _CACHED, _QUICK, _ORDINARY = range(4)
_FIRST_GUESS = 256  # output tokens
_MOST_KINDS = 4096
_MEMORY = 32  # answers in a running mean


class LengthPredictor:
    """Predicts output lengths by a running mean for each kind: the same instructions, cap and rough prompt length."""

    def __init__(self) -> None:
        self.seen = 0
        self._means: dict[Hashable, tuple[float, int]] = {}

    def learn(self, sequence: Sequence) -> None:
        if _runs_to_its_cap(sequence):
            return
        self.seen += 1
        for kind in (sequence.kind, None):
            mean, count = self._means.pop(kind, (0.0, 0))
            count = min(count + 1, _MEMORY)
            self._means[kind] = mean + (len(sequence.output) - mean) / count, count
        if len(self._means) > _MOST_KINDS:
            del self._means[next(iter(self._means))]

    def expected(self, sequence: Sequence) -> int:
        if _runs_to_its_cap(sequence):
            return sequence.cap
        if known := self._means.get(sequence.kind):
            guess = known[0]
        else:  # a kind that is not yet known may be the long one, so it should be tried early
            guess = 2 * self._means[None][0] if None in self._means else _FIRST_GUESS
        return min(sequence.cap, max(round(guess), sequence.sampling.min_tokens, 1))


def _runs_to_its_cap(sequence: Sequence) -> bool:
    return sequence.sampling.ignore_eos and not sequence.sampling.stop and not sequence.stop_tokens


def steps_left(sequence: Sequence) -> int:
    """An answer that has outrun its prediction is taken to go on for half as long again."""
    written = sequence.length - len(sequence.prompt)
    if written < sequence.expected:
        return sequence.expected - written
    return min(sequence.cap - written, written // 2 + 1)


Lineage = tuple[tuple[RadixNode, ...], int, float]
"""What a prompt shares with others, by its place in the radix tree.

The long prefixes that it shares, outermost first, a hash of how the last of them ends, and its uncomputed tokens, each
shared prefix being split among its users. It is a plain tuple, since every sort makes one for every node.
"""


class Lineages:
    """Computes each node's lineage once. It is valid only while the tree does not change."""

    def __init__(self, roots: Iterable[RadixNode]) -> None:
        self._known: dict[RadixNode, Lineage] = dict.fromkeys(roots, ((), 0, 0.0))

    def of(self, leaf: RadixNode) -> Lineage:
        path, node = [], leaf
        while node not in self._known and node.parent:
            path.append(node)
            node = node.parent
        lineage = self._known[node]
        for node in reversed(path):
            groups, instructions, uncomputed = lineage
            if node.users > 1 and _worth_grouping(node, groups[-1].end if groups else 0):
                groups = (*groups, node)
                instructions = hash(node.tokens[max(0, node.end - _WORTH_GROUPING) : node.end].tobytes())
            if node.holder is None and node.kept is None:
                uncomputed += (node.end - node.start) / node.users
            lineage = self._known[node] = groups, instructions, uncomputed
        return lineage


def _worth_grouping(node: RadixNode, start: int) -> bool:
    shared, unshared = node.end - start, len(node.tokens) - node.end
    return shared >= min(_WORTH_GROUPING, max(_WORTH_GROUPING_IF_MOST, unshared))


class Waiting(NamedTuple):
    sequence: Sequence
    arrival: int
    steps: int  # that it is likely to need
    groups: tuple[RadixNode, ...]


def likely_stragglers(waiting: list[Waiting], steps_for_all: float, spare_tokens: int) -> set[Sequence]:
    """The few that are far longer than the rest, and would outlast them unless they start now.

    They start ahead of their groups, whose prefixes must then be kept, so `spare_tokens` bounds their prompts.
    """
    longest_usual = max(steps_for_all / 2, 4 * sum(each.steps for each in waiting) / len(waiting))
    chosen = set()
    for each in nlargest(_MOST_STRAGGLERS, (w for w in waiting if w.steps > longest_usual), key=lambda w: w.steps):
        spare_tokens -= each.groups[-1].end if each.groups else 0
        if spare_tokens >= 0:
            chosen.add(each.sequence)
    return chosen


def quick_ones(waiting: list[Waiting]) -> set[Sequence]:
    """The shortest few, which start first, so that a job's first records do not wait for long answers."""
    return {each.sequence for each in nsmallest(_QUICK_ONES, waiting, key=lambda w: (w.steps, len(w.sequence.prompt)))}


def in_order(
    waiting: list[Waiting], overdue_before: int, stragglers: set[Sequence], quick: set[Sequence]
) -> list[Waiting]:
    """Depth first through the groups, so that a prefix is needed for one stretch and can then be freed.

    Among siblings, first come the overdue, then stragglers, then groups whose prefix is in the
    cache, then the quick, then the longest. A group ranks as its best member. Among equals the longest prompt leads,
    since it computes any that is a prefix of it.
    """
    ranks: list[tuple[int, ...]] = []
    best: dict[RadixNode, tuple[int, ...]] = {}
    for sequence, arrival, steps, groups in waiting:
        age = arrival if arrival < overdue_before else _NOT_OVERDUE
        standing = _STRAGGLER if sequence in stragglers else _QUICK if sequence in quick else _ORDINARY
        ranks.append((age, standing, -steps, -sequence.sampling.max_tokens, -len(sequence.prompt), arrival))
        for group in groups if standing != _STRAGGLER else ():
            if group not in best or ranks[-1] < best[group]:
                best[group] = ranks[-1]
    for group in _with_cached_prefixes(waiting) & best.keys():
        age, _, *rest = best[group]
        best[group] = (age, _CACHED, *rest)
    keys = [
        (rank,) if each.sequence in stragglers else (*map(best.__getitem__, each.groups), rank)
        for each, rank in zip(waiting, ranks, strict=True)
    ]
    return [waiting[place] for place in sorted(range(len(waiting)), key=keys.__getitem__)]


def _with_cached_prefixes(waiting: list[Waiting]) -> set[RadixNode]:
    """With the groups around them, since a window or a state may be kept for a prefix and not for a shorter one."""
    cached: set[RadixNode] = set()
    for groups in {each.groups for each in waiting}:
        cached.update(dropwhile(lambda group: group.kept is None and group.holder is None, reversed(groups)))
    return cached
