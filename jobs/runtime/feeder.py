"""The job loop's sources of tokenized rows: one for files, and one for a Python iterable."""

import queue
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from infer.jobs.inputs.python_rows import PythonRows
from infer.jobs.requests.row_parser import RowBatch
from infer.jobs.requests.tokenized_row import RowTokenizer, TokenizedRow

_BATCHES_AHEAD = 16


class Feeder:
    """Reads and tokenizes in a thread, so that a slow disk or a huge row never holds up the job loop."""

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
    """Draws rows in the caller's thread, as a database cursor needs, and only when the window has room for them."""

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
