"""Guesses how long an answer will be, from its cap and from the answers seen so far."""

from collections.abc import Hashable

from infer.engine.core.sequence import Sequence

FIRST_GUESS = 256
_MOST_KINDS = 4096
_MEMORY = 32  # answers that a mean follows


class LengthPredictor:
    """Rows of a kind (the same instructions, cap, and rough prompt length) tend to get answers of a length."""

    def __init__(self) -> None:
        self.seen = 0
        self._means: dict[Hashable, tuple[float, int]] = {}

    def learn(self, sequence: Sequence) -> None:
        if _runs_to_its_cap(sequence):
            return
        self.seen += 1
        for kind in (sequence.kind, None):
            mean, count = self._means.pop(kind, (0.0, 0))
            count = min(count + 1, _MEMORY)
            self._means[kind] = mean + (len(sequence.output) - mean) / count, count
        if len(self._means) > _MOST_KINDS:
            del self._means[next(iter(self._means))]

    def expected(self, sequence: Sequence) -> int:
        if _runs_to_its_cap(sequence):
            return sequence.cap
        if known := self._means.get(sequence.kind):
            guess = known[0]
        else:  # a kind that is not yet known may be the long one, so it should be tried early
            guess = 2 * self._means[None][0] if None in self._means else FIRST_GUESS
        return min(sequence.cap, max(round(guess), sequence.sampling.min_tokens, 1))


def _runs_to_its_cap(sequence: Sequence) -> bool:
    return sequence.sampling.ignore_eos and not sequence.sampling.stop and not sequence.stop_tokens


def steps_left(sequence: Sequence) -> int:
    """An answer that has outrun its guess is taken to go on for half as long again."""
    written = sequence.length - len(sequence.prompt)
    if written < sequence.expected:
        return sequence.expected - written
    return min(sequence.cap - written, written // 2 + 1)
