"""Notices when a run must stop: a signal, the time limit, or the end of a SLURM allocation."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from infer.jobs.core.errors import Interrupted, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
_LONGEST_MARGIN = 30.0  # seconds before SLURM's end time


class Interrupts:
    """A handler only takes note, so that no signal, first or second, can land in the middle of a save."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._received: signal.Signals | None = None
        self._deadlines: list[tuple[float, str]] = []
        self._replaced: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._replaced = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
            self._replaced[signal.SIGHUP] = signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Give the signals their former effect."""
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def pass_on(self) -> None:
        """A signal that came too late to stop the run has the effect that it would have had just after."""
        self.release()
        if self._received:
            signal.raise_signal(self._received)

    def set_deadlines(self, time_limit: float | None) -> None:
        if time_limit is not None:
            self._deadlines.append((self._began + time_limit, "the time limit was reached"))
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        # The variable goes stale when a job is given more time, so an end that has passed means nothing.
        if end.isdigit() and (left := int(end) - time.time()) > 0:
            margin = min(_LONGEST_MARGIN, max(5, left / 4))
            self._deadlines.append((time.monotonic() + left - margin, "SLURM's end time is near"))

    def check(self) -> None:
        if self._received == signal.SIGINT:
            raise Interrupted("interrupted by Ctrl-C")
        if self._received:
            raise Stopped(f"received {self._received.name}")
        for deadline, reason in self._deadlines:
            if time.monotonic() >= deadline:
                raise Stopped(reason)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or signal.Signals(number)
