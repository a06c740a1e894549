"""Which rows a run has to do."""

from infer.jobs.checkpoint.ledger import REASON_BITS, Ledger
from infer.jobs.checkpoint.manifest import Manifest

_FIRST, _AGAIN = 1, 2
_FIRST_IF_NO_RECORD = bytes([_FIRST]) + bytes(255)


class Todo:
    """Those with no record, up to the limit, and those that the latest retry chooses and has not yet done."""

    def __init__(self, manifest: Manifest, ledger: Ledger, limit: int | None, *, retrying: bool = False) -> None:
        rows = manifest.rows if limit is None else min(limit, manifest.rows)
        ledger.make_room(manifest.rows)
        self.retry = manifest.retries[-1] if retrying else None
        self._ledger = ledger
        self._attempt = len(manifest.retries)
        self._marks = ledger.reasons[:rows].translate(_FIRST_IF_NO_RECORD)
        self.total = ledger.tally.rows + self._marks.count(_FIRST)
        self.errors_left = 0  # error records that are about to be replaced
        chosen = sum({REASON_BITS[reason] for reason in self.retry.finish_reasons}) if self.retry else 0
        for index in range(rows if chosen else 0):
            if ledger.reasons[index] & chosen and ledger.attempts[index] < self._attempt:
                self._marks[index] = _AGAIN
                self.errors_left += ledger.reasons[index] == REASON_BITS["error"]
        self.retried = self._marks.count(_AGAIN)
        self.left = rows - self._marks.count(0)

    def __contains__(self, index: int) -> bool:
        return index < len(self._marks) and self._marks[index] > 0

    def any_of(self, indices: range) -> bool:
        return any(self._marks[indices.start : indices.stop])

    def retries_of(self, index: int) -> tuple[int, ...]:
        """The numbers of the retries whose options apply to the row: those that it has been through, and this one."""
        return (*self._ledger.retries_of(index), self._attempt) if self._marks[index] == _AGAIN else ()
