"""Running totals over a job's records."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """What the totals need of a record. The journal keeps it beside the record, so a resume parses no records."""

    prompt_tokens: int
    error_code: str | None
    samples: Sequence[Sequence[Any]]  # (finish reason, the limit if that is `length`, tokens)


class Tally:
    def __init__(self) -> None:
        self.rows = 0
        self.errors = 0
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.error_codes: Counter[str] = Counter()
        self.endings: Counter[tuple[str, str | None]] = Counter()
        self._lengths: Counter[int] = Counter()

    def add(self, outcome: Outcome, weight: int = 1) -> None:
        """A weight of -1 takes back a record that a retry has replaced."""
        self.rows += weight
        self.prompt_tokens += weight * outcome.prompt_tokens
        if outcome.error_code:
            self.errors += weight
            self.error_codes[outcome.error_code] += weight
        for reason, limit, tokens in outcome.samples:
            self.endings[reason, limit] += weight
            if reason != "error":
                self.completion_tokens += weight * tokens
                self._lengths[tokens] += weight

    def finish_reasons(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for (reason, _), count in self.endings.items():
            counts[reason] += count
        return dict(+counts)

    def length_limits(self) -> dict[str, int]:
        return {limit: count for (_, limit), count in self.endings.items() if limit and count}

    def length_percentiles(self) -> dict[str, int]:
        total, seen, found = self._lengths.total(), 0, dict[str, int]()
        for length, count in sorted((+self._lengths).items()):
            seen += count
            for name, percent in (("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)):
                if seen * 100 >= percent * total:
                    found.setdefault(name, length)
        return found
