"""Decides which worker gets which requests: from a backlog while there is one, and then by work stealing."""

import math
import time
from collections import deque
from itertools import pairwise

from infer.engine.core.request import Request, Tokens
from infer.jobs.workers.in_flight import part_of
from infer.jobs.workers.packing import Requests
from infer.jobs.workers.supervisor import Supervisor

_BY_CHANCE = 8  # tokens that neighbours may share without belonging together
_ANSWER_WITHIN = 2.0  # seconds for which a steal that is unanswered holds up the next
_STEAL_EVERY = 0.5  # seconds, after a worker was last given requests or had some stolen
_SMALLEST_PORTION = 64  # sequences, while more are on their way. Smaller ones cost the job more than they gain


class Backlog:
    """The requests that no worker has yet, sorted by prompt so that those with a common prefix go to the same one.

    It goes in rounds. All that came during one round are sorted for the next, so none waits for ever.
    """

    def __init__(self) -> None:
        self.sequences = 0
        self._round: deque[Request] = deque()
        self._arrivals: list[Request] = []

    def __len__(self) -> int:
        return len(self._round) + len(self._arrivals)

    def add(self, requests: list[Request]) -> None:
        self._arrivals += requests
        self.sequences += _count(requests)

    def put_back(self, requests: list[Request]) -> None:
        """They have had their wait, and go first."""
        self._round.extendleft(reversed(_by_prompt(requests)))
        self.sequences += _count(requests)

    def discard(self, request_ids: frozenset[int]) -> None:
        self._round = deque(request for request in self._round if request.request_id not in request_ids)
        self._arrivals = [request for request in self._arrivals if request.request_id not in request_ids]
        self.sequences = _count([*self._round, *self._arrivals])

    def take(self, wanted: int) -> list[Request]:
        """Within a half of `wanted` sequences, ending where neighbours have least in common."""
        if wanted >= self.sequences:
            taken = [*self._round, *self._arrivals]
            self.sequences, self._round, self._arrivals = 0, deque(), []
            return taken
        run: list[Request] = []
        cuts: list[tuple[int, int]] = []  # (requests, sequences) before each place where the portion may end
        count = 0
        while self and 2 * count <= 3 * wanted:
            if 2 * count >= wanted:
                cuts.append((len(run), count))
            run.append(self._next())
            count += len(run[-1].samples)
        if cuts:
            taken, rest = _cut_between(run, cuts, wanted)
        else:
            taken, rest = _cut_within(run, count - wanted)
        self._round.extendleft(reversed(rest))
        self.sequences -= _count(taken)
        return taken

    def _next(self) -> Request:
        if not self._round:
            self._round, self._arrivals = deque(_by_prompt(self._arrivals)), []
        return self._round.popleft()


def _cut_between(run: list[Request], cuts: list[tuple[int, int]], wanted: int) -> tuple[list[Request], list[Request]]:
    shared = [_in_common(before.prompt, after.prompt) for before, after in pairwise(run[cuts[0][0] - 1 :])]
    weak = min(shared) + _BY_CHANCE
    _, end = min((abs(count - wanted), end) for (end, count), link in zip(cuts, shared, strict=True) if link < weak)
    return run[:end], run[end:]


def _cut_within(run: list[Request], too_many: int) -> tuple[list[Request], list[Request]]:
    """The last request has so many samples that they are split."""
    *whole, last = run
    samples = list(last.samples)
    return [*whole, part_of(last, samples[:-too_many])], [part_of(last, samples[-too_many:])]


def _in_common(a: Tokens, b: Tokens) -> int:
    """The length of their common prefix, from the highest bit in which they differ."""
    length = min(len(a), len(b))
    differing = (int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])).bit_length()
    return length + differing // -(8 * a.itemsize)


def _by_prompt(requests: list[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.prompt.tobytes())


def _count(requests: list[Request]) -> int:
    return sum([len(request.samples) for request in requests])


def balance(backlog: Backlog, workers: list[Supervisor], more_to_come: bool) -> None:
    """A worker that asks is filled up to an even share of all that is unfinished.

    So a small job is handed out at once, and each engine plans for its whole part. In a large job, a quick worker
    asks more often than a slow one. `more_to_come` says that rows are being read, and would be handed out if here.
    """
    ready = sorted((worker for worker in workers if worker.ready), key=lambda worker: worker.load)
    if not backlog:
        _even_out(ready)
        return
    total = backlog.sequences + sum(worker.load for worker in ready)
    for place, worker in enumerate(ready):
        level = math.ceil(total / (len(ready) - place))
        # A lone worker need not ask: there is nobody to keep requests for, and its scheduler should see them all.
        if (worker.wants_work or len(workers) == 1) and backlog and worker.load < level:
            worker.give(Requests(backlog.take(max(level - worker.load, _SMALLEST_PORTION * more_to_come))))
            total -= worker.load
        else:
            total -= level


def _even_out(ready: list[Supervisor]) -> None:
    """Work stealing: those that run short take from the one with most."""
    now = time.monotonic()
    if any(worker.steal_pending and now - worker.assigned_at < _ANSWER_WITHIN for worker in ready):
        return
    free = (each for each in reversed(ready) if not each.steal_pending and now - each.assigned_at >= _STEAL_EVERY)
    if (donor := next(free, None)) and donor.load > 1:
        short = [worker.load for worker in ready if 2 * worker.load < donor.load and worker.has_room]
        if short:
            level = (donor.load + sum(short)) / (1 + len(short))
            donor.steal(1 - level / donor.load)
