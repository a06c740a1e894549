"""Reference counts for a pool of cache blocks.

Which blocks of the KV cache belong to whom: sharing prefixes, growing, swapping and reclaiming.
"""

from array import array
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto

from infer.engine.core.batch import StateStep, Transfers
from infer.engine.core.options import EngineLimits
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixNode, RadixTree


class BlockPool:
    """The block freed last is handed out first, so memory that a job never needs is never touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.owners: list[int] = []  # a count for each block that was ever handed out
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self.owners) - len(self._freed)

    @property
    def free(self) -> int:
        return self.size - self.used

    def allocate(self) -> int:
        if self._freed:
            block = self._freed.pop()
            self.owners[block] = 1
            return block
        if len(self.owners) == self.size:
            raise RuntimeError("a block was asked of a full pool")
        self.owners.append(1)
        return len(self.owners) - 1

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.owners[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.owners[block] -= 1
            if not self.owners[block]:
                self._freed.append(block)


class Admission(Enum):
    DONE = auto()
    PREFIX_UNDER_WAY = auto()  # another sequence is computing its prefix, so it should wait a step or two
    NO_ROOM = auto()


class BlockManager:
    """Only one sequence ever writes to a block: a fork shares whole blocks, and copies a partial one."""

    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self.device = BlockPool(device_blocks(limits))
        self.host = BlockPool(limits.swap_tokens // limits.block_size)
        self.tree = RadixTree()
        self.kept: dict[RadixNode, None] = {}
        self._most_kept = max(8, self.device.size // 8)
        self._asked: set[RadixNode] = set()  # prompts that start in this step: one sequence gets the logits for all
        self._swap_outs: list[tuple[int, int]] = []
        self._swap_ins: list[tuple[int, int]] = []
        self._copies: dict[int, int] = {}  # target to source, which is held until the step is planned

    def add(self, sequence: Sequence) -> None:
        self.tree.insert(sequence)
        for node in self.tree.path(sequence):
            if node.kept is None and node.holder is None and node.users > 1:
                # A prefix that was split off a kept one is computed too.
                donor = next((child.kept for child in node.children.values() if child.kept), None)
                if donor:
                    self._keep(node, donor)

    def remove(self, sequence: Sequence) -> None:
        self.drop(sequence)
        for node in self.tree.remove(sequence):
            self._forget(node)

    def admit(self, sequence: Sequence, spare: int, *, alone_but_for: Collection[Sequence] | None) -> Admission:
        """Give it blocks for all its known tokens, if that leaves `spare` blocks free.

        When nothing is running, `alone_but_for` names the preempted sequences. It then takes what it must from
        them and from kept prefixes, which always makes room, since no sequence may outgrow the cache.
        """
        path = self.tree.path(sequence)
        size = self._limits.block_size
        source, known = (
            (sequence.block_table, len(sequence.block_table) * size)
            if sequence.num_computed_tokens
            else self._computed_part(path)
        )
        if source is None or (sequence in path[0].unstarted and path[0] in self._asked):
            return Admission.PREFIX_UNDER_WAY
        known = known if sequence.num_computed_tokens else sequence.reusable(known)
        needed = self._limits.blocks_for(sequence.length) - known // size
        if alone_but_for is None and self.device.free < needed + spare:
            return Admission.NO_ROOM

        partial = None
        if not sequence.num_computed_tokens:
            sequence.num_computed_tokens, sequence.block_table = known, source[: known // size]
            self.device.share(sequence.block_table)
            if known % size:
                partial = self._copies.get(source[known // size], source[known // size])
                self.device.share([partial])
        if alone_but_for is not None:
            self.reclaim(needed, [other for other in alone_but_for if other is not sequence])
        fresh = [self.device.allocate() for _ in range(needed)]
        if partial is not None:
            self._copies[fresh[0]] = partial
        self._swap_ins += zip(sequence.host_block_table, fresh, strict=False)
        self.host.release(sequence.host_block_table)
        sequence.host_block_table = array("i")
        sequence.block_table.extend(fresh)

        if sequence in path[0].unstarted:
            del path[0].unstarted[sequence]
            self._asked.add(path[0])
        for node in path:
            if node.holder is None and (node.kept is None or node.end <= sequence.num_computed_tokens):
                self._forget(node)
                node.holder = sequence
        return Admission.DONE

    def grow(self, sequence: Sequence) -> bool:
        """Give it one more block, if there is one."""
        if not self.device.free:
            return False
        sequence.block_table.append(self.device.allocate())
        return True

    def swap_out(self, sequence: Sequence) -> bool:
        """Move its own blocks to the host, if they fit. Whole blocks that others use as well stay where they are."""
        if not self.host.size or not sequence.num_computed_tokens:
            return False
        self._hand_over(sequence)
        blocks, whole, shared = sequence.block_table, sequence.num_computed_tokens // self._limits.block_size, 0
        while shared < whole and self.device.owners[blocks[shared]] > 1:
            shared += 1
        own = blocks[shared : self._limits.blocks_for(sequence.num_computed_tokens)]
        if len(own) > self.host.free:
            return False
        sequence.host_block_table = array("i", [self.host.allocate() for _ in own])
        self._swap_outs += zip(own, sequence.host_block_table, strict=True)
        self.device.release(blocks[shared:])
        sequence.block_table = blocks[:shared]
        return True

    def drop(self, sequence: Sequence) -> None:
        """Take all its blocks. If it runs again, it is recomputed."""
        self._hand_over(sequence)
        self.device.release(sequence.block_table)
        self.host.release(sequence.host_block_table)
        sequence.num_computed_tokens, sequence.block_table, sequence.host_block_table = 0, array("i"), array("i")

    def reclaim(self, needed: int, preempted: Collection[Sequence]) -> None:
        """Free blocks that no running sequence uses, until `needed` are free: progress beats computing once."""
        for node in self._cheapest_kept():
            if self.device.free >= needed:
                return
            self._forget(node)
        for sequence in reversed(list(preempted)):
            if self.device.free < needed and sequence.block_table:
                self.drop(sequence)

    def clear(self) -> None:
        """Forget the kept prefixes."""
        self.reclaim(self.device.size, ())

    def plan_states(self, decodes: list[Sequence], counts: Mapping[Sequence, int]) -> StateStep | None:
        """What the step does to recurrent states, if the model has any. Its sequences have yet to be moved on."""
        return None

    def take_transfers(self) -> Transfers:
        """End the planning of a step."""
        copies = tuple((source, target) for target, source in self._copies.items())
        transfers = Transfers(tuple(self._swap_outs), tuple(self._swap_ins), copies)
        self.device.release(self._copies.values())
        self._swap_outs, self._swap_ins, self._copies, self._asked = [], [], {}, set()
        if len(self.kept) > self._most_kept:  # prompts that share a few tokens by chance must not fill the cache
            for node in self._cheapest_kept()[: self._most_kept // 2]:
                self._forget(node)
        return transfers

    def _computed_part(self, path: list[RadixNode]) -> tuple["array[int] | None", int]:
        """The blocks and length of the longest prefix that is in the cache. No blocks, if it is still on its way."""
        for node in path:
            if node.kept is not None:
                return node.kept, node.end
            if node.holder is not None:
                return (node.holder.block_table if node.end <= node.holder.num_computed_tokens else None), node.end
        return array("i"), 0

    def _hand_over(self, sequence: Sequence) -> None:
        """Keep the prefixes that it holds for others."""
        for node in self.tree.path(sequence) if sequence.block_table else ():
            if node.holder is sequence:
                node.holder = None
                if node.users > 1 and node.end <= sequence.num_computed_tokens:
                    self._keep(node, sequence.block_table)

    def _keep(self, node: RadixNode, blocks: "array[int]") -> None:
        node.kept = blocks[: self._limits.blocks_for(node.end)]
        self.device.share(node.kept)
        self.kept[node] = None

    def _forget(self, node: RadixNode) -> None:
        if node.kept is not None:
            self.device.release(node.kept)
            node.kept = None
            del self.kept[node]

    def _cheapest_kept(self) -> list[RadixNode]:
        return sorted(self.kept, key=lambda node: node.end - node.start)


def device_blocks(limits: EngineLimits) -> int:
    """One more than the tokens need, so that even the longest sequence can copy its prefix's partial block."""
    return limits.blocks_for(limits.cache_tokens) + 1
