"""The job loop, which `infer run`, a shard and the Python API all run: rows in, finished records out."""

import threading
import time
from collections.abc import Generator, Iterator
from contextvars import copy_context
from functools import partial
from queue import Empty, Queue

from infer.engine.core.request import Request
from infer.engine.core.threads import start_thread
from infer.jobs.core.errors import Failure
from infer.jobs.core.monitor import TICK, Monitor
from infer.jobs.core.status import GENERATING
from infer.jobs.requests.tokenized_row import TokenizedRow
from infer.jobs.runtime.launch import show_loading
from infer.jobs.runtime.window import FinishedRow, Window
from infer.jobs.workers.coordinator import Coordinator

_BATCHES_AHEAD = 4

RowSource = Generator[TokenizedRow | None, None, None]
"""It yields None before it waits for more rows, and waits only a moment, so that the loop can see to the engines."""


def job_loop(
    source: RowSource, window: Window, coordinator: Coordinator, monitor: Monitor, look_ahead: float = 0.0
) -> Iterator[Iterator[FinishedRow]]:
    """Yields the rows that have finished, often none, many times a second. The caller is the sink for their records.

    The coordinator's engines are already loaded, and can serve another loop afterwards. For up to `look_ahead` seconds
    the window fills before they get any of it, so that their schedulers can order the whole of it.
    """
    unsent: list[Request] = []
    held_until, exhausted = time.monotonic() + look_ahead, False
    while window.rows or not exhausted:
        engines_idle, opened_before = len(unsent) == len(window.requests), window.opened
        exhausted = exhausted or _fill_window(source, window, unsent)
        if engines_idle and window.opened > opened_before:  # once they have work, only their progress counts
            monitor.watchdog.touch()
        wants_rows = window.has_room and not exhausted
        if not wants_rows or time.monotonic() >= held_until:
            coordinator.submit(unsent, more_to_come=wants_rows)
            unsent, held_until = [], 0.0
        window.update(coordinator.poll(TICK if window.rows and not wants_rows else 0))
        yield window.take_finished()
        if coordinator.generating:
            monitor.enter(GENERATING)
        else:
            show_loading(coordinator, monitor, "restarting the engine")
        monitor.tick()


def _fill_window(source: RowSource, window: Window, unsent: list[Request]) -> bool:
    """Opens the rows that are ready and have room, and adds their requests. Returns whether the source has ended."""
    try:
        while window.has_room and (row := next(source)):
            unsent += window.open(row)
    except StopIteration:
        return True
    return False


def prefetched(batches: Iterator[list[TokenizedRow]], rows: int) -> RowSource:
    """The source for files. A thread reads and tokenizes those `rows`, so that a slow disk never holds up the loop."""
    ready: Queue[list[TokenizedRow] | BaseException] = Queue(_BATCHES_AHEAD)
    closed = threading.Event()

    def read() -> None:
        for batch in batches:
            ready.put(batch)
            if closed.is_set():
                return
        # This is heard only if rows are still awaited.
        raise Failure("the input ended before all its rows were read. Finished rows are kept: run the job again")

    start_thread("feeder", partial(copy_context().run, read), on_death=ready.put)
    try:
        while rows:
            if ready.empty():
                yield None
            try:
                batch = ready.get(timeout=TICK / 5)
            except Empty:
                continue
            if isinstance(batch, BaseException):
                raise batch
            rows -= len(batch)
            yield from batch
    finally:
        closed.set()
        while not ready.empty():  # the thread may be waiting for room
            ready.get()
