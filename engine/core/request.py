"""Requests, which go into the engine, and completions, which come out."""

from array import array
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from infer.engine.core.errors import BadRow
from infer.engine.core.sampling_params import SamplingParams

Tokens: TypeAlias = "array[int]"
FinishReason = Literal["stop", "length", "repetition", "error"]


def tokens_of(ids: Iterable[int] = ()) -> Tokens:
    return array("i", ids)


class Score(NamedTuple):
    """A token's logprob, before temperature and penalties."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first


class PromptScore(NamedTuple):
    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int  # 1 for the likeliest


class LabelScores(NamedTuple):
    logprobs: tuple[float, ...]  # that the answer begins with each label
    rival: int  # the likeliest first token that begins none


class Thought(NamedTuple):
    text: str
    tokens: int  # all that come before the answer's own, the tags included


class Request(NamedTuple):
    request_id: int
    prompt: Tokens
    sampling: SamplingParams
    key: int  # 64 bits, from which all its randomness follows
    samples: dict[int, Tokens]  # the samples to run, by number, each with as much of its answer as is known
    scores: Mapping[int, list[Score]] = {}  # of those tokens. Under `logprobs`, one that has none is sampled again


class Completion(NamedTuple):
    """One finished sample."""

    request_id: int
    sample: int
    tokens: Tokens
    text: str
    finish_reason: FinishReason
    stop_reason: str | None
    error: BadRow | None = None
    scores: list[Score] | None = None  # one for each token, under `logprobs`
    thought: Thought | None = None
    label_scores: LabelScores | None = None
    prompt_scores: list[PromptScore] | None = None  # from the second token on. One of a request's completions has them
