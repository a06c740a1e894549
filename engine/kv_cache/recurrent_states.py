"""The block manager for hybrid models: each sequence also has a recurrent state, which goes where its blocks go."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from infer.engine.core.batch import StateRun, StateStep, Transfers
from infer.engine.core.options import EngineLimits
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.block_manager import Admission, BlockManager, BlockPool
from infer.engine.kv_cache.radix_tree import RadixNode

_WORTH_KEEPING = 16  # tokens that a kept state must spare its users


class HybridBlockManager(BlockManager):
    """A state cannot be cut back to an earlier token. So a prefix is shared only if a copy was kept at its end.

    The first slots are one for each sequence that may run, and the others hold those copies. So a sequence never
    waits for a slot, and nothing here can stall the scheduler.
    """

    def __init__(self, limits: EngineLimits) -> None:
        super().__init__(limits)
        self.own, self.host_states = BlockPool(limits.max_sequences), BlockPool(limits.swap_states)
        self.slots: dict[Sequence, int] = {}
        self.host_slots: dict[Sequence, int] = {}
        self.kept_states: dict[RadixNode, int] = {}  # the one that was used longest ago comes first
        self._spare = [limits.max_sequences + slot for slot in reversed(range(limits.kept_states))]
        self._behind: set[Sequence] = set()  # their states have taken the token that they compute next
        self._moves: tuple[list[tuple[int, int]], ...] = [], [], []  # as in `Transfers`

    def remove(self, sequence: Sequence) -> None:
        path = self.tree.path(sequence)
        super().remove(sequence)
        self._spare += [self.kept_states.pop(node) for node in path if not node.users and node in self.kept_states]

    def admit(self, sequence: Sequence, spare: int, *, alone_but_for: Collection[Sequence] | None) -> Admission:
        admission = super().admit(sequence, spare, alone_but_for=alone_but_for)
        if admission is not Admission.DONE:
            return admission
        _, swap_ins, copies = self._moves
        self.slots[sequence] = slot = self.own.allocate()
        if sequence in self.host_slots:
            swap_ins.append((self.host_slots[sequence], slot))
            self.host_states.release([self.host_slots.pop(sequence)])
            return admission
        kept = [node for node in reversed(self.tree.path(sequence)) if node in self.kept_states]
        for node in kept:
            self.kept_states[node] = self.kept_states.pop(node)
        if sequence.num_computed_tokens:
            source = next(node for node in kept if node.end >= sequence.num_computed_tokens)
            copies.append((self.kept_states[source], slot))
            if source.end > sequence.num_computed_tokens:
                self._behind.add(sequence)
        return admission

    def swap_out(self, sequence: Sequence) -> bool:
        if not self.host_states.free or not super().swap_out(sequence):
            return False
        self.host_slots[sequence] = self.host_states.allocate()
        self._moves[0].append((self.slots[sequence], self.host_slots[sequence]))
        self.own.release([self.slots.pop(sequence)])
        return True

    def drop(self, sequence: Sequence) -> None:
        super().drop(sequence)
        for pool, slots in ((self.own, self.slots), (self.host_states, self.host_slots)):
            if sequence in slots:
                pool.release([slots.pop(sequence)])

    def clear(self) -> None:
        super().clear()
        self._spare += self.kept_states.values()
        self.kept_states.clear()

    def plan_states(self, decodes: list[Sequence], counts: Mapping[Sequence, int]) -> StateStep:
        runs, new = [StateRun(self.slots[sequence], 1) for sequence in decodes], set[RadixNode]()
        for sequence, count in counts.items():
            runs += self._runs(sequence, sequence.num_computed_tokens + count, new)
        swap_outs, swap_ins, copies = map(tuple, self._moves)
        self._moves, self._behind = ([], [], []), set()
        return StateStep(Transfers(swap_outs, swap_ins, copies), tuple(runs))

    def _cached_prefix(self, path: list[RadixNode]) -> tuple["array[int]", int] | None:
        if (prefix := super()._cached_prefix(path)) is None:
            return None
        blocks, known = prefix
        kept = next((node.end for node in path if node.end <= known and node in self.kept_states), 0)
        # A prefix may prove to be shared only after it was computed. Then one user computes it again, for all.
        lacking = [node for node in path if kept < node.end <= known and _worth_keeping(node, kept)]
        under_way = any(
            each.num_computed_tokens < node.end and node in self.tree.path(each)
            for node in lacking
            for each in self.slots
        )
        return None if under_way else (blocks, kept)

    def _runs(self, sequence: Sequence, end: int, new: set[RadixNode]) -> Iterator[StateRun]:
        """Its tokens up to `end`, cut wherever a copy of the state is to be kept."""
        slot, start, last_kept = self.slots[sequence], sequence.num_computed_tokens, 0
        behind = int(sequence in self._behind) if start else None
        for node in reversed(self.tree.path(sequence)):
            wanted = start < node.end <= end and node not in self.kept_states and _worth_keeping(node, last_kept)
            if wanted and self._find_room(new):
                self.kept_states[node] = self._spare.pop()
                new.add(node)
                yield StateRun(slot, node.end - start, behind, self.kept_states[node])
                start, behind = node.end, 0
            if node in self.kept_states:
                last_kept = node.end
        if start < end:
            yield StateRun(slot, end - start, behind)

    def _find_room(self, new: set[RadixNode]) -> bool:
        """Evicts the states whose users have all started, or else the one that was used longest ago."""
        if not self._spare:
            started = Counter(node for each in (*self.slots, *self.host_slots) for node in self.tree.path(each))
            old = [node for node in self.kept_states if node not in new]
            for node in [node for node in old if started[node] == node.users] or old[:1]:
                self._spare.append(self.kept_states.pop(node))
        return bool(self._spare)


def _worth_keeping(node: RadixNode, last_kept: int) -> bool:
    return (node.end - last_kept) * (node.users - 1) >= _WORTH_KEEPING
