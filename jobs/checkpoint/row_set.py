"""A set of rows, stored as runs of consecutive indices: all of a job's, or a shard's."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain


class RowSet:
    """A row's slot is its number within the set, so a shard's arrays need no room for other shards' rows."""

    def __init__(self, runs: Iterable[range]) -> None:
        """They must ascend, and not overlap."""
        self._starts, self._stops, self._before = array("q"), array("q"), array("q")
        self._size = 0
        for run in filter(None, runs):
            if self._stops and self._stops[-1] == run.start:
                self._stops[-1] = run.stop
            else:
                self._starts.append(run.start)
                self._stops.append(run.stop)
                self._before.append(self._size)
            self._size += len(run)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs())

    def runs(self) -> Iterator[range]:
        return map(range, self._starts, self._stops)

    def slot(self, index: int) -> int:
        """The row's number among these, or -1 if it is not one of them."""
        run = bisect_right(self._starts, index) - 1
        return self._before[run] + index - self._starts[run] if run >= 0 and index < self._stops[run] else -1

    def count_below(self, index: int) -> int:
        run = bisect_right(self._starts, index) - 1
        return self._before[run] + min(index, self._stops[run]) - self._starts[run] if run >= 0 else 0

    def part(self, start: int, stop: int) -> "RowSet":
        """The rows in those slots."""
        first, last = max(0, bisect_right(self._before, start) - 1), bisect_right(self._before, stop)
        return RowSet(
            range(self._starts[run], self._stops[run])[max(0, start - self._before[run]) : stop - self._before[run]]
            for run in range(first, last)
        )


ALL_ROWS = RowSet([range(2**62)])
