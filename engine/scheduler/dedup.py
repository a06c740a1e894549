"""Deduplication: of the sequences that must give the same answer, only one is computed."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.sequence import Sequence


class Deduplicator:
    """Duplicates have the same prompt and sampling parameters, and are either greedy or have the same key."""

    def __init__(self) -> None:
        self._leaders: dict[Hashable, Sequence] = {}
        self._followers: dict[Sequence, tuple[Hashable, list[Sequence]]] = {}

    def follows(self, sequence: Sequence, prompt: bytes) -> bool:
        """Whether another will answer for it. If not, it answers for any duplicate that comes before it ends."""
        sampling = sequence.sampling if sequence.sampling.n == 1 else _single(sequence.sampling)
        identity = prompt, sampling, sequence.turn, None if sampling.greedy else sequence.key
        leader = self._leaders.setdefault(identity, sequence)
        if leader is sequence:
            self._followers[sequence] = identity, []
        elif len(sequence.output) <= len(leader.output):  # a resumed answer that is ahead goes on by itself
            self._followers[leader][1].append(sequence)
            return True
        return False

    def release(self, leader: Sequence) -> list[Sequence]:
        """Those that a finished sequence has answered for."""
        identity, followers = self._followers.pop(leader, (None, []))
        self._leaders.pop(identity, None)
        return followers


@lru_cache(64)
def _single(sampling: SamplingParams) -> SamplingParams:
    return replace(sampling, n=1)
