"""Supervises one worker: starts it, follows its tokens, restarts it, and finds out whether a request crashed it."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from infer.engine.api import ModelLoader
from infer.engine.core.errors import BadRow, CaptureFailed
from infer.engine.core.report import Counters, Gauges, Loaded, Report
from infer.engine.core.request import Completion, Request, Tokens, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.scores import Scores
from infer.jobs.core.errors import Failure
from infer.jobs.core.status import WorkerState
from infer.jobs.core.watchdog import Watchdog
from infer.jobs.workers.crash_bisect import CrashBisect
from infer.jobs.workers.in_flight import InFlight
from infer.jobs.workers.inbox import Inbox, size_of
from infer.jobs.workers.messages import (
    Abort,
    DryRun,
    Loader,
    Loading,
    Placed,
    Setup,
    Start,
    Started,
    Steal,
    Timed,
    WantsWork,
)

_CANARY = -1  # the id of the request that shows whether a restarted engine works at all
_MOST_FAILED_STARTS = 3
_STALL_SHARE = 0.9  # of the job's timeout, so that a stalled worker is replaced before the job gives up


@dataclass
class WorkerConfig:
    """What all of a job's workers have in common. The set-up comes later than the first engines' start."""

    loader: Loader
    stall_timeout: float
    setup: Setup | None = None
    canary: Tokens = field(default_factory=tokens_of)  # a prompt that any sound engine can answer


class Envelope(NamedTuple):
    """A worker's message, as it lies in the coordinator's inbox."""

    sender: "Supervisor"
    generation: int  # counts the worker's engines, so that a replaced one's late messages are dropped
    message: object


@dataclass(slots=True)
class Outputs:
    """What the engines have produced since the last poll. A sample's new tokens all come before its completion."""

    new_tokens: list[tuple[int, int, Tokens]] = field(default_factory=list)  # (request id, sample, tokens)
    new_scores: list[tuple[int, int, Scores]] = field(default_factory=list)  # of those, under `logprobs`
    completions: list[Completion] = field(default_factory=list)


class Supervisor:
    """Its methods raise Failure when it is no use to start the worker again."""

    def __init__(self, start: Start, log: Path, config: WorkerConfig, inbox: Inbox[Envelope]) -> None:
        self.log = log
        self.in_flight = InFlight()
        self.generation = self.restarts = 0
        self.assigned_at = 0.0  # when it was last given requests, or had some stolen
        self._start_worker = start
        self._config = config
        self._inbox = inbox
        self._withheld: set[int] = set()  # suspects that the present engine has not been given
        self._bisect = CrashBisect()
        self._culprit: tuple[int, str] | None = None
        self._failed_starts = 0
        self._eager = False  # for good, once a capture has failed
        self._untold: tuple[str, ...] = ()  # the warning of that, until an engine has loaded and passed it on
        self._earlier_counts: Counter[str] = Counter()
        self.counters = Counters()  # the present engine's
        self.start(canary=False)

    def _forget_engine(self, state: WorkerState) -> None:
        """Resets all that lasts only as long as one engine."""
        self.generation += 1
        self.state: WorkerState = state
        self.since = time.monotonic()
        self.placed: Placed | None = None
        self.loading = Loading(0, 0)
        self.loaded: Loaded | None = None
        self.gauges = Gauges()
        self.wants_work = self.steal_pending = self.is_timing = False
        self.timed: Timed | None = None
        self.watchdog = Watchdog(self._config.stall_timeout, _STALL_SHARE)
        self._started: set[int] = set()
        self._has_aborted = False
        self._earlier_counts, self.counters = self.counts, Counters()

    @property
    def ready(self) -> bool:
        """Whether it takes ordinary requests."""
        return self.state == "working" and not self._bisect.under_way

    @property
    def load(self) -> int:
        return self.in_flight.sequences

    @property
    def has_room(self) -> bool:
        return self.wants_work and self.loaded is not None and self.load < self.loaded.limits.max_sequences

    @property
    def shown_state(self) -> WorkerState:
        if self.state in ("loading", "working") and self.watchdog.stalled:
            return "stalled"
        return "idle" if self.state == "working" and not self.load else self.state

    @property
    def counts(self) -> Counter[str]:
        return self._earlier_counts + Counter(vars(self.counters))

    def start(self, *, canary: bool) -> None:
        self._forget_engine("waiting")
        self._awaits_canary, generation = canary, self.generation

        def post(message: object) -> None:
            self._inbox.put(Envelope(self, generation, message), size_of(message))

        loader = self._config.loader
        if self._eager:
            assert isinstance(loader, ModelLoader)  # no other captures graphs
            loader = loader.without_graphs(self._untold)
        self.worker = self._start_worker(loader, self.log, post)
        if self._config.setup:
            self.worker.send(self._config.setup)

    def give(self, requests: list[Request]) -> None:
        self.assigned_at = time.monotonic()
        self.in_flight.add(requests)
        self._send(requests)

    def steal(self, share: float) -> None:
        self.steal_pending, self.assigned_at = True, time.monotonic()
        self.worker.send(Steal(share))

    def dry_run(self, requests: list[Request]) -> None:
        self.is_timing = True
        self.worker.send(DryRun(requests))

    def abort(self, request_ids: frozenset[int]) -> None:
        """They are forgotten at once, without waiting for the engine."""
        if own := request_ids.intersection(self.in_flight.unfinished):
            self._release(own)
            self._started -= own
            self._withheld -= own
            for request_id in own:
                self._bisect.finished(request_id)
            if self._culprit and self._culprit[0] in own:
                self._culprit = None
            self._has_aborted = True
            self.worker.send(Abort(own))

    def current(self, message: object) -> object:
        """The message, less what it says of aborted requests."""
        return self.in_flight.own_part(message) if self._has_aborted and not self._awaits_canary else message

    def take(self, message: object, outputs: Outputs) -> None:
        match message:
            case Report():
                self._take_report(message, outputs)
            case Started(request_ids):
                self._take_started(request_ids)
            case WantsWork():
                self.wants_work = True
            case Timed():
                self.timed, self.is_timing = message, False
            case Placed():
                self.placed, self.state = message, "loading"
            case Loading():
                self.loading = message
            case Loaded():
                self._take_loaded(message)
            case CaptureFailed():
                self._start_eagerly(message)

    def take_back(self, samples: list[tuple[int, int]]) -> list[Request]:
        """The samples that were stolen, now that the engine has given them up."""
        requests = self.in_flight.release(samples)
        self._started.intersection_update(self.in_flight.unfinished)
        self.steal_pending = False
        return requests

    def suspects(self) -> set[int]:
        """The requests that may be the cause, if the engine fails now."""
        return self._started or self.in_flight.unfinished.keys() - self._withheld

    def replace(self, how: str, to_try: Collection[int]) -> list[Request]:
        """Starts a new engine, which keeps the suspects `to_try`. Returns the rest, for any worker."""
        self.worker.close()
        if self.loaded is None:
            self._failed_starts += 1
            if self._failed_starts == _MOST_FAILED_STARTS:
                raise Failure(f"the engine could not start ({how}). {self._see_log()}")
        elif self._awaits_canary:
            raise self._device_fault(how)
        elif (request_id := self._bisect.crashed(to_try)) is not None:
            self._culprit = request_id, how
        self._withheld = self.in_flight.unfinished.keys() & {*self._bisect.suspects(), *(self._culprit or ())[:1]}
        self.restarts += 1
        self.start(canary=bool(self._config.setup))
        return self._release(self.in_flight.unfinished.keys() - self._withheld)

    def release_all(self) -> list[Request]:
        """Only while it has no engine at work."""
        self._withheld, self._bisect, self._culprit = set(), CrashBisect(), None
        return self._release(self.in_flight.unfinished)

    def retire(self) -> list[Request]:
        self.worker.close()
        self._forget_engine("retired")
        return self.release_all()

    def tick(self) -> None:
        """Its watchdog runs only while something is expected of the engine."""
        self.watchdog.tick()
        if self.state in ("waiting", "retired") or (self.state == "working" and not self.load):
            self.watchdog.touch()

    def _send(self, requests: list[Request]) -> None:
        self.wants_work = False
        self.worker.send(requests)

    def _release(self, request_ids: Collection[int]) -> list[Request]:
        return self.in_flight.release(
            [(request_id, sample) for request_id in request_ids for sample in self.in_flight.unfinished[request_id]]
        )

    def _start_eagerly(self, failure: CaptureFailed) -> None:
        """The engine had not loaded, so no request is to blame, and this counts as no restart."""
        self.worker.close()
        self._eager, self._untold = True, (failure.warning,)
        self.start(canary=self._awaits_canary)

    def _take_loaded(self, loaded: Loaded) -> None:
        self.loaded, self._failed_starts, self._untold = loaded, 0, ()
        if self._awaits_canary:
            sampling = SamplingParams(max_tokens=2, ignore_eos=True)
            self._send([Request(_CANARY, self._config.canary, sampling, 0, {0: tokens_of()})])
        else:
            self.state, self.watchdog.stepping = "working", True

    def _take_started(self, request_ids: set[int]) -> None:
        """They count as running at once, since the step may never end."""
        if not self._awaits_canary:
            self._started |= request_ids
            running, swapped = self.gauges.running_requests | request_ids, self.gauges.swapped_requests - request_ids
            self.gauges = self.gauges._replace(running_requests=running, swapped_requests=swapped)

    def _take_report(self, report: Report, outputs: Outputs) -> None:
        if not self._awaits_canary:
            self.gauges, self.counters = report.gauges or self.gauges, report.counters
            self.in_flight.follow(report)
            outputs.new_tokens += report.new_tokens
            outputs.new_scores += report.new_scores
            for request_id, _, tokens in report.new_tokens if self._bisect.under_way else ():
                self._bisect.wrote(request_id, len(tokens) / len(self.in_flight.unfinished[request_id]))
            completions = report.completions
        elif report.completions:
            completions = self._after_canary(report.completions[0])
        else:
            return
        outputs.completions += completions
        for completion in completions:
            if self.in_flight.remove(completion.request_id, completion.sample):
                self._started.discard(completion.request_id)
                self._withheld.discard(completion.request_id)
                self._bisect.finished(completion.request_id)
        if self._bisect.under_way and (request_ids := self._bisect.admit(self._withheld)):
            self._withheld.difference_update(request_ids)
            self._send([self.in_flight.rest_of(request_id) for request_id in request_ids])

    def _after_canary(self, canary: Completion) -> list[Completion]:
        if canary.error:
            raise self._device_fault(canary.error.message)
        culprit, self._culprit, self._awaits_canary = self._culprit, None, False
        self.state, self.watchdog.stepping = "working", True
        if culprit is None:
            return []
        request_id, how = culprit
        error = BadRow("engine_crash", f"it crashed a fresh engine by itself ({how}). {self._see_log()}")
        samples = sorted(self.in_flight.unfinished[request_id])
        return [Completion(request_id, sample, tokens_of(), "", "error", None, error) for sample in samples]

    def _see_log(self) -> str:
        return f"See {self.log.name} in the job's folder"

    def _device_fault(self, how: str) -> Failure:
        return Failure(
            f"a fresh engine failed on a known-good prompt too ({how}), so the device is at fault and not a row. "
            f"{self._see_log()}, and run the job again on a sound device"
        )
