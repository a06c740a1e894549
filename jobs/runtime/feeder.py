"""Reads and tokenizes rows in a thread, so that a slow disk or a huge row never holds up the job's loop."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from infer.jobs.checkpoint.todo import Todo
from infer.jobs.formats.interface import RawRow
from infer.jobs.inputs.extents import Inputs
from infer.jobs.requests.tokenized_row import RowTokenizer, TokenizedRow

BATCH_ROWS = 256
BATCH_BYTES = 1 << 19
_BATCHES_AHEAD = 16


def task_batches(inputs: Inputs, todo: Todo, maker: RowTokenizer) -> Iterator[list[TokenizedRow]]:
    for extent, raws in inputs.read(todo.any_of):
        origin = inputs.origin(extent.source)
        batch: list[tuple[int, tuple[int, ...], RawRow]] = []
        size = 0
        for index, raw in zip(extent.indices, raws, strict=True):
            if index in todo:
                batch.append((index, todo.retries_of(index), raw))
                size += len(raw.data)
            if batch and (len(batch) == BATCH_ROWS or size >= BATCH_BYTES or index == extent.indices[-1]):
                yield maker.make(batch, origin)
                batch, size = [], 0


class Feeder:
    def __init__(self, batches: Iterator[list[TokenizedRow]], on_batch: Callable[[], None]) -> None:
        self._on_batch = on_batch
        self._ready: deque[TokenizedRow] = deque()
        self._queue: queue.Queue[list[TokenizedRow] | BaseException] = queue.Queue(_BATCHES_AHEAD)
        self._closed = False
        threading.Thread(target=self._fill, args=(batches,), name="feeder", daemon=True).start()

    def take(self) -> TokenizedRow | None:
        """The next task, if one is ready."""
        if not self._ready and not self._queue.empty():
            item = self._queue.get()
            if isinstance(item, BaseException):
                raise item
            self._ready.extend(item)
            self._on_batch()
        return self._ready.popleft() if self._ready else None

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
