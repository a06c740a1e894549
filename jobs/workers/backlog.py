"""The requests that no worker has yet, in an order that keeps those with a prefix in common together."""

from collections import deque
from itertools import pairwise

from infer.engine.core.request import Request, Tokens
from infer.jobs.workers.in_flight import part_of

_BY_CHANCE = 8  # tokens that neighbours may share without belonging together


class Backlog:
    """It goes in rounds. All that came during one round are sorted by prompt for the next, so none waits for ever."""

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
