"""A half-written answer, in memory and as entries of the journal."""

import io
from dataclasses import dataclass, field

import orjson

from infer.engine.core.request import Tokens, tokens_of
from infer.engine.core.scores import Score, Scores
from infer.jobs.checkpoint.score_log import ScoreLog

PARTIAL_KINDS = ("tokens", "scored")  # the kinds of entry that hold a part of a half-written answer
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
_PARSED_AT_ONCE = 2**17  # bytes
_BETWEEN_SCORES = b"]],["


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


@dataclass(slots=True)
class PartialOutput:
    """A half-written answer."""

    tokens: Tokens = field(default_factory=tokens_of)
    scores: ScoreLog = field(default_factory=ScoreLog)  # one for each token, where logprobs are asked for

    def __len__(self) -> int:
        return len(self.tokens)

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self.scores.truncate(length)

    def complete(self, tokens: Tokens, last_scores: Scores | None) -> None:
        """`tokens` is the whole answer. It already has the scores of those that `last_scores` does not reach."""
        if last_scores is not None:
            self.scores.truncate(len(tokens) - len(last_scores))
            self.scores.extend(last_scores)
        self.tokens = tokens

    def entry_from(self, start: int) -> tuple[str, bytes]:
        """The kind and the payload of an entry. Tokens and scores share one, so that neither is saved alone."""
        if not self.scores:
            return "tokens", orjson.dumps(self.tokens[start:].tolist())
        stop = min(len(self.tokens), len(self.scores))  # they differ if memory ran out between the two
        payload = io.BytesIO()
        payload.write(b"[%s,[" % orjson.dumps(self.tokens[start:stop].tolist()))
        for number, batch in enumerate(self.scores.batches(start, stop)):
            scores = [(finite(each.logprob), [(token, finite(other)) for token, other in each.top]) for each in batch]
            payload.write(b"," * bool(number) + orjson.dumps(scores)[1:-1])
        payload.write(b"]]")
        return "scored", payload.getvalue()

    def take_entry(self, kind: str, start: int, payload: bytes) -> None:
        if start > len(self.tokens):  # the entry before this one was lost
            return
        if kind == "scored":
            end_of_tokens = payload.index(b"]") + 1
            self.scores.truncate(start)
            self._take_scores(payload, end_of_tokens + len(b",["), len(payload) - len(b"]]"))
            payload = payload[1:end_of_tokens]
        self.tokens[start:] = tokens_of(orjson.loads(payload))

    def _take_scores(self, payload: bytes, start: int, stop: int) -> None:
        """A few at a time, since one entry may hold all of a long answer."""
        while start < stop:
            cut = payload.find(_BETWEEN_SCORES, start + _PARSED_AT_ONCE, stop)
            end = stop if cut == -1 else cut + len(b"]]")
            self.scores.extend(Scores.of(Score.of(*each) for each in orjson.loads(b"[%s]" % payload[start:end])))
            start = end + 1
