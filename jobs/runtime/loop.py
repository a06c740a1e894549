"""The job loop, which `infer run`, a shard and the Python API all run: rows in, finished records out."""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from infer.engine.core.request import Request
from infer.jobs.core.monitor import TICK, Monitor
from infer.jobs.core.status import GENERATING
from infer.jobs.inputs.python_rows import PythonRows
from infer.jobs.requests.row_parser import RowBatch
from infer.jobs.requests.tokenized_row import RowTokenizer, TokenizedRow
from infer.jobs.runtime.launch import show_loading
from infer.jobs.runtime.window import FinishedRow, Window
from infer.jobs.workers.coordinator import Coordinator

_BATCHES_AHEAD = 16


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


class Feeder:
    """The source for files. It reads and tokenizes in a thread, so that a slow disk never holds up the loop."""

    def __init__(self, batches: Iterator[list[TokenizedRow]], rows: int) -> None:
        """`rows` is how many the batches hold in all."""
        self.given, self.left = 0, rows
        self._batch: deque[TokenizedRow] = deque()
        self._queue: queue.Queue[list[TokenizedRow] | BaseException] = queue.Queue(_BATCHES_AHEAD)
        self._closed = False
        threading.Thread(target=self._fill, args=(batches,), name="feeder", daemon=True).start()

    @property
    def exhausted(self) -> bool:
        return not self.left

    def ready(self) -> Iterator[TokenizedRow]:
        """Raises what reading raised, once the rows before it have been taken."""
        while self._batch or not self._queue.empty():
            if self._batch:
                self.given, self.left = self.given + 1, self.left - 1
                yield self._batch.popleft()
            elif isinstance(item := self._queue.get(), BaseException):
                raise item
            else:
                self._batch.extend(item)

    def close(self) -> None:
        self._closed = True

    def _fill(self, batches: Iterator[list[TokenizedRow]]) -> None:
        try:
            for batch in batches:
                if not self._put(batch):
                    return
        except BaseException as error:
            self._put(error)

    def _put(self, item: list[TokenizedRow] | BaseException) -> bool:
        while not self._closed:
            with suppress(queue.Full):
                self._queue.put(item, timeout=0.2)
                return True
        return False


class InlineFeeder:
    """The source for a Python iterable. It draws rows in the caller's thread, as a database cursor needs."""

    def __init__(self, source: PythonRows, first: RowBatch, tokenizer: RowTokenizer) -> None:
        """`first` has been drawn already."""
        self._source = source
        self._tokenizer = tokenizer
        self._batch = deque(tokenizer.tokenize(first))

    @property
    def exhausted(self) -> bool:
        return self._source.ended and not self._batch

    def ready(self) -> Iterator[TokenizedRow]:
        if not self._batch and not self._source.ended:
            self._batch.extend(self._tokenizer.tokenize(self._source.draw()))
        while self._batch:
            yield self._batch.popleft()
