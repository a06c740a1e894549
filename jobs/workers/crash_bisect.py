"""After a crash, decides which rows an engine may have, so as to find the one that caused it, if one did."""

from collections import deque
from collections.abc import Collection

CLEARED_AFTER = 16  # new tokens


class CrashBisect:
    """The rows that were running go back in by halves, and the rest wait. Each crash halves the suspects again.

    A suspect is cleared by finishing or by writing a few tokens, so a long answer holds up nobody.
    """

    def __init__(self) -> None:
        self._groups: deque[list[int]] = deque()
        self._on_trial: dict[int, float] = {}  # the tokens that each has written since, for each sample
        self._given = 0  # rows that this engine has had

    @property
    def under_way(self) -> bool:
        return bool(self._groups or self._on_trial)

    def rows(self) -> list[int]:
        """Those that are still to be tried."""
        return [row for group in self._groups for row in group]

    def admit(self, held: set[int]) -> list[int]:
        """Those of the held rows that the engine is to get now."""
        while self._groups and not self._on_trial:
            self._on_trial = dict.fromkeys((row for row in self._groups.popleft() if row in held), 0)
        rows = sorted(held.intersection(self._on_trial) if self._on_trial else held)
        self._given += len(rows)
        return rows

    def wrote(self, row: int, tokens: float) -> None:
        if row in self._on_trial:
            self._on_trial[row] += tokens
            if self._on_trial[row] >= CLEARED_AFTER:
                del self._on_trial[row]

    def finished(self, row: int) -> None:
        self._on_trial.pop(row, None)

    def crashed(self, suspects: Collection[int]) -> int | None:
        """The row to blame: one that, on trial, brought down a fresh engine by itself."""
        on_trial, given = list(self._on_trial), self._given
        self._on_trial, self._given = {}, 0
        if given == 1 and on_trial:
            return on_trial[0]
        # Those that were cleared and still ran go last. Among the halves, they would undo each halving.
        rows = sorted(on_trial or suspects)
        middle = (len(rows) + 1) // 2
        self._groups.extendleft([sorted(set(suspects).difference(rows)), rows[middle:], rows[:middle]])
        return None
