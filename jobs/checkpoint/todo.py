"""Which rows a run has to do."""

from infer.jobs.checkpoint.journal_index import REASON_BITS, JournalIndex
from infer.jobs.checkpoint.manifest import Manifest

_FIRST, _AGAIN = 1, 2
_FIRST_IF_NO_RECORD = bytes([_FIRST]) + bytes(255)


class Todo:
    """Of the ledger's rows: those with no record, up to the limit, and those that the latest retry has yet to do."""

    def __init__(self, manifest: Manifest, ledger: JournalIndex, limit: int | None, *, retrying: bool = False) -> None:
        rows = ledger.share.count_below(manifest.rows_within(limit))
        ledger.make_room(manifest.rows)
        self.retry = manifest.retries[-1] if retrying else None
        self._ledger = ledger
        self._attempt = len(manifest.retries)
        self._marks = ledger.reasons[:rows].translate(_FIRST_IF_NO_RECORD)
        self.total = ledger.totals.rows + self._marks.count(_FIRST)
        self.errors_left = 0  # error records that are about to be replaced
        chosen = sum({REASON_BITS[reason] for reason in self.retry.finish_reasons}) if self.retry else 0
        for slot in range(rows if chosen else 0):
            if ledger.reasons[slot] & chosen and ledger.attempts[slot] < self._attempt:
                self._marks[slot] = _AGAIN
                self.errors_left += ledger.reasons[slot] == REASON_BITS["error"]
        self.retried = self._marks.count(_AGAIN)
        self.left = rows - self._marks.count(0)

    def __contains__(self, index: int) -> bool:
        return self._mark(index) > 0

    def any_of(self, indices: range) -> bool:
        below = self._ledger.share.count_below
        return any(self._marks[below(indices.start) : below(indices.stop)])

    def retries_of(self, index: int) -> tuple[int, ...]:
        """The numbers of the retries whose options apply to the row: those that it has been through, and this one."""
        return (*self._ledger.retries_of(index), self._attempt) if self._mark(index) == _AGAIN else ()

    def _mark(self, index: int) -> int:
        slot = self._ledger.share.slot(index)
        return self._marks[slot] if 0 <= slot < len(self._marks) else 0
