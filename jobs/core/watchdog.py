"""Tells a stall from work that is merely slow."""

import time

_SHOWN_AFTER = 10.0  # seconds without progress, after which the status says that the job is stalled
_LEAST_TIMEOUT_BETWEEN_STEPS = 120.0


class Watchdog:
    """Measures the time since the last sign of progress. Time spent suspended, by Ctrl-Z or SLURM, does not count."""

    def __init__(self, timeout: float, share: float = 1.0) -> None:
        """It expires after that `share` of the timeout."""
        self.stepping = False
        self.idle = 0.0
        self._timeout = timeout
        self._share = share
        self._usual_gap = 0.0
        self._ticked_at = time.monotonic()

    def touch(self) -> None:
        self._usual_gap, self.idle = max(self.idle, self._usual_gap * 0.8), 0.0

    def tick(self) -> None:
        now = time.monotonic()
        self.idle += min(now - self._ticked_at, 1.0)
        self._ticked_at = now

    @property
    def timeout(self) -> float:
        """Imports and the like cannot report progress, so a timeout that suits steps would cut them short."""
        return self._timeout if self.stepping else max(self._timeout, _LEAST_TIMEOUT_BETWEEN_STEPS)

    @property
    def stalled(self) -> bool:
        """A large model on a CPU takes many seconds for every step, and that is no stall."""
        patience = max(_SHOWN_AFTER, 3 * self._usual_gap) if self.stepping else self.timeout
        return self.idle >= min(patience, self.timeout / 2)

    @property
    def expired(self) -> bool:
        return self.idle >= self.timeout * self._share
