"""A file job's sink. It makes records durable within a moment, and half-written answers every half minute."""

import time
from collections.abc import Callable

import orjson

from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.status import Observer
from infer.jobs.outputs import records
from infer.jobs.outputs.output_file import Output
from infer.jobs.runtime.window import FinishedRow, Window

TOKENS_EVERY = 30.0  # seconds
_MOST_UNSAVED = 2048  # records


class Recorder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        output: Output | None,
        window: Window,
        todo: Todo,
        counters: Callable[[], dict[str, float]],
        observer: Observer,
    ) -> None:
        """A shard has no `output`. `counters` gives this run's totals so far."""
        self.saved_work = False
        self._checkpoint = checkpoint
        self._output = output
        self._window = window
        self._todo = todo
        self._counters = counters
        self._observer = observer
        self._unsaved: list[FinishedRow] = []
        self._tokens_at = time.monotonic()
        self._sound = True  # false from when a write begins until it has ended well

    def take(self, finished: list[FinishedRow], *, status_is_due: bool) -> None:
        """Records are saved just before the status is shown, which counts a row as finished only then."""
        self._unsaved += finished
        if time.monotonic() - self._tokens_at >= TOKENS_EVERY:
            self._save(tokens=True)
        elif len(self._unsaved) >= (1 if status_is_due else _MOST_UNSAVED):
            self._save(tokens=False)

    def close(self) -> None:
        """Saves all that there is, however the loop has ended, unless a write has failed."""
        try:
            if self._sound:
                self._unsaved += self._window.take_finished()
                self._save(tokens=True)
        finally:
            if self._output:
                self._output.close(in_step=self._sound)

    def _save(self, *, tokens: bool) -> None:
        """The journal comes first, so OUT never shows a record that a kill could take back."""
        finished, self._unsaved = self._unsaved, []
        entries = [records.journal_entry(entry.row, record) for entry, record in finished]
        first_attempts = [(header[1], payload) for header, payload in entries if not header[2]]
        for row, sample, start, output in self._window.take_unsaved() if tokens else ():
            kind, payload = output.entry_from(start)
            entries.append(([kind, row.index, row.attempt, sample, start], payload))
        self._sound = False
        self._checkpoint.append([*entries, (["counters"], orjson.dumps(self._counters()))])
        self._todo.left -= len(finished)
        self.saved_work |= bool(entries)
        if self._output:
            self._output.append(first_attempts)
        self._sound = True
        for entry, _ in finished:
            self._todo.errors_left -= bool(entry.earlier and entry.earlier["error"])
            if entry.error:
                self._observer.row_error(entry.row.index, entry.error.code, f"{entry.row.where}: {entry.error.message}")
        if tokens:
            self._tokens_at = time.monotonic()
