"""The job loop, which `infer run`, a shard and the Python API all run: rows in, finished records out."""

import time
from collections.abc import Iterator
from typing import Protocol

from infer.engine.core.request import Request
from infer.jobs.core.monitor import TICK, Monitor
from infer.jobs.core.status import GENERATING
from infer.jobs.requests.tokenized_row import TokenizedRow
from infer.jobs.runtime.launch import show_loading
from infer.jobs.runtime.window import FinishedRow, Window
from infer.jobs.workers.coordinator import Coordinator


class RowSource(Protocol):
    @property
    def exhausted(self) -> bool:
        """Whether it has given its last row."""

    def ready(self) -> Iterator[TokenizedRow]:
        """The rows that can be had now. Those that the caller does not take stay for the next call."""


def job_loop(
    source: RowSource, window: Window, coordinator: Coordinator, monitor: Monitor, look_ahead: float = 0.0
) -> Iterator[list[FinishedRow]]:
    """Yields the rows that have finished, often none, many times a second. The caller is the sink for their records.

    The coordinator's engines are already loaded, and can serve another loop afterwards. For up to `look_ahead` seconds
    the window fills before they get any of it, so that their schedulers can order the whole of it.
    """
    requests: list[Request] = []
    held_until = time.monotonic() + look_ahead
    while window.rows or not source.exhausted:
        opened = _open_rows(source, window, requests, monitor)
        wants_rows = window.has_room and not source.exhausted
        if not wants_rows or time.monotonic() >= held_until:
            coordinator.submit(requests, more_to_come=wants_rows)
            requests, held_until = [], 0.0
        timeout = TICK if not wants_rows else 0 if opened else TICK / 5
        window.update(coordinator.poll(timeout))
        yield window.take_finished()
        if coordinator.generating:
            monitor.enter(GENERATING)
        else:
            show_loading(coordinator, monitor, "restarting the engine")
        monitor.tick()


def _open_rows(source: RowSource, window: Window, requests: list[Request], monitor: Monitor) -> bool:
    """Moves rows into the window while it has room, and adds their requests. Returns whether there were any."""
    was_idle, opened = not window.rows, False
    for row in source.ready() if window.has_room else ():
        requests += window.open(row)
        opened = True
        if not window.has_room:
            break
    if opened and was_idle:  # the wait was the input's, and is over. Otherwise only the engines show progress
        monitor.watchdog.touch()
    return opened
