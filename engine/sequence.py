"""One sample of one request, on its way through the engine."""

from array import array
from collections.abc import Hashable

from infer.engine.options import Capacity
from infer.engine.randomness import derive
from infer.engine.request import Request, tokens_of


class Sequence:
    """Known tokens, and a count of those whose keys and values are computed. A step closes the gap.

    Prefill, decode, a shared prefix, recompute and a resumed answer differ only in how wide that gap is.
    """

    __slots__ = (
        *("index", "sample", "prompt", "sampling", "key", "stop_tokens", "cap", "cap_reason"),
        *("output", "finished", "reported", "kind", "expected"),
        *("computed", "pending", "draw", "blocks", "host_blocks"),
    )  # fmt: skip

    def __init__(self, request: Request, sample: int, capacity: Capacity, eos_tokens: frozenset[int]) -> None:
        sampling = request.sampling
        self.index = request.index
        self.sample = sample
        self.prompt = request.prompt
        self.sampling = sampling
        self.key = derive(request.key, sample)
        self.stop_tokens = frozenset() if sampling.ignore_eos else eos_tokens
        if sampling.stop_token_ids:
            self.stop_tokens = self.stop_tokens.union(sampling.stop_token_ids)
        self.cap, self.cap_reason = sampling.max_tokens, "max_tokens"
        for room, reason in ((capacity.context, "context"), (capacity.cache_tokens, "kv_cache")):
            if room - len(self.prompt) < self.cap:
                self.cap, self.cap_reason = room - len(self.prompt), reason

        self.output = tokens_of()
        self.finished = False
        self.reported = 0  # output tokens that the engine's caller has been told of
        self.kind: Hashable = None  # the plan's: which others it is like, and how long its answer is likely to be
        self.expected = self.cap

        self.computed = 0
        self.pending = 0  # tokens drawn on the device that the host has yet to see
        self.draw = 0  # where the latest of them stands among its step's draws
        self.blocks = array("i")
        self.host_blocks = array("i")  # when swapped out, the blocks that follow `blocks`

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output) + self.pending

    @property
    def spent(self) -> bool:
        """Its last token has been drawn, so there is nothing more to compute."""
        return len(self.output) + self.pending >= self.cap

    def tokens(self, start: int, end: int) -> list[int]:
        """The tokens at these positions. One that is pending is given as ~draw, which is negative."""
        split = len(self.prompt)
        known = self.prompt[start:end].tolist() if start < split else []
        if end > split:
            known += self.output[max(0, start - split) : end - split]
        if len(known) < end - start:
            known.append(~self.draw)
        return known
