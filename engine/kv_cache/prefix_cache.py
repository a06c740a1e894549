"""Prefix caching: where the blocks of each shared prefix are, and for how long they stay."""

from array import array
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from infer.engine.core.cache_groups import NO_BLOCKS, Blocks
from infer.engine.core.options import EngineLimits
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.block_pool import BlockPool
from infer.engine.kv_cache.radix_tree import RadixNode, RadixTree

_WORTH_A_SNAPSHOT = 16  # tokens that it must spare its prefix's users


class Prefix(NamedTuple):
    blocks: Blocks
    length: int


class PrefixCache:
    """A prefix's blocks are found through its radix node. They are its holder's for as long as that has them all.

    A holder loses them when it ends or is preempted, or when its window slides on. They are then kept, if another
    sequence needs them. A recurrent state cannot be cut back to an earlier token at all. So there the holder leaves a
    snapshot as it passes the prefix's end, and the prefix is kept from that step on.
    """

    def __init__(self, limits: EngineLimits, pool: BlockPool) -> None:
        self.tree = RadixTree()
        self.kept: dict[RadixNode, None] = {}  # prefixes that have blocks and no holder, the last used last
        self._groups, self._state_blocks, self._pool = limits.cache_groups, limits.state_blocks, pool
        self._most_kept = (
            max(2, pool.size // (4 * self._state_blocks)) if self._state_blocks else max(8, pool.size // 8)
        )
        self._passed: dict[RadixNode, None] = {}  # those of the kept that their holders ran past
        self._unwritten: set[RadixNode] = set()  # those whose snapshots this step is to write
        self._warm: deque[RadixNode] = deque()  # the pinned prompts, oldest first
        self._most_warm = limits.warm_prompts

    def add(self, sequence: Sequence) -> None:
        """A prefix that is split off another is in the cache too, unless a window or a state has moved past it."""
        lower = self.tree.insert(sequence)
        if lower is None or (upper := lower.parent) is None:
            return
        if lower.kept and self._reach_back(lower.kept, upper):
            self._keep(upper, lower.kept)
        holder = upper.holder
        if holder and upper.end <= holder.num_computed_tokens and not self._reach_back(holder.blocks, upper):
            upper.holder = None

    def keep_warm(self, sequence: Sequence) -> None:
        """Before it ends. If it is one of the last, its prompt is kept until the blocks are wanted for anything."""
        if len(self.tree.leaves) <= self._most_warm and sequence.num_computed_tokens:
            self._warm.append(leaf := self.tree.leaves[sequence])
            self.tree.pin(leaf)
            for node in self.tree.unpin(self._warm.popleft()) if len(self._warm) > self._most_warm else ():
                self._evict(node)

    def remove(self, sequence: Sequence) -> None:
        if self._warm:  # a pin must hold no blocks that a sequence wants
            self._passed |= {node: None for node in self.tree.path(sequence) if node.kept}
        for node in self.tree.remove(sequence):
            self._evict(node)

    def longest(self, path: list[RadixNode]) -> Prefix | None:
        """The longest of these prefixes that is in the cache. None if it is still being computed."""
        for node in path:
            if node.kept:
                return Prefix(node.kept, node.end)
            if (holder := node.holder) and node.end <= holder.num_computed_tokens:
                return Prefix(holder.blocks, node.end)
            if holder and (not self._state_blocks or _is_worth_a_snapshot(node)):
                return None
        return Prefix(NO_BLOCKS, 0)

    def hold(self, sequence: Sequence, path: list[RadixNode]) -> None:
        """Makes a sequence that has just got blocks the holder of those of its prefixes that have none."""
        for node in reversed(path):
            is_ahead = node.end > sequence.num_computed_tokens
            if node.holder is None and (not node.kept if is_ahead else self._reach_back(sequence.blocks, node)):
                self._evict(node)
                node.holder = sequence
            elif node.kept:
                self.kept[node] = self.kept.pop(node)

    def hand_over(self, sequence: Sequence, left: Blocks | None = None) -> None:
        """Before it loses its blocks, or all but those `left`, keeps those of the prefixes that it holds for others."""
        for node in self.tree.path(sequence):
            if node.holder is sequence and not (left and self._reach_back(left, node)):
                node.holder = None
                if node.users > 1 and node.end <= sequence.num_computed_tokens:
                    self._keep(node, sequence.blocks)
                    if left:
                        self._passed[node] = None

    def blocks_to_keep(self, path: list[RadixNode], start: int, end: int) -> int:
        """What the shared prefixes that a sequence passes from `start` to `end` will take, beside its own blocks."""
        ahead = [node for node in path if node.end > start and node.users > 1]
        if not ahead:
            return 0
        snapshots = sum(map(_is_worth_a_snapshot, ahead)) if self._state_blocks else 0
        blocks = min(snapshots, self._most_kept) * self._state_blocks
        for group in self._groups:
            counted_from = group.first_needed(end)
            for node in ahead if counted_from else ():
                first = max(group.first_needed(node.end - 1), group.whole(start))
                blocks += max(0, min(counted_from, group.blocks_for(node.end)) - first)
                counted_from = min(counted_from, first)
        return blocks

    def take_snapshots(self, sequence: Sequence, end: int) -> Iterator[tuple[int, "array[int]"]]:
        """Where its states are to be copied on its way to `end`, and to which blocks. Only free blocks are used."""
        for node in reversed(self.tree.path(sequence, beyond=sequence.num_computed_tokens)):
            if node.holder is sequence and node.end <= end:
                node.holder = None
                if _is_worth_a_snapshot(node) and self._find_room_for_a_snapshot():
                    snapshot = array("i", [self._pool.allocate() for _ in range(self._state_blocks)])
                    self._keep(node, Blocks([*sequence.blocks.tables[:-1], snapshot], sequence.blocks.released))
                    self._pool.release(snapshot)
                    self._passed[node] = None
                    self._unwritten.add(node)
                    yield node.end, snapshot

    def free_unwanted(self, needed: int) -> bool:
        """Evicts passed prefixes that no sequence waits for, until `needed` blocks are free. Says whether they are."""
        if self._pool.free < needed:
            for node in self._unwanted():
                self._evict(node)
                if self._pool.free >= needed:
                    break
        return self._pool.free >= needed

    def free(self, needed: int) -> None:
        """Evicts any kept prefixes, until `needed` blocks are free."""
        for node in self._cheapest_kept():
            if self._pool.free >= needed:
                return
            self._evict(node)

    def end_step(self) -> None:
        self._unwritten.clear()
        if len(self.kept) > self._most_kept:  # prompts that share a few tokens by chance must not fill the cache
            for node in self._cheapest_kept()[: self._most_kept // 2]:
                self._evict(node)

    def _reach_back(self, blocks: Blocks, node: RadixNode) -> bool:
        """Whether blocks that go on past a prefix still have all that it takes to compute its last token."""
        return not self._state_blocks and all(
            released <= group.first_needed(node.end - 1)
            for group, released in zip(self._groups, blocks.released, strict=True)
            if released
        )

    def _find_room_for_a_snapshot(self) -> bool:
        if len(self.kept) >= self._most_kept:
            for node in self._unwanted() or [node for node in self.kept if node not in self._unwritten][:1]:
                self._evict(node)
        return len(self.kept) < self._most_kept and self.free_unwanted(self._state_blocks)

    def _keep(self, node: RadixNode, blocks: Blocks) -> None:
        tables = [table[: group.blocks_for(node.end)] for group, table in zip(self._groups, blocks.tables, strict=True)]
        node.kept = Blocks(tables, [group.first_needed(node.end - 1) for group in self._groups])
        self._pool.share(node.kept.held())
        self.kept[node] = None

    def _evict(self, node: RadixNode) -> None:
        if node.kept:
            self._pool.release(node.kept.held())
            node.kept = None
            del self.kept[node]
            self._passed.pop(node, None)

    def _unwanted(self) -> list[RadixNode]:
        return [node for node in self._passed if node.started == node.users and node not in self._unwritten]

    def _cheapest_kept(self) -> list[RadixNode]:
        return sorted(self.kept, key=lambda node: node.end - node.start)


def _is_worth_a_snapshot(node: RadixNode) -> bool:
    before = node.parent
    while before and before.parent and not before.kept:
        before = before.parent
    return (node.end - (before.end if before else 0)) * (node.users - 1) >= _WORTH_A_SNAPSHOT
