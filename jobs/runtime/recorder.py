"""Makes a run's work durable: records within a moment, and half-written answers every half minute."""

import time
from collections.abc import Callable
from typing import Any

import orjson

from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core import json_values
from infer.jobs.core.status import Observer
from infer.jobs.outputs import records
from infer.jobs.outputs.output_file import Results
from infer.jobs.runtime.window import Window

TOKENS_EVERY = 30.0  # seconds
_MOST_UNSAVED = 2048  # records


class Recorder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        results: Results,
        window: Window,
        todo: Todo,
        counters: Callable[[], dict[str, float]],
        observer: Observer,
    ) -> None:
        self._checkpoint = checkpoint
        self._results = results
        self._window = window
        self._todo = todo
        self._counters = counters
        self._observer = observer
        self._tokens_at = time.monotonic()
        self.saved_work = False
        self.sound = True  # false from when a write begins until it has ended well

    def save_if_due(self, *, status_is_due: bool) -> None:
        """Records are saved just before the status is shown, which counts a row as finished only then."""
        if time.monotonic() - self._tokens_at >= TOKENS_EVERY:
            self.save(tokens=True)
        elif len(self._window.finished) >= (1 if status_is_due else _MOST_UNSAVED):
            self.save(tokens=False)

    def save(self, *, tokens: bool) -> None:
        """The journal first: OUT never shows a record that a kill could take back."""
        finished, self._window.finished = self._window.finished, []
        entries: list[tuple[list[Any], bytes]] = [
            (["record", row.task.index, row.task.attempt, *records.outcome_of(record)], json_values.dumps(record))
            for row, record in finished
        ]
        firsts = [(header[1], payload) for header, payload in entries if not header[2]]
        for task, sample, start, answer in self._window.take_unsaved() if tokens else ():
            kind, payload = answer.entry_from(start)
            entries.append(([kind, task.index, task.attempt, sample, start], payload))
        self.sound = False
        self._checkpoint.append([*entries, (["counters"], orjson.dumps(self._counters()))])
        self._todo.left -= len(finished)
        self.saved_work |= bool(entries)
        self._results.append(firsts)
        self.sound = True
        for row, _ in finished:
            self._todo.errors_left -= bool(row.earlier and row.earlier["error"])
            if row.error:
                self._observer.row_error(row.task.index, row.error.code, f"{row.task.where}: {row.error.message}")
        if tokens:
            self._tokens_at = time.monotonic()
