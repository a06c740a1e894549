"""After a crash, bisects the requests that were running, to find the one that caused it, if one did."""

from collections import deque
from collections.abc import Collection

CLEARED_AFTER = 16  # new tokens


class CrashBisect:
    """The requests that were running go back in by halves, and the rest wait. Each crash halves the suspects again.

    A suspect is cleared by finishing or by writing a few tokens, so a long answer holds up nobody.
    """

    def __init__(self) -> None:
        self._groups: deque[list[int]] = deque()
        self._under_test: dict[int, float] = {}  # the tokens that each has written since, for each sample
        self._given = 0  # requests that this engine has had

    @property
    def under_way(self) -> bool:
        return bool(self._groups or self._under_test)

    def suspects(self) -> list[int]:
        """Those that are still to be tried."""
        return [request_id for group in self._groups for request_id in group]

    def admit(self, held: set[int]) -> list[int]:
        """Those of the held requests that the engine is to get now."""
        while self._groups and not self._under_test:
            self._under_test = dict.fromkeys(
                (request_id for request_id in self._groups.popleft() if request_id in held), 0
            )
        request_ids = sorted(held.intersection(self._under_test) if self._under_test else held)
        self._given += len(request_ids)
        return request_ids

    def wrote(self, request_id: int, tokens: float) -> None:
        if request_id in self._under_test:
            self._under_test[request_id] += tokens
            if self._under_test[request_id] >= CLEARED_AFTER:
                del self._under_test[request_id]

    def finished(self, request_id: int) -> None:
        self._under_test.pop(request_id, None)

    def crashed(self, suspects: Collection[int]) -> int | None:
        """The request to blame: one that, under test, brought down a fresh engine by itself."""
        under_test, given = list(self._under_test), self._given
        self._under_test, self._given = {}, 0
        if given == 1 and under_test:
            return under_test[0]
        # Those that were cleared and still ran go last. Among the halves, they would undo each halving.
        request_ids = sorted(under_test or suspects)
        middle = (len(request_ids) + 1) // 2
        self._groups.extendleft(
            [sorted(set(suspects).difference(request_ids)), request_ids[middle:], request_ids[:middle]]
        )
        return None
