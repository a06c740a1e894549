"""Keeps an engine running for a job: gives it requests, follows their tokens, and replaces it when it crashes."""

import time
from collections import Counter
from collections.abc import Callable

from infer.engine.errors import BadRow, Refusal
from infer.engine.loading import Loaded
from infer.engine.report import Gauges, Report
from infer.engine.request import Completion, Request, Tokens, tokens_of
from infer.engine.sampling import Sampling
from infer.jobs.errors import Failure
from infer.jobs.observer import Observer
from infer.jobs.workers.messages import Exited, Loader, Loading, Setup, Started, Worker
from infer.jobs.workers.trials import Trials

_PROBE = -1  # the index of the request that shows whether an engine works at all
_MOST_FAILED_STARTS = 3


class Supervisor:
    """A request's `samples` and `scores` are kept up to date, so that a new engine goes on where the old one ended."""

    def __init__(
        self, start_worker: Callable[[], Worker], loader: Loader, observer: Observer, on_activity: Callable[[], None]
    ) -> None:
        self.loading = Loading(0, 0)
        self.loaded: Loaded | None = None
        self.gauges = Gauges()
        self.started_at: dict[int, float] = {}  # of unfinished rows, oldest first
        self._start_worker = start_worker
        self._loader = loader
        self._observer = observer
        self._on_activity = on_activity
        self._setup: Setup | None = None
        self._probe = tokens_of()
        self._requests: dict[int, Request] = {}
        self._unfinished: dict[int, set[int]] = {}
        self._held: set[int] = set()  # rows that the present engine has not been given
        self._trials = Trials()
        self._accused: tuple[int, str] | None = None
        self._failed_starts = 0
        self._earlier_counts: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._start(probe=False)

    @property
    def counts(self) -> Counter[str]:
        return self._earlier_counts + self._counts

    def set_up(self, setup: Setup, probe: Tokens) -> None:
        """`probe` is a prompt that any sound engine can answer."""
        self._setup, self._probe = setup, probe
        self.worker.send(setup)

    def submit(self, requests: list[Request]) -> None:
        for request in requests:
            self._requests[request.index] = request
            self._unfinished[request.index] = set(request.samples)
            self._held.add(request.index)
        self._dispatch()

    def poll(self, timeout: float) -> list[Completion]:
        completions: list[Completion] = []
        for message in self.worker.receive(timeout):
            self._on_activity()
            match message:
                case Report():
                    completions += self._take_report(message)
                case Started(rows):
                    self._take_started(rows.intersection(self._requests))
                case Loading():
                    self.loading = message
                case Loaded():
                    self._take_loaded(message)
                case Refusal():
                    raise message
                case Exited(how):
                    self._restart(how)
        self._dispatch()
        return completions

    def _start(self, *, probe: bool) -> None:
        self.loaded, self.gauges, self._probing = None, Gauges(), probe
        self.worker = self._start_worker()
        self.worker.send(self._loader)
        if self._setup:
            self.worker.send(self._setup)

    def _take_loaded(self, loaded: Loaded) -> None:
        self.loaded, self._failed_starts = loaded, 0
        if self._probing:
            sampling = Sampling(max_tokens=2, ignore_eos=True)
            self.worker.send([Request(_PROBE, self._probe, sampling, 0, {0: tokens_of()})])

    def _take_started(self, rows: set[int]) -> None:
        """They count as running at once, since the step may never end."""
        running, swapped = self.gauges.running_rows | rows, self.gauges.swapped_rows - rows
        self.gauges = self.gauges._replace(running_rows=running, swapped_rows=swapped)
        for row in sorted(rows):
            self.started_at.setdefault(row, time.monotonic())

    def _dispatch(self) -> None:
        if self.loaded and not self._probing and self._held and (rows := self._trials.admit(self._held)):
            self._held.difference_update(rows)
            self.worker.send([self._rest_of(self._requests[row]) for row in rows])

    def _rest_of(self, request: Request) -> Request:
        unfinished = self._unfinished[request.index]
        if len(unfinished) == len(request.samples):
            return request
        return request._replace(samples={sample: request.samples[sample] for sample in sorted(unfinished)})

    def _take_report(self, report: Report) -> list[Completion]:
        if self._probing:
            return self._after_probe(report.completions[0]) if report.completions else []
        if report.counters.shrinks > self._counts["shrinks"]:
            self._observer.warning("a step ran out of memory. Going on with smaller steps")
        self.gauges, self._counts = report.gauges or self.gauges, Counter(vars(report.counters))
        for row, sample, tokens in report.new_tokens:
            self._requests[row].samples[sample].extend(tokens)
            self._trials.wrote(row, len(tokens) / len(self._unfinished[row]))
        for row, sample, scores in report.new_scores:
            self._requests[row].scores[sample].extend(scores)
        return [self._complete(completion) for completion in report.completions]

    def _complete(self, completion: Completion) -> Completion:
        row = completion.index
        self._unfinished[row].remove(completion.sample)
        if not self._unfinished[row]:
            del self._requests[row], self._unfinished[row]
            self._held.discard(row)
            self.started_at.pop(row, None)
            self._trials.finished(row)
        return completion

    def _after_probe(self, probe: Completion) -> list[Completion]:
        if probe.error:
            raise _device_fault(probe.error.message)
        accused, self._accused, self._probing = self._accused, None, False
        if accused is None:
            return []
        row, how = accused
        error = BadRow(
            "engine_crash", f"it crashed a fresh engine by itself ({how}). See engine.log in the job's folder"
        )
        failed = (Completion(row, n, tokens_of(), "", "error", None, error) for n in sorted(self._unfinished[row]))
        return [self._complete(completion) for completion in failed]

    def _restart(self, how: str) -> None:
        self.worker.close()
        if self.loaded is None:
            self._failed_starts += 1
            if self._failed_starts == _MOST_FAILED_STARTS:
                raise Failure(f"the engine could not start ({how}). See engine.log in the job's folder")
        elif self._probing:
            raise _device_fault(how)
        else:
            given = self._requests.keys() - self._held
            if (row := self._trials.crashed(given.intersection(self.started_at) or given)) is not None:
                self._accused = row, how
        self._observer.warning(f"the engine crashed ({how}). Starting a new one")
        self._held = set(self._requests)
        self._earlier_counts, self._counts = self.counts, Counter()
        self._start(probe=bool(self._setup))


def _device_fault(how: str) -> Failure:
    return Failure(
        f"a fresh engine failed on a known-good prompt too ({how}), so the device is at fault and not a row. "
        "See engine.log in the job's folder, and run the job again on a sound device"
    )
