"""Which rows a run has to do."""

from infer.jobs.checkpoint.ledger import REASON_BITS, Ledger
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.spec import Retry

_FIRST, _AGAIN = 1, 2
_FIRST_IF_NO_RECORD = bytes([_FIRST]) + bytes(255)


class Todo:
    """Those with no record, up to the limit, and those that the retry chooses and has not yet done."""

    def __init__(self, manifest: Manifest, ledger: Ledger, limit: int | None, retry: Retry | None) -> None:
        rows = manifest.rows if limit is None else min(limit, manifest.rows)
        ledger.make_room(manifest.rows)
        self.retry = retry
        self._retry_attempt = manifest.attempt
        self._marks = ledger.reasons[:rows].translate(_FIRST_IF_NO_RECORD)
        self.total = ledger.tally.rows + self._marks.count(_FIRST)
        self.errors_left = 0  # error records that are about to be replaced
        chosen = sum({REASON_BITS[reason] for reason in retry.finish_reasons}) if retry else 0
        for index in range(rows if retry else 0):
            if ledger.reasons[index] & chosen and ledger.attempts[index] < manifest.attempt:
                self._marks[index] = _AGAIN
                self.errors_left += ledger.reasons[index] == REASON_BITS["error"]
        self.left = rows - self._marks.count(0)

    def __contains__(self, index: int) -> bool:
        return index < len(self._marks) and self._marks[index] > 0

    def any_of(self, indices: range) -> bool:
        return any(self._marks[indices.start : indices.stop])

    def attempt(self, index: int) -> int:
        return self._retry_attempt if self._marks[index] == _AGAIN else 0
