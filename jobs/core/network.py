"""Connects a wait for a server or a disk to the run's monitor, so that it heeds signals, shows and is no stall.

That work lies far below the monitor, inside a format's reader or a library's callback, so it finds the monitor through
a context variable. A thread that reads input must therefore be started in a copy of its parent's context.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

from infer.engine.core.report import Progress
from infer.jobs.core.errors import Stopped
from infer.jobs.core.status import Observer
from infer.jobs.core.watchdog import Watchdog

T = TypeVar("T")

_NAP = 0.05  # seconds


class Download(NamedTuple):
    name: str
    done: int
    total: int  # 0 where it is not known


class Attendant(Protocol):
    """The part of a Monitor that is needed here."""

    observer: Observer
    watchdog: Watchdog

    def show_download(self, download: Download | None) -> None: ...

    def in_thread(self, work: Callable[[Progress], T]) -> T: ...


class Session:
    """A stretch of a run under one monitor. Threads that outlive it are stopped at their next sign of life."""

    def __init__(self, monitor: Attendant, outer: "Session | None") -> None:
        self.monitor = monitor
        self.thread = threading.current_thread()  # the one that ticks
        self.copies: dict[str, Any] = outer.copies if outer else {}
        self._is_open = True

    def require_open(self) -> None:
        if not self._is_open:
            raise Stopped

    def close(self) -> None:
        self._is_open = False


_current: ContextVar[Session | None] = ContextVar("network session", default=None)


@contextmanager
def session(monitor: Attendant) -> Iterator[Session]:
    own = Session(monitor, outer := _current.get())
    token = _current.set(own)
    try:
        yield own
    finally:
        _current.reset(token)
        own.close()
        if not outer:
            own.copies.clear()


def copies() -> dict[str, Any]:
    """A place for downloaded files, by URL, which is emptied when the outermost session ends."""
    return own.copies if (own := _current.get()) else {}


def attended(work: Callable[[], T]) -> T:
    """Does work that may block. The monitor's own thread hands it to another, and ticks meanwhile."""
    if (own := _current.get()) and own.thread is threading.current_thread():
        return own.monitor.in_thread(lambda _: work())
    return work()


def alive() -> None:
    """The network has made progress."""
    if own := _current.get():
        own.require_open()
        own.monitor.watchdog.touch()


def wait(seconds: float, why: str) -> None:
    """A back-off's pause. It is bounded, so the watchdog takes it for progress."""
    until = time.monotonic() + seconds
    alive()
    if own := _current.get():
        own.monitor.observer.notice(why)
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, _NAP))
        alive()


@contextmanager
def downloading(name: str) -> Iterator[Progress]:
    """Meanwhile the status shows the bytes that are reported."""
    own = _current.get()
    show = own.monitor.show_download if own else lambda download: None
    try:
        yield lambda done, total: show(Download(name, done, total))
    finally:
        show(None)
