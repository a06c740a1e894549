"""A half-written answer, in memory and as entries of the journal."""

from dataclasses import dataclass, field

import orjson

from infer.engine.core.request import Score, Tokens, tokens_of

PARTIAL_KINDS = ("tokens", "scored")  # the kinds of entry that hold a part of a half-written answer
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


@dataclass(slots=True)
class PartialOutput:
    """A half-written answer."""

    tokens: Tokens = field(default_factory=tokens_of)
    scores: list[Score] = field(default_factory=list)  # one for each token, where logprobs are asked for

    def __len__(self) -> int:
        return len(self.tokens)

    def entry_from(self, start: int) -> tuple[str, bytes]:
        """The kind and the payload of an entry. Tokens and scores share one, so that neither is saved alone."""
        tokens = self.tokens[start:].tolist()
        if not self.scores:
            return "tokens", orjson.dumps(tokens)
        scores = [(finite(own), [(token, finite(each)) for token, each in top]) for own, top in self.scores[start:]]
        return "scored", orjson.dumps([tokens, scores])

    def take_entry(self, kind: str, start: int, payload: bytes) -> None:
        if start > len(self.tokens):  # the entry before this one was lost
            return
        tokens = orjson.loads(payload)
        if kind == "scored":
            tokens, scores = tokens
            self.scores[start:] = [Score(own, tuple(map(tuple, top))) for own, top in scores]
        self.tokens[start:] = tokens_of(tokens)
