"""The figures that only a generating job has: what runs, how fast, what limits it, and how much is left."""

import time
from collections import deque
from dataclasses import replace
from itertools import islice, pairwise

from infer.jobs.status import NEVER_QUITE, Limit, LongRow, Status
from infer.jobs.window import Window, rows_of
from infer.jobs.workers.supervisor import Supervisor

_HISTORY = 60  # samples, about a second apart


class Meter:
    def __init__(self, supervisor: Supervisor, window: Window, earlier_counts: dict[str, float]) -> None:
        self._supervisor = supervisor
        self._window = window
        self._earlier = earlier_counts
        self._samples: deque[tuple[float, int, int]] = deque([(time.monotonic(), 0, 0)], _HISTORY + 1)

    def add_to(self, status: Status, opened: int, unread: int) -> Status:
        """`opened` rows were read in this run, and `unread` are still to come."""
        loaded, gauges, counts = self._supervisor.loaded, self._supervisor.gauges, self._supervisor.counts
        computed, drawn = counts["computed_prompt_tokens"], counts["drawn_tokens"]
        if (now := time.monotonic()) - self._samples[-1][0] >= 1:
            self._samples.append((now, computed, drawn))
        rows = self._window.rows
        started = [rows[index] for index in rows.keys() & rows_of(self._supervisor.started_at)]
        running_rows = rows.keys() & rows_of(gauges.running_rows)
        running, swapped = len(running_rows), len((rows.keys() & rows_of(gauges.swapped_rows)) - running_rows)
        status = replace(
            status,
            queued=status.queued - running - swapped,
            running=running,
            swapped=swapped,
            prompt_tokens=status.prompt_tokens + sum(row.task.prompt_tokens for row in started),
            completion_tokens=status.completion_tokens + sum(len(t) for row in started for t in row.answers.values()),
            computed_prompt_tokens=int(self._earlier.get("computed_prompt_tokens", 0)) + computed,
            prompt_rates=self._rates(1),
            output_rates=self._rates(2),
            running_sequences=gauges.running_sequences,
        )
        if loaded is None:
            return status
        # Rows that have not been read are taken to be like those that have.
        done = status.computed_prompt_tokens + status.completion_tokens
        left = gauges.work_left + unread * (computed + drawn + gauges.work_left) / max(1, opened)
        (began, *first), (ended, *last) = self._samples[0], self._samples[-1]
        rate = (sum(last) - sum(first)) / (ended - began) if ended > began else 0
        capacity = loaded.capacity
        return replace(
            status,
            progress=min(NEVER_QUITE, done / max(1, done + left)) if counts["steps"] else status.progress,
            eta_seconds=left / rate if rate else None,
            kv_used_tokens=min(capacity.cache_tokens, gauges.used_blocks * capacity.block_size),
            kv_total_tokens=capacity.cache_tokens,
            swap_used_tokens=gauges.used_host_blocks * capacity.block_size,
            swap_total_tokens=capacity.swap_tokens,
            limited_by=self._limit(unread, capacity.cheap_step_tokens) if counts["steps"] else None,
            longest_running=self._longest_running(min(capacity.context, capacity.cache_tokens)),
        )

    def _rates(self, column: int) -> list[float]:
        return [(b[column] - a[column]) / (b[0] - a[0]) for a, b in pairwise(self._samples)]

    def _limit(self, unread: int, cheap_step_tokens: int) -> Limit:
        gauges = self._supervisor.gauges
        if gauges.short_of_blocks:
            return "kv_cache"
        if gauges.waiting_sequences or gauges.running_sequences >= cheap_step_tokens:
            return "compute"
        return "input" if unread else "tail"

    def _longest_running(self, longest_sequence: int) -> list[LongRow]:
        rows, running, now = self._window.rows, self._supervisor.gauges.running_rows, time.monotonic()
        oldest = ((rows[i], at) for i, at in self._supervisor.started_at.items() if i in running and i in rows)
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
