"""Decides which worker gets which rows, and when one is asked to give some back."""

import math
import time

from infer.jobs.workers.backlog import Backlog
from infer.jobs.workers.supervisor import Supervisor

_ANSWER_WITHIN = 2.0  # seconds for which a recall that is unanswered holds up the next
_RECALL_EVERY = 0.5  # seconds, after a worker was last given rows or asked for them
_SMALLEST_PORTION = 64  # sequences, while more are on their way. Smaller ones cost the job more than they gain


class LoadBalancer:
    """A worker that asks is filled up to an even share of all that is unfinished.

    So a small job is dealt out at once, and each engine plans for its whole part. In a large job, a quick worker
    asks more often than a slow one. When the backlog is empty, those that run short take from the one with most.
    """

    def __init__(self, backlog: Backlog, workers: list[Supervisor]) -> None:
        self.more_to_come = False  # whether rows are being read, and would be dealt if they were here
        self._backlog = backlog
        self._workers = workers

    def deal(self) -> None:
        ready = sorted((worker for worker in self._workers if worker.ready), key=lambda worker: worker.load)
        if self._backlog:
            self._fill(ready)
        elif len(ready) > 1:
            self._even_out(ready)

    def _fill(self, ready: list[Supervisor]) -> None:
        """A lone worker need not ask: there is nobody to keep rows for, and its plan should see them all."""
        total = self._backlog.sequences + sum(worker.load for worker in ready)
        for place, worker in enumerate(ready):
            level = math.ceil(total / (len(ready) - place))
            if (worker.hungry or len(self._workers) == 1) and self._backlog and worker.load < level:
                worker.give(self._backlog.take(max(level - worker.load, _SMALLEST_PORTION * self.more_to_come)))
                total -= worker.load
            else:
                total -= level

    def _even_out(self, ready: list[Supervisor]) -> None:
        now = time.monotonic()
        if any(worker.owes_an_answer and now - worker.dealt_at < _ANSWER_WITHIN for worker in ready):
            return
        free = (each for each in reversed(ready) if not each.owes_an_answer and now - each.dealt_at >= _RECALL_EVERY)
        if (donor := next(free, None)) and donor.load > 1:
            short = [worker.load for worker in ready if 2 * worker.load < donor.load and worker.has_room]
            if short:
                level = (donor.load + sum(short)) / (1 + len(short))
                donor.recall(1 - level / donor.load)
