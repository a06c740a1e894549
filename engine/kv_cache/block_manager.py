"""Keeps track of which KV cache blocks belong to which sequence: prefix sharing, growth, swapping and eviction.

It deals only in block numbers. The copies and swaps that it decides on reach the runner as a batch's `Transfers`.
"""

from array import array
from collections.abc import Collection, Iterable
from enum import Enum, auto

from infer.engine.core.batch import Transfers
from infer.engine.core.cache_groups import NO_BLOCKS, Blocks, FullAttention, SlidingWindow
from infer.engine.core.options import EngineLimits
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.block_pool import BlockPool
from infer.engine.kv_cache.prefix_cache import Prefix, PrefixCache
from infer.engine.kv_cache.radix_tree import RadixNode


class Admission(Enum):
    DONE = auto()
    PREFIX_UNDER_WAY = auto()  # another sequence is computing its prefix, so it should wait a step or two
    NO_ROOM = auto()


class BlockManager:
    """Only one sequence ever writes to a block: a fork shares whole blocks, and copies the others.

    It treats all cache groups alike. To it, a recurrent state is a few blocks that are never whole.
    """

    def __init__(self, limits: EngineLimits) -> None:
        self.device = BlockPool(limits.device_blocks)
        self.host = BlockPool(limits.host_blocks)
        self.prefixes = PrefixCache(limits, self.device)
        self.tree = self.prefixes.tree
        self._groups = limits.cache_groups
        self._spans = [group.span for group in self._groups if isinstance(group, FullAttention)]
        self._windows = [group.window if isinstance(group, SlidingWindow) else None for group in self._groups]
        self._widest_window = max(window or 0 for window in self._windows)
        self._cheap_step_tokens, self._state_blocks = limits.cheap_step_tokens, limits.state_blocks
        self._starting: set[RadixNode] = set()  # prompts admitted in this step, whose other users wait or fork
        self._promised = 0  # blocks, to the prefixes that those admitted in this step will keep
        self._swap_outs: list[tuple[int, int]] = []
        self._swap_ins: list[tuple[int, int]] = []
        self._copies: dict[int, int] = {}  # target to source, which is held until the step is scheduled

    def add(self, sequence: Sequence) -> None:
        self.prefixes.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.prefixes.keep_warm(sequence)
        self.drop(sequence)
        self.prefixes.remove(sequence)

    def admit(self, sequence: Sequence, spare: int, *, alone_but_for: Collection[Sequence] | None) -> Admission:
        """Gives it blocks for its known tokens, if that leaves `spare` blocks free. Windows get only their first.

        When nothing is running, `alone_but_for` names the preempted sequences. It then takes what it must from
        them and from kept prefixes, which always makes room, since no sequence may outgrow the cache.
        """
        path, swapped = self.tree.path(sequence), sequence.num_computed_tokens > 0
        prefix = Prefix(sequence.blocks, sequence.num_computed_tokens) if swapped else self.prefixes.longest(path)
        if prefix is None or (sequence in path[0].unstarted and path[0] in self._starting):
            return Admission.PREFIX_UNDER_WAY
        start = prefix.length if swapped else sequence.reusable(prefix.length)
        have = list(map(len, prefix.blocks.tables)) if swapped else [group.whole(start) for group in self._groups]
        ahead = self._widest_window + self._cheap_step_tokens if alone_but_for is None else 1
        wanted = [
            group.blocks_for(min(sequence.length, start + ahead) if window else sequence.length)
            for group, window in zip(self._groups, self._windows, strict=True)
        ]
        needed = sum(wanted) - sum(have)
        promised = self._promised + self.prefixes.blocks_to_keep(path, prefix.length, sequence.length)
        if alone_but_for is None and not self.prefixes.free_unwanted(needed + spare + promised):
            return Admission.NO_ROOM

        self._promised = promised
        to_copy = [] if swapped else self._start_on(sequence, path, prefix, start)
        if alone_but_for is not None:
            self.reclaim(needed, [other for other in alone_but_for if other is not sequence])
        to_fill = self._extend(sequence, wanted)
        if swapped:
            self._swap_ins += zip(sequence.host_blocks, to_fill, strict=True)
            self._release_host_blocks(sequence)
        else:
            self._copies.update(zip(to_fill, to_copy, strict=True))
        if sequence in path[0].unstarted:
            del path[0].unstarted[sequence]
            self._starting.add(path[0])
        self.prefixes.hold(sequence, path)
        return Admission.DONE

    def grow(self, sequence: Sequence, length: int, *, alone_but_for: Collection[Sequence] | None = None) -> bool:
        """Gives it blocks towards this length, while there are any. Says whether it has room for its next token.

        When it runs alone, it evicts kept prefixes to fill a cheap step, and the preempted only for its next token.
        """
        if self._widest_window:
            self.slide([sequence])
        tables = sequence.blocks.tables
        while (capacity := sequence.capacity) < length:
            full = [table for table, span in zip(tables, self._spans, strict=False) if len(table) * span == capacity]
            chunk = capacity - sequence.num_computed_tokens
            if alone_but_for is not None and chunk < self._cheap_step_tokens:
                self.reclaim(len(full), () if chunk else alone_but_for)
            if not self.prefixes.free_unwanted(len(full)):
                break
            for table in full:
                table.append(self.device.allocate())
            self._count_capacity(sequence)
        return sequence.capacity > sequence.num_computed_tokens

    def slide(self, sequences: Iterable[Sequence]) -> None:
        """Gives back the blocks that their windows have passed. No chunk of this step may still read those."""
        for sequence in sequences if self._widest_window else ():
            blocks = sequence.blocks
            left = Blocks(blocks.tables, [group.first_needed(sequence.num_computed_tokens) for group in self._groups])
            if left.released != blocks.released:
                self.prefixes.hand_over(sequence, left)
                for table, old, new in zip(blocks.tables, blocks.released, left.released, strict=True):
                    self.device.release(table[old:new])
                sequence.blocks = left

    def growth(self, sequence: Sequence, tokens: int) -> float:
        """About how many more blocks it takes with so many more tokens. A window that is all its own takes none."""
        if not self._widest_window:
            return tokens / self._spans[0]
        leaf = self.tree.leaves[sequence]
        own = sequence.length - (leaf.start if leaf.users == 1 else leaf.end) if sequence.num_computed_tokens else 0
        pairs = zip(self._spans, self._windows, strict=False)
        return sum((min(tokens, max(0, window - own)) if window else tokens) / span for span, window in pairs)

    def snapshots(self, sequence: Sequence, end: int) -> dict[int, "array[int]"]:
        """The lengths up to `end` at which the step is to copy its recurrent states, each with the blocks for that."""
        return dict(self.prefixes.take_snapshots(sequence, end)) if self._state_blocks else {}

    def swap_out(self, sequence: Sequence) -> bool:
        """Moves its own blocks to the host, if they fit. Whole blocks that others use as well stay where they are."""
        if not self.host.size or not (computed := sequence.num_computed_tokens):
            return False
        self.prefixes.hand_over(sequence)
        blocks, staying, own = sequence.blocks, [], array("i")
        for group, table, released in zip(self._groups, blocks.tables, blocks.released, strict=True):
            shared, whole = released, group.whole(computed)
            while shared < whole and self.device.ref_counts[table[shared]] > 1:
                shared += 1
            staying.append(shared)
            own += table[shared : group.blocks_for(computed)]
        if len(own) > self.host.free:
            return False
        sequence.host_blocks = array("i", [self.host.allocate() for _ in own])
        self._swap_outs += zip(own, sequence.host_blocks, strict=True)
        for table, shared in zip(blocks.tables, staying, strict=True):
            self.device.release(table[shared:])
            del table[shared:]
        return True

    def drop(self, sequence: Sequence) -> None:
        """Takes all its blocks. If it runs again, it is recomputed."""
        if sequence.blocks is not NO_BLOCKS:
            self.prefixes.hand_over(sequence)
            for node in self.tree.path(sequence):
                node.started -= 1
            self.device.release(sequence.blocks.held())
            self._release_host_blocks(sequence)
            sequence.num_computed_tokens, sequence.blocks = 0, NO_BLOCKS

    def reclaim(self, needed: int, preempted: Collection[Sequence]) -> None:
        """Evicts kept prefixes and then preempted sequences, until `needed` blocks are free."""
        self.prefixes.free(needed)
        for sequence in reversed(list(preempted)):
            if self.device.free < needed and sequence.blocks.held():
                self.drop(sequence)

    def clear(self) -> None:
        """Evicts all kept prefixes."""
        self.reclaim(self.device.size, ())

    def take_transfers(self) -> Transfers:
        """Ends the scheduling of a step."""
        copies = tuple((source, target) for target, source in self._copies.items())
        transfers = Transfers(tuple(self._swap_outs), tuple(self._swap_ins), copies)
        self.device.release(self._copies.values())
        self._swap_outs, self._swap_ins, self._copies, self._starting = [], [], {}, set()
        self._promised = 0
        self.prefixes.end_step()
        return transfers

    def _start_on(self, sequence: Sequence, path: list[RadixNode], prefix: Prefix, start: int) -> list[int]:
        """Shares the prefix's whole blocks before `start`. Returns the others, which it is to copy."""
        groups, tables, to_copy = self._groups, [], list[int]()
        for group, table in zip(groups, prefix.blocks.tables or [array("i")] * len(groups), strict=True):
            tables.append(table[: group.whole(start)])
            to_copy += table[group.whole(start) : group.blocks_for(start)]
        to_copy = [self._copies.get(block, block) for block in to_copy]  # a copy of this step is not yet filled
        sequence.num_computed_tokens, sequence.repeats_a_token = start, 0 < start < prefix.length
        sequence.blocks = Blocks(tables, [group.first_needed(start) for group in groups])
        self.device.share([*sequence.blocks.held(), *to_copy])
        for node in path:
            node.started += 1
        return to_copy

    def _extend(self, sequence: Sequence, lengths: list[int]) -> list[int]:
        """Lengthens its tables. Returns the new blocks that are for tokens which it has computed already."""
        to_fill: list[int] = []
        for group, table, length in zip(self._groups, sequence.blocks.tables, lengths, strict=True):
            old = len(table)
            table.extend([self.device.allocate() for _ in range(length - old)])
            to_fill += table[old : group.blocks_for(sequence.num_computed_tokens)]
        self._count_capacity(sequence)
        return to_fill

    def _count_capacity(self, sequence: Sequence) -> None:
        pairs = zip(sequence.blocks.tables, self._spans, strict=False)  # states have room for any length
        sequence.capacity = min([len(table) * span for table, span in pairs])

    def _release_host_blocks(self, sequence: Sequence) -> None:
        self.host.release(sequence.host_blocks)
        sequence.host_blocks = ()
