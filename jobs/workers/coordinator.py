"""Data parallelism: runs a job's requests on any number of workers, and keeps them running if one fails."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

from infer.engine.core.errors import Refusal
from infer.engine.core.report import Loaded, Report
from infer.engine.core.request import Request, Tokens
from infer.jobs.core.errors import Failure
from infer.jobs.core.options import spoken
from infer.jobs.core.status import Observer
from infer.jobs.core.watchdog import Watchdog
from infer.jobs.workers.inbox import Inbox
from infer.jobs.workers.load_balancer import Backlog, balance
from infer.jobs.workers.messages import Exited, Loader, Loading, Returned, Setup, Start, Started, ThreadDied
from infer.jobs.workers.supervisor import Envelope, Outputs, Supervisor, WorkerConfig

_REPORTS_A_SECOND = 40  # full ones, from all workers together
_LONGEST_REPORT_GAP = 2.0  # seconds
_WAIT_FOR_A_PLACE = 5.0  # seconds after which a worker that has no machine gives up its suspects


@dataclass(frozen=True)
class Watch:
    """Whom a coordinator tells of what happens."""

    observer: Observer
    watchdog: Watchdog  # the job's own
    stall_timeout: float


class Coordinator:
    """Every unfinished sample is in the backlog or with exactly one worker, so each is completed exactly once."""

    def __init__(self, starts: list[Start], loader_for: Callable[[str], Loader], dtype: str, log: Path, watch: Watch):
        self.loaded: Loaded | None = None  # what the first worker to load said
        self.backlog = Backlog()
        self.started_at: dict[int, float] = {}  # by request id, of those unfinished, oldest first
        self._loader_for = loader_for
        self._watch = watch
        self._config = WorkerConfig(loader_for(dtype), watch.stall_timeout)
        self._unfinished: dict[int, int] = {}  # how many samples each request has left
        self._involved: dict[int, Supervisor] = {}  # by request id: the first worker that failed while it ran
        self._moves: Counter[int] = Counter()  # of suspects, away from a worker that had no machine
        self._more_to_come = False
        self._warnings: list[str] = []  # held back until some worker has loaded
        self._failure: Exception | None = None  # held back until what came before it has been given out
        self._inbox = Inbox[Envelope]()
        self.workers: list[Supervisor] = []
        try:
            for number, start in enumerate(starts):
                own_log = log if len(starts) == 1 else log.with_stem(f"{log.stem}-{number}")
                self.workers.append(Supervisor(start, own_log, self._config, self._inbox))
        except BaseException:
            self.close()
            raise

    @property
    def counts(self) -> Counter[str]:
        return sum((worker.counts for worker in self.workers), Counter())

    @property
    def loading(self) -> Loading:
        """How far the slowest is, of those that have begun."""
        begun = [worker.loading for worker in self.workers if worker.state == "loading" and worker.loading.total]
        return min(begun, key=lambda loading: loading.done / loading.total, default=Loading(0, 0))

    @property
    def all_want_work(self) -> bool:
        """Whether requests that were submitted now would be shared among all the workers."""
        return len(self.workers) == 1 or all(worker.wants_work or worker.state == "retired" for worker in self.workers)

    @property
    def generating(self) -> bool:
        """False while all that there is to do waits for an engine to start."""
        busy = [worker for worker in self.workers if worker.load] or self.workers
        return any(worker.loaded for worker in busy)

    def set_up(self, setup: Setup, canary: Tokens) -> None:
        """`canary` is a prompt that any sound engine can answer."""
        gap = min((len(self.workers) - 1) / _REPORTS_A_SECOND, _LONGEST_REPORT_GAP, self._watch.stall_timeout / 4)
        self._config.setup, self._config.canary = setup._replace(report_gap=gap), canary
        for worker in self.workers:
            worker.worker.send(self._config.setup)

    def submit(self, requests: list[Request], *, more_to_come: bool = False) -> None:
        """The requests become the coordinator's, which adds to their tokens. No unfinished one may have the same id."""
        self._more_to_come = more_to_come
        if requests:
            self._unfinished.update((request.request_id, len(request.samples)) for request in requests)
            self.backlog.add(requests)
            balance(self.backlog, self.workers, more_to_come)

    def abort(self, request_ids: frozenset[int]) -> None:
        """Withdraws these unfinished requests, wherever they are. No poll tells of them again. Ids are not reused."""
        self.backlog.discard(request_ids)
        for worker in self.workers:
            worker.abort(request_ids)
        for request_id in request_ids:
            self._forget(request_id)

    def poll(self, timeout: float) -> Outputs:
        """Raises Refusal or Failure when no worker is left, or a thread has died."""
        if self._failure:
            raise self._failure
        outputs = Outputs()
        try:
            self._take_messages(outputs, timeout)
        except (Refusal, Failure) as failure:
            if not outputs.completions and not outputs.new_tokens:
                raise
            self._failure = failure
        for completion in outputs.completions:
            self._count_completion(completion.request_id)
        if self._failure:
            return outputs
        if len(self.workers) > 1:  # a lone worker's stall is the job's
            self._look_for_stalls()
        while self.loaded and self._warnings:
            self._watch.observer.warning(self._warnings.pop(0))
        balance(self.backlog, self.workers, self._more_to_come)
        return outputs

    def stacks(self) -> str:
        if len(self.workers) == 1:
            return self.workers[0].worker.stacks()
        awaited = [worker for worker in self.workers if worker.placed and (worker.load or not worker.loaded)]
        return "\n".join(f"{self._name(worker)}:\n{worker.worker.stacks()}" for worker in awaited[:4])

    def close(self) -> None:
        """All at once, since each may take a moment to die."""
        self._inbox.close()
        closers = []
        for worker in self.workers[1:]:
            closer = Thread(target=worker.worker.close, daemon=True)
            try:
                closer.start()
                closers.append(closer)
            except RuntimeError:  # there is no memory for a thread
                worker.worker.close()
        for worker in self.workers[:1]:
            worker.worker.close()
        for closer in closers:
            closer.join()

    def _take_messages(self, outputs: Outputs, timeout: float) -> None:
        for worker, generation, message in self._inbox.drain(timeout):
            if generation != worker.generation:
                continue
            if isinstance(message, ThreadDied):
                advice = "Finished rows are kept: run the job again"
                advice += ", with more memory" if message.how.endswith("memory") else ""
                raise Failure(f"{self._whose(worker)}{message.how}. {advice}")
            self._watch.watchdog.touch()
            worker.watchdog.touch()
            try:
                self._take(worker, worker.current(message), outputs)
            except (Refusal, Failure) as error:
                self._retire(worker, error)

    def _take(self, worker: Supervisor, message: object, outputs: Outputs) -> None:
        match message:
            case Report(counters=counters) if counters.shrinks > worker.counters.shrinks:
                self._watch.observer.notice(
                    f"{self._whose(worker)}a step ran out of memory. Going on with smaller steps"
                )
            case Started(request_ids):
                for request_id in sorted(request_id for request_id in request_ids if request_id in self._unfinished):
                    self.started_at.setdefault(request_id, time.monotonic())
            case Returned(samples):
                self.backlog.put_back(worker.take_back(samples))
            case Loaded() if self.loaded is None:
                self.loaded, self._config.loader = message, self._loader_for(message.dtype)
            case Loaded() if self.loaded and self.loaded.overlap and not message.overlap:  # only a GPU's steps overlap
                raise Failure(f"a new engine found no GPU, only {message.device}. See `nvidia-smi`, and run again")
            case Loaded() if self.loaded and message.dtype != self.loaded.dtype:  # on an unlike device, by `auto`
                worker.worker.close()
                worker.start(canary=True)
                return
            case Loaded() if self.loaded:
                for warning in message.warnings:  # of the speed of its kernels
                    if warning not in self.loaded.warnings:
                        self._watch.observer.notice(self._whose(worker) + warning)
            case Exited(how):
                self._replace(worker, "crashed", how)
            case Refusal() | Failure():
                raise message
        worker.take(message, outputs)

    def _count_completion(self, request_id: int) -> None:
        self._unfinished[request_id] -= 1
        if not self._unfinished[request_id]:
            self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        self._unfinished.pop(request_id, None)
        self.started_at.pop(request_id, None)
        self._involved.pop(request_id, None)
        self._moves.pop(request_id, None)

    def _replace(self, worker: Supervisor, event: str, how: str) -> None:
        """Most failures are no request's fault. So while other workers can go on with a request, it is bisected only
        once it has been running in the failures of two workers.
        """
        name, suspects = self._name(worker), worker.suspects()
        others_go_on = any(other.ready for other in self.workers if other is not worker)
        twice = {request_id for request_id in suspects if self._involved.setdefault(request_id, worker) is not worker}
        to_try = twice if others_go_on else set(suspects)
        self.backlog.put_back(worker.replace(how, to_try))
        self._watch.observer.notice(f"{name} {event} ({how}). Starting a new one")

    def _retire(self, worker: Supervisor, error: Exception) -> None:
        """The warning waits until some worker has loaded, because the same error may be about to end them all."""
        name = self._name(worker)
        self.backlog.put_back(worker.retire())
        if all(other.state == "retired" for other in self.workers):
            raise error
        self._warnings.append(f"going on without {name}: {error}")

    def _look_for_stalls(self) -> None:
        for worker in self.workers:
            worker.tick()
            if worker.watchdog.expired:
                self._watch.watchdog.touch()
                worker.worker.stacks()  # which writes them to its log
                try:
                    self._replace(worker, "stalled", f"no progress for {spoken(worker.watchdog.idle)}")
                except Failure as error:
                    self._retire(worker, error)
                return  # that took a moment, and the job has signals and a heartbeat to see to
            if worker.state == "waiting" and worker.load:
                self._move_suspects_if_due(worker)

    def _move_suspects_if_due(self, worker: Supervisor) -> None:
        """A machine may never come. But a move ends a bisection, so each doubles the wait before the next."""
        request_ids = worker.in_flight.unfinished
        patience = _WAIT_FOR_A_PLACE * 2 ** max(self._moves[request_id] for request_id in request_ids)
        if time.monotonic() - worker.since > patience and any(other.ready for other in self.workers):
            self._moves.update(request_ids.keys())
            self.backlog.put_back(worker.release_all())

    def _name(self, worker: Supervisor) -> str:
        if len(self.workers) == 1:
            return "the engine"
        return f"worker {self.workers.index(worker)}" + (f" on {worker.placed.place}" if worker.placed else "")

    def _whose(self, worker: Supervisor) -> str:
        return "" if len(self.workers) == 1 else f"{self._name(worker)}: "
