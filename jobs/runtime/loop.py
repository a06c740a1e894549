"""The job's loop: feed the workers, collect what they finish, and save it."""

import time
from collections.abc import Iterator

from infer.engine.core.machine import collecting_seldom
from infer.engine.core.request import Request
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.monitor import TICK, Monitor
from infer.jobs.core.status import GENERATING, Observer, Status
from infer.jobs.outputs.output_file import Results
from infer.jobs.outputs.samples import SampleMaker
from infer.jobs.requests.tokenized_row import TokenizedRow
from infer.jobs.runtime.feeder import Feeder
from infer.jobs.runtime.launch import show_loading
from infer.jobs.runtime.meter import Meter
from infer.jobs.runtime.recorder import Recorder
from infer.jobs.runtime.window import Window
from infer.jobs.workers.coordinator import Coordinator

_FIRST_LOOK = 1.5  # seconds spent filling the window before the engine gets any of it, so that it plans for all
_COUNTED = ("computed_prompt_tokens", "swap_outs", "recomputes")


class Generation:
    def __init__(
        self,
        checkpoint: Checkpoint,
        results: Results,
        todo: Todo,
        coordinator: Coordinator,
        samples: SampleMaker,
        monitor: Monitor,
        observer: Observer,
        seconds: dict[str, float],
    ) -> None:
        """`seconds` has the load_seconds and run_seconds that this run has already spent."""
        self._coordinator = coordinator
        self._monitor = monitor
        self._results = results
        self._seconds = seconds
        self._window = Window(checkpoint.ledger, todo.retry, samples, len(coordinator.workers))
        self._recorder = Recorder(checkpoint, results, self._window, todo, self._counters, observer)
        self._meter = Meter(coordinator, self._window, dict(checkpoint.ledger.counters()))
        self._opened, self._wanted = 0, todo.left
        self._began = time.monotonic()

    @collecting_seldom()
    def run(self, batches: Iterator[list[TokenizedRow]]) -> None:
        feeder = Feeder(batches, self._monitor.watchdog.touch)
        try:
            self._submit(self._first_look(feeder))
            while self._window.rows or self._opened < self._wanted:
                self._submit(self._open_rows(feeder))
                for completion in self._coordinator.poll(TICK / 5 if self._window.has_room else TICK):
                    self._window.complete(completion)
                self._recorder.save_if_due(status_is_due=self._monitor.status_is_due)
                self._tick()
        finally:
            feeder.close()
            self._save()

    @property
    def progressed(self) -> bool:
        """Whether this run has anything to show."""
        return self._recorder.saved_work

    def half_written_tokens(self) -> int:
        firsts = (row for row in self._window.rows.values() if not row.earlier)
        return sum(count for row in firsts for count in row.saved.values())

    def status(self, stored: Status) -> Status:
        return self._meter.add_to(stored, self._opened, self._wanted - self._opened)

    def _first_look(self, feeder: Feeder) -> list[Request]:
        requests = self._open_rows(feeder)
        while self._opened < self._wanted and self._window.has_room and time.monotonic() - self._began < _FIRST_LOOK:
            self._tick()
            time.sleep(0.005)
            requests += self._open_rows(feeder)
        return requests

    def _open_rows(self, feeder: Feeder) -> list[Request]:
        requests = []
        while self._window.has_room and (task := feeder.take()):
            self._opened += 1
            requests += self._window.open(task)
        return requests

    def _submit(self, requests: list[Request]) -> None:
        self._coordinator.submit(requests, more_to_come=self._window.has_room and self._opened < self._wanted)

    def _tick(self) -> None:
        if self._coordinator.generating:
            self._monitor.enter(GENERATING)
        else:
            show_loading(self._coordinator, self._monitor, "restarting the engine")
        self._monitor.tick()

    def _save(self) -> None:
        try:
            if self._recorder.sound:
                self._recorder.save(tokens=True)
        finally:
            self._results.close(in_step=self._recorder.sound)

    def _counters(self) -> dict[str, float]:
        counts = self._coordinator.counts
        run_seconds = self._seconds["run_seconds"] + time.monotonic() - self._began
        return {name: counts[name] for name in _COUNTED} | self._seconds | {"run_seconds": run_seconds}
