"""The figures that only a generating job has: what runs, how fast, what limits it, and how much is left."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Gauges
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.core.status import NEVER_QUITE, Limit, LongRow, Status, WorkerStatus
from infer.jobs.runtime.window import Window
from infer.jobs.workers.coordinator import Coordinator

_HISTORY = 60  # readings, each of whole steps and at least a second
_WORKERS_HISTORY = 5
_PACE_HISTORY = 3
_MOST_LISTED = 5
_SAVED = ("computed_prompt_tokens", "swap_outs", "recomputes")

_Engines = list[tuple[Gauges, EngineLimits]]  # of the workers that have loaded


class _Reading(NamedTuple):
    """The tokens of this run so far."""

    time: float
    prompt_tokens: int
    output_tokens: int
    by_worker: list[int]  # both together
    steps: list[int]  # by worker


class Meter:
    def __init__(
        self,
        coordinator: Coordinator,
        window: Window,
        rows: int,
        journal: JournalIndex,
        load_seconds: float,
        counting_seconds: float,
    ) -> None:
        self._coordinator = coordinator
        self._window = window
        self._rows = rows  # that this run has to do
        self._computed_earlier = int(journal.counters()["computed_prompt_tokens"])
        self._seconds_earlier = float(journal.counters()["run_seconds"])
        self._load_seconds = load_seconds
        self._began = time.monotonic() - counting_seconds
        nothing = [0] * len(coordinator.workers)
        self._readings = deque([_Reading(time.monotonic(), 0, 0, nothing, nothing)], _HISTORY + 1)
        self._steps, self._stepped_at = 0, time.monotonic()

    def counters(self) -> dict[str, float]:
        """This run's totals, for the journal."""
        counts, run_seconds = self._coordinator.counts, time.monotonic() - self._began
        return {"load_seconds": self._load_seconds, "run_seconds": run_seconds} | {
            name: counts[name] for name in _SAVED
        }

    def half_written_tokens(self) -> int:
        """Those that the journal has, of rows with no record."""
        return sum(sum(entry.saved.values()) for entry in self._window.rows.values() if not entry.earlier)

    def add_to(self, status: Status) -> Status:
        """`status` is the checkpoint's."""
        opened, unread = self._window.opened, self._rows - self._window.opened
        workers, counts = self._coordinator.workers, self._coordinator.counts
        engines = [(worker.gauges, worker.loaded.limits) for worker in workers if worker.loaded]
        computed, drawn = counts["computed_prompt_tokens"], counts["drawn_tokens"]
        self._take_reading()
        started = [self._window.rows[index] for index in self._rows_of(self._coordinator.started_at)]
        running = self._rows_of(chain.from_iterable(gauges.running_requests for gauges, _ in engines))
        swapped = self._rows_of(chain.from_iterable(gauges.swapped_requests for gauges, _ in engines)) - running
        status = replace(
            status,
            run_seconds=self._seconds_earlier + time.monotonic() - self._began,
            queued=status.queued - len(running) - len(swapped),
            running=len(running),
            swapped=len(swapped),
            prompt_tokens=status.prompt_tokens + sum(entry.row.prompt_tokens for entry in started),
            completion_tokens=status.completion_tokens
            + sum(sum(map(len, entry.outputs.values())) for entry in started),
            computed_prompt_tokens=self._computed_earlier + computed,
            prompt_rates=[(b.prompt_tokens - a.prompt_tokens) / (b.time - a.time) for a, b in pairwise(self._readings)],
            output_rates=[(b.output_tokens - a.output_tokens) / (b.time - a.time) for a, b in pairwise(self._readings)],
            running_sequences=max(len(running), sum(gauges.running_sequences for gauges, _ in engines)),
            workers=self._workers(),
        )
        if not engines:
            return status
        # Rows that no engine has seen are taken to be like those that one has.
        done, planned = status.computed_prompt_tokens + status.completion_tokens, sum(g.work_left for g, _ in engines)
        unsent = len(self._coordinator.backlog)
        left = planned + (unread + unsent) * (computed + drawn + planned) / max(1, opened - unsent)
        longest_sequence = max(min(limits.context, limits.longest_row) for _, limits in engines)
        return replace(
            status,
            progress=min(NEVER_QUITE, done / max(1, done + left)) if counts["steps"] else status.progress,
            eta_seconds=self._seconds_left(left, unread + unsent),
            kv_used_tokens=sum(worker.kv_used_tokens for worker in status.workers),
            kv_total_tokens=sum(worker.kv_total_tokens for worker in status.workers),
            swap_used_tokens=sum(
                limits.swap_tokens * gauges.used_host_blocks // max(1, limits.host_blocks) for gauges, limits in engines
            ),
            swap_total_tokens=sum(limits.swap_tokens for _, limits in engines),
            limited_by=_limit(engines, unread) if counts["steps"] else None,
            longest_running=self._longest_running(running, swapped, longest_sequence),
        )

    def _take_reading(self) -> None:
        """Tokens are counted when their step ends, so a reading in the middle of a long one would measure 0."""
        now, workers, counts = time.monotonic(), self._coordinator.workers, self._coordinator.counts
        if has_stepped := counts["steps"] != self._steps:
            self._steps, self._stepped_at = counts["steps"], now
        is_idle = self._steps and not any(worker.load for worker in workers)
        is_first = has_stepped and len(self._readings) == 1
        if is_first or ((has_stepped or is_idle) and now - self._readings[-1].time >= 1):
            each = [worker.counts for worker in workers]
            tokens = [own["computed_prompt_tokens"] + own["drawn_tokens"] for own in each]
            steps = [own["steps"] for own in each]
            self._readings.append(
                _Reading(now, counts["computed_prompt_tokens"], counts["drawn_tokens"], tokens, steps)
            )

    def _seconds_left(self, tokens: float, rows_to_come: int) -> float | None:
        """In the tail a token takes a whole step, however many a second the full steps before it gave."""
        if not (rate := sum(self._worker_rates(_HISTORY))):
            return None
        estimates, (first, last) = [tokens / rate], self._span(_PACE_HISTORY)
        for worker, before, after in zip(self._coordinator.workers, first.steps, last.steps, strict=True):
            if worker.loaded and after > before and _cause(worker.gauges, worker.loaded.limits, rows_to_come) == "tail":
                estimates.append(worker.gauges.steps_left * (last.time - first.time) / (after - before))
        return max(0.0, max(estimates) - (time.monotonic() - self._stepped_at))

    def _span(self, readings: int) -> tuple[_Reading, _Reading]:
        return self._readings[max(0, len(self._readings) - 1 - readings)], self._readings[-1]

    def _rows_of(self, request_ids: Iterable[int]) -> set[int]:
        """Their rows' indices. An engine's last report may name requests that have since finished."""
        requests = self._window.requests
        return {requests[each][0].row.index for each in request_ids if each in requests}

    def _worker_rates(self, readings: int) -> list[float]:
        """Each worker's tokens a second, over so many of the latest readings."""
        first, last = self._span(readings)
        seconds = last.time - first.time
        return [(b - a) / seconds if seconds else 0.0 for a, b in zip(first.by_worker, last.by_worker, strict=True)]

    def _workers(self) -> list[WorkerStatus]:
        rates = self._worker_rates(_WORKERS_HISTORY)
        statuses = []
        for number, worker in enumerate(self._coordinator.workers):
            limits, gauges = worker.loaded and worker.loaded.limits, worker.gauges
            statuses.append(
                WorkerStatus(
                    number=number,
                    state=worker.shown_state,
                    place=worker.placed.place if worker.placed else None,
                    pid=worker.placed.pid if worker.placed else None,
                    sequences=worker.load,
                    running_sequences=gauges.running_sequences,
                    tokens_per_second=rates[number],
                    kv_used_tokens=min(limits.cache_tokens, limits.tokens_in(gauges.used_blocks)) if limits else 0,
                    kv_total_tokens=limits.cache_tokens if limits else 0,
                    restarts=worker.restarts,
                )
            )
        return statuses

    def _longest_running(self, running: set[int], swapped: set[int], longest_sequence: int) -> list[LongRow]:
        oldest: dict[int, LongRow] = {}
        for request_id, began in self._coordinator.started_at.items():
            entry, _ = self._window.requests[request_id]
            row = entry.row
            if (row.index in running or row.index in swapped) and row.index not in oldest:
                tokens = max(
                    (len(each) for sample, each in entry.outputs.items() if sample not in entry.samples), default=0
                )
                cap = min(row.sampling.max_tokens, longest_sequence - len(row.prompts[0]))
                oldest[row.index] = LongRow(
                    row.index, row.id, tokens, cap, time.monotonic() - began, row.index in swapped
                )
                if len(oldest) == _MOST_LISTED:
                    break
        return list(oldest.values())


def _limit(engines: _Engines, unread: int) -> Limit:
    """The bottleneck of most of the engines."""
    causes = [_cause(gauges, limits, unread) for gauges, limits in engines]
    return max(dict.fromkeys(causes), key=causes.count)


def _cause(gauges: Gauges, limits: EngineLimits, unread: int) -> Limit:
    if gauges.short_of_blocks:
        return "kv_cache"
    if gauges.waiting_sequences or gauges.running_sequences >= limits.cheap_step_tokens:
        return "compute"
    return "input" if unread else "tail"
