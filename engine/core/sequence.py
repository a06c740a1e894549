"""One sample of one request, on its way through the engine."""

from array import array
from collections.abc import Hashable
from struct import Struct
from typing import TYPE_CHECKING

from infer.engine.core.options import EngineLimits
from infer.engine.core.randomness import derive
from infer.engine.core.request import Request, tokens_of

if TYPE_CHECKING:
    from infer.engine.sampling.label_scoring import Question
    from infer.engine.structured.state import StructuredState

DRAWING = {"key": "Q", "temperature": "f", "top_k": "i", "top_p": "f", "min_p": "f"}
"""What the sampler needs of a sequence, as C types. Packed once, they become a step's columns in one join."""
_pack_drawing = Struct("=" + "".join(DRAWING.values())).pack


class Sequence:
    """Known tokens, and a count of those whose keys and values are computed. A step closes the gap.

    Prefill, decode, a shared prefix, recompute and a resumed answer differ only in how wide that gap is.
    """

    __slots__ = (
        *("request_id", "sample", "prompt", "sampling", "key", "drawing", "stop_tokens", "cap", "cap_reason"),
        *("guide", "question", "output", "scores", "finished", "reported", "kind", "expected"),
        *("length", "longest", "long", "num_computed_tokens", "draw", "block_table", "host_block_table"),
    )  # fmt: skip

    def __init__(self, request: Request, sample: int, limits: EngineLimits, eos_tokens: frozenset[int]) -> None:
        sampling = request.sampling
        self.request_id = request.request_id
        self.sample = sample
        self.prompt = request.prompt
        self.sampling = sampling
        self.key = derive(request.key, sample)
        temperature = 0 if sampling.greedy else sampling.temperature
        self.drawing = _pack_drawing(self.key, temperature, max(0, sampling.top_k), sampling.top_p, sampling.min_p)
        self.stop_tokens = frozenset() if sampling.ignore_eos else eos_tokens
        if sampling.stop_token_ids:
            self.stop_tokens = self.stop_tokens.union(sampling.stop_token_ids)
        self.cap, self.cap_reason = sampling.max_tokens, "max_tokens"
        for room, reason in ((limits.context, "context"), (limits.cache_tokens, "kv_cache")):
            if room - len(self.prompt) < self.cap:
                self.cap, self.cap_reason = room - len(self.prompt), reason

        self.guide: StructuredState | None = None
        self.question: Question | None = None  # of one that runs only to have its next token scored

        self.output = tokens_of()
        self.scores = list(request.scores.get(sample, ()))  # of the output, under `logprobs`
        self.finished = False
        self.reported = 0  # output tokens that the engine's caller has been told of
        self.kind: Hashable = None  # the plan's: which others it is like, and how long its answer is likely to be
        self.expected = self.cap

        self.length = len(self.prompt)  # with the tokens drawn on the device that the host has yet to see
        self.choose_frequencies(limits.short_context)
        self.num_computed_tokens = 0
        self.draw = 0  # where its latest token stands among its step's draws
        self.block_table = array("i")
        self.host_block_table = array("i")  # when swapped out, the blocks that follow `block_table`

    @property
    def spent(self) -> bool:
        """Its last token has been drawn, or the last before it turns long, so there is nothing more to compute."""
        return self.length >= self.longest

    @property
    def cache_namespace(self) -> Hashable:
        """Only the sequences of one realm share prefixes. A prefix that was computed unscored is no use to a scorer."""
        return self.sampling.prompt_logprobs, self.long

    def choose_frequencies(self, short_context: int | None) -> None:
        """Under longrope each key depends on whether its sequence is long, so a short one stops at the turn."""
        self.long = short_context is not None and self.length > short_context
        self.longest = len(self.prompt) + self.cap
        if short_context is not None and not self.long:
            self.longest = min(self.longest, short_context + 1)

    def reusable(self, shared: int) -> int:
        """How much of a computed prefix it can pass over. A token's score comes of the position before it."""
        needs_the_last = self.sampling.prompt_logprobs is not None and 0 < shared < len(self.prompt)
        return min(shared - needs_the_last, self.length - 1)  # its own last token is computed for its logits

    def count_known_tokens(self) -> None:
        """Any that were drawn and not seen are forgotten."""
        self.length = len(self.prompt) + len(self.output)

    def tokens(self, start: int, end: int) -> list[int]:
        """The tokens at these positions. One that the host has yet to see is given as ~draw, which is negative."""
        split = len(self.prompt)
        known = self.prompt[start:end].tolist()
        if end > split:
            known += self.output[max(0, start - split) : end - split]
        if len(known) < end - start:
            known.append(~self.draw)
        return known
