"""Deduplication: of the sequences that must give the same answer, only one is computed."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.sequence import Sequence


class Deduplicator:
    """Duplicates have the same prompt and sampling parameters, and are either greedy or have the same key."""

    def __init__(self) -> None:
        self._leaders: dict[int, Sequence] = {}  # by hash, so that no waiting prompt needs a second copy as its key
        self._hashes: dict[Sequence, int] = {}
        self._followers: dict[Sequence, list[Sequence]] = {}

    def follows(self, sequence: Sequence, prompt_hash: int) -> bool:
        """Whether another will answer for it. If not, it answers for any duplicate that comes before it ends."""
        settings = _settings(sequence)
        hashed = hash((prompt_hash, settings))
        leader = self._leaders.setdefault(hashed, sequence)
        if leader is sequence:
            self._hashes[sequence] = hashed
            return False
        if (leader.prompt, _settings(leader)) != (sequence.prompt, settings):
            return False
        if len(sequence.output) > len(leader.output):  # a resumed answer that is ahead goes on by itself
            return False
        self._followers.setdefault(leader, []).append(sequence)
        return True

    def release(self, leader: Sequence) -> list[Sequence]:
        """Those that a finished sequence has answered for."""
        if leader in self._hashes:
            del self._leaders[self._hashes.pop(leader)]
        return self._followers.pop(leader, [])


def _settings(sequence: Sequence) -> Hashable:
    """All but the prompt that its answer depends on."""
    sampling = sequence.sampling if sequence.sampling.n == 1 else _single(sequence.sampling)
    return sampling, sequence.turn, sequence.stop_tokens, None if sampling.greedy else sequence.key


@lru_cache(64)
def _single(sampling: SamplingParams) -> SamplingParams:
    return replace(sampling, n=1)
