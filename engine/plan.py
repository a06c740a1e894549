"""The order in which waiting sequences start, and how much work they hold."""

from collections import deque
from collections.abc import Collection, Iterator

from infer.engine.options import Capacity
from infer.engine.prefixes import PrefixTree
from infer.engine.sequence import Sequence

USUAL_ANSWER = 256


class Plan:
    """First come, first served."""

    def __init__(self, tree: PrefixTree, capacity: Capacity) -> None:
        self._capacity = capacity
        self._queue: deque[Sequence] = deque()
        self._work: dict[Sequence, int] = {}
        self._waiting_work = 0

    def __len__(self) -> int:
        return len(self._work)

    def add(self, sequence: Sequence) -> None:
        self._queue.append(sequence)
        self._work[sequence] = sequence.length + self.steps_left(sequence)
        self._waiting_work += self._work[sequence]

    def remove(self, sequence: Sequence) -> None:
        self._waiting_work -= self._work.pop(sequence, 0)

    def upcoming(self) -> Iterator[Sequence]:
        while self._queue and self._queue[0] not in self._work:
            self._queue.popleft()
        return (sequence for sequence in self._queue if sequence in self._work)

    def steps_left(self, sequence: Sequence) -> int:
        return min(sequence.cap - len(sequence.output), USUAL_ANSWER)

    def work_left(self, started: Collection[Sequence]) -> int:
        """The tokens that are likely still to be computed."""
        return self._waiting_work + sum(s.length - s.computed + self.steps_left(s) for s in started)
