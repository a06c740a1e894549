"""What the main thread does however busy the job is: heed signals, watch for stalls, and publish the status."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar

from infer.engine.core.errors import Unavailable
from infer.engine.core.report import Progress
from infer.jobs.core import network
from infer.jobs.core.errors import Stalled, Unreachable
from infer.jobs.core.options import spoken
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import GENERATING, Observer, Status
from infer.jobs.core.watchdog import Watchdog

T = TypeVar("T")

TICK = 0.05  # seconds, as are the others
_SHOW_EVERY = 0.25
_RENEW_EVERY = 1.0


class Monitor:
    def __init__(
        self,
        status: Callable[[], Status],
        observer: Observer,
        interrupts: Interrupts,
        stall_timeout: float,
    ) -> None:
        self.watchdog = Watchdog(stall_timeout)
        self._status = status
        self.observer = observer
        self._interrupts = interrupts
        self._renewals: list[Callable[[Status], None]] = []
        self._phase, self._unit, self._progress = "starting", "", (0, 0)
        self._download: network.Download | None = None
        self._shown_at = self._renewed_at = 0.0

    @property
    def status_is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= _SHOW_EVERY

    def enter(self, phase: str, unit: str = "") -> None:
        if phase != self._phase:
            self._phase, self._unit, self._progress = phase, unit, (0, 0)
            self.watchdog.touch()
            self.watchdog.stepping = phase == GENERATING
            self._shown_at = self._renewed_at = 0.0

    def report(self, done: int, total: int) -> None:
        if (done, total) != self._progress:
            self._progress = done, total
            self.watchdog.touch()

    def tick(self) -> None:
        """Raises Stopped when the run must end."""
        self._interrupts.check()
        self.watchdog.tick()
        if self.watchdog.expired:
            idle = self.watchdog.idle
            raise Stalled(f"stalled for {spoken(idle)} while {self._phase}", idle)
        if self.status_is_due:
            self._shown_at = now = time.monotonic()
            status = self._current()
            self.observer.progress(status)
            if now - self._renewed_at >= _RENEW_EVERY:
                for renew in self._renewals:
                    renew(status)
                self._renewed_at = now

    @contextmanager
    def renewing(self, renew: Callable[[Status], None]) -> Iterator[None]:
        """Meanwhile, ticks renew a lease with the current status."""
        self._renewals.append(renew)
        try:
            yield
        finally:
            self._renewals.remove(renew)

    def attending(self) -> AbstractContextManager[network.Session]:
        """Meanwhile this monitor shows what this thread does on the network, and ticks while it waits for that."""
        return network.session(self)

    def show_download(self, download: network.Download | None) -> None:
        self._download = download

    def run(self, phase: str, unit: str, work: Callable[[Progress], T]) -> T:
        """Do `work` in a thread and tick meanwhile. On a stop it is left behind, and ends at its next report."""
        self.enter(phase, unit)
        self.tick()
        return self.in_thread(work)

    def in_thread(self, work: Callable[[Progress], T]) -> T:
        """As `run`, within the current phase."""
        ended: dict[str, Any] = {}

        def report(done: int, total: int) -> None:
            session.require_open()
            self.report(done, total)

        def do_work() -> None:
            try:
                ended["result"] = work(report)
            except Unavailable as outage:  # the Hub's, since the engine knows nothing of stopping a job
                ended["error"] = Unreachable(str(outage))
            except BaseException as error:
                ended["error"] = error

        with self.attending() as session:
            thread = threading.Thread(target=copy_context().run, args=(do_work,), name=self._phase, daemon=True)
            thread.start()
            try:
                thread.join(TICK)
                while thread.is_alive():
                    self.tick()
                    thread.join(TICK)
            finally:
                session.close()
                thread.join(0.5)  # long enough to remove a half-written file
        if "error" in ended:
            raise ended["error"]
        result: T = ended["result"]
        return result

    @classmethod
    def without_checkpoint(
        cls, model: str, observer: Observer, interrupts: Interrupts, stall_timeout: float
    ) -> "Monitor":
        """For work that has no rows to count."""
        return cls(lambda: Status("", model), observer, interrupts, stall_timeout)

    def _current(self) -> Status:
        status, stalled = self._status(), self.watchdog.stalled
        phase, unit, (done, total) = self._phase, self._unit, self._progress
        if (download := self._download) and not (phase == GENERATING and status.running):
            phase, unit, done, total = f"downloading {download.name}", "bytes", download.done, download.total
        return replace(
            status,
            state="stalled" if stalled else "running",
            stalled_seconds=self.watchdog.idle if stalled else 0.0,
            phase=phase,
            phase_unit=unit,
            phase_done=done,
            phase_total=total,
        )
