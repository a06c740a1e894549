"""The figures that only a generating job has: what runs, how fast, what limits it, and how much is left."""

import time
from collections import deque
from dataclasses import replace
from itertools import islice, pairwise

from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Gauges
from infer.jobs.core.status import NEVER_QUITE, Limit, LongRow, Status, WorkerStatus
from infer.jobs.runtime.window import Window, rows_of
from infer.jobs.workers.coordinator import Coordinator

_HISTORY = 60  # samples, about a second apart
_WORKERS_HISTORY = 5

Engines = list[tuple[Gauges, EngineLimits]]  # of the workers that have loaded


class Meter:
    def __init__(self, coordinator: Coordinator, window: Window, earlier_counts: dict[str, float]) -> None:
        self._coordinator = coordinator
        self._window = window
        self._earlier = earlier_counts
        now = time.monotonic()
        self._samples: deque[tuple[float, int, int]] = deque([(now, 0, 0)], _HISTORY + 1)
        self._workers_tokens = deque([(now, [0] * len(coordinator.workers))], _WORKERS_HISTORY + 1)

    def add_to(self, status: Status, opened: int, unread: int) -> Status:
        """`opened` rows were read in this run, and `unread` are still to come."""
        workers, counts = self._coordinator.workers, self._coordinator.counts
        engines = [(worker.gauges, worker.loaded.limits) for worker in workers if worker.loaded]
        computed, drawn = counts["computed_prompt_tokens"], counts["drawn_tokens"]
        if (now := time.monotonic()) - self._samples[-1][0] >= 1:
            self._samples.append((now, computed, drawn))
            tokens = [each["computed_prompt_tokens"] + each["drawn_tokens"] for each in (w.counts for w in workers)]
            self._workers_tokens.append((now, tokens))
        rows = self._window.rows
        started = [rows[index] for index in rows.keys() & rows_of(self._coordinator.started_at)]
        running = rows.keys() & rows_of(set().union(*(gauges.running_rows for gauges, _ in engines)))
        swapped = (rows.keys() & rows_of(set().union(*(gauges.swapped_rows for gauges, _ in engines)))) - running
        status = replace(
            status,
            queued=status.queued - len(running) - len(swapped),
            running=len(running),
            swapped=len(swapped),
            prompt_tokens=status.prompt_tokens + sum(row.task.prompt_tokens for row in started),
            completion_tokens=status.completion_tokens + sum(len(t) for row in started for t in row.answers.values()),
            computed_prompt_tokens=int(self._earlier.get("computed_prompt_tokens", 0)) + computed,
            prompt_rates=self._rates(1),
            output_rates=self._rates(2),
            running_sequences=sum(gauges.running_sequences for gauges, _ in engines),
            workers=self._workers(),
        )
        if not engines:
            return status
        # Rows that no engine has seen are taken to be like those that one has.
        done, planned = status.computed_prompt_tokens + status.completion_tokens, sum(g.work_left for g, _ in engines)
        undealt = len(self._coordinator.backlog)
        left = planned + (unread + undealt) * (computed + drawn + planned) / max(1, opened - undealt)
        (began, *first), (ended, *last) = self._samples[0], self._samples[-1]
        rate = (sum(last) - sum(first)) / (ended - began) if ended > began else 0
        return replace(
            status,
            progress=min(NEVER_QUITE, done / max(1, done + left)) if counts["steps"] else status.progress,
            eta_seconds=left / rate if rate else None,
            kv_used_tokens=sum(worker.kv_used_tokens for worker in status.workers),
            kv_total_tokens=sum(worker.kv_total_tokens for worker in status.workers),
            swap_used_tokens=sum(gauges.used_host_blocks * limits.block_size for gauges, limits in engines),
            swap_total_tokens=sum(limits.swap_tokens for _, limits in engines),
            limited_by=_limit(engines, unread) if counts["steps"] else None,
            longest_running=self._longest_running(running, max(min(c.context, c.cache_tokens) for _, c in engines)),
        )

    def _rates(self, column: int) -> list[float]:
        return [(b[column] - a[column]) / (b[0] - a[0]) for a, b in pairwise(self._samples)]

    def _workers(self) -> list[WorkerStatus]:
        (began, first), (ended, last) = self._workers_tokens[0], self._workers_tokens[-1]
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
                    tokens_per_second=(last[number] - first[number]) / (ended - began) if ended > began else 0.0,
                    kv_used_tokens=min(limits.cache_tokens, gauges.used_blocks * limits.block_size) if limits else 0,
                    kv_total_tokens=limits.cache_tokens if limits else 0,
                    restarts=worker.restarts,
                )
            )
        return statuses

    def _longest_running(self, running: set[int], longest_sequence: int) -> list[LongRow]:
        rows, now = self._window.rows, time.monotonic()
        oldest = ((rows[index], at) for index, at in self._coordinator.started_at.items() if index in running)
        return [
            LongRow(
                row.task.index,
                row.task.id,
                max(len(answer) for sample, answer in row.answers.items() if sample not in row.samples),
                min(row.task.sampling.max_tokens, longest_sequence - len(row.task.prompts[0])),
                now - began,
            )
            for row, began in islice(oldest, 5)
        ]


def _limit(engines: Engines, unread: int) -> Limit:
    """What limits most of them."""
    causes: list[Limit] = []
    for gauges, limits in engines:
        if gauges.short_of_blocks:
            causes.append("kv_cache")
        elif gauges.waiting_sequences or gauges.running_sequences >= limits.cheap_step_tokens:
            causes.append("compute")
        else:
            causes.append("input" if unread else "tail")
    return max(dict.fromkeys(causes), key=causes.count)
