"""Takes logprobs from logits on the device, before any rule changes them."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infer.engine.core.request import PromptScore, Score
from infer.engine.core.sampling_params import MOST_LOGPROBS
from infer.engine.core.sequence import Sequence
from infer.engine.sampling.prompt_logprobs import PromptSpan
from infer.kernels.staging import upload

_MOST_PROMPT_ROWS = 256  # of logits at one time, however long the prompt and the step


class Scoring(NamedTuple):
    columns: tuple[Tensor, ...]  # on the device
    deliver: Callable[..., None]  # takes them as lists


def score_drawn(logits: Tensor, sequences: list[Sequence]) -> Callable[[Tensor], list[Scoring]]:
    """For those that ask for logprobs. logits: [sequences, vocabulary]. The result takes the drawn tokens."""
    asking = {row: sequence for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None}
    if not asking:
        return lambda drawn: []
    (rows,) = upload(logits.device, np.array(list(asking), np.int64))
    logprobs = _log_softmax(logits[rows])
    # All or none, so that how ties fall does not depend on what the neighbours ask for.
    top = _top(logprobs, MOST_LOGPROBS if any(each.sampling.logprobs for each in asking.values()) else 0)

    def deliver(*columns: list[Any]) -> None:
        for sequence, own, tokens, values in zip(asking.values(), *columns, strict=True):
            sequence.scores.append(Score(own, _ranked(tokens, values)[: sequence.sampling.logprobs]))

    return lambda drawn: [Scoring((logprobs.gather(1, drawn[rows, None].clamp(min=0))[:, 0], *top), deliver)]


def score_questions(logits: Tensor, sequences: list[Sequence]) -> list[Scoring]:
    """logits: [sequences, vocabulary]."""
    questions = {row: sequence.question for row, sequence in enumerate(sequences) if sequence.question}
    if not questions:
        return []
    cells = [at * logits.shape[1] + token for at, each in enumerate(questions.values()) for token in each.tokens]
    rows, asked = upload(logits.device, np.array(list(questions), np.int64), np.array(cells, np.int64))
    logprobs = _log_softmax(logits[rows]).contiguous()
    own = logprobs.view(-1)[asked]
    # One less the asked tokens' share would round to nothing where they have nearly all.
    logprobs.view(-1).index_fill_(0, asked, -torch.inf)
    best, rivals = logprobs.max(dim=1)
    rest = best - _log_softmax(logprobs).gather(1, rivals[:, None])[:, 0]

    def deliver(own: list[float], *columns: list[Any]) -> None:
        values = iter(own)
        for question, rest, rival in zip(questions.values(), *columns, strict=True):
            question.logprobs = dict(zip(question.tokens, islice(values, len(question.tokens)), strict=True))
            question.rest, question.rival = rest, rival

    return [Scoring((own, rest, rivals), deliver)]


def score_spans(
    spans: Collection[PromptSpan], hidden: Tensor, head: Callable[[Tensor], Tensor], most_rows: int
) -> list[Scoring]:
    """hidden: [the step's tokens, hidden]. `head` gives logits, and is asked for few rows at a time."""
    scorings, size = [], min(most_rows, _MOST_PROMPT_ROWS)
    for count in {span.top for span in spans}:
        places = [(span, at) for span in spans if span.top == count for at in range(len(span.tokens))]
        for start in range(0, len(places), size):
            scorings.append(_score_places(places[start : start + size], count, hidden, head))
    return scorings


def _score_places(
    places: list[tuple[PromptSpan, int]], count: int, hidden: Tensor, head: Callable[[Tensor], Tensor]
) -> Scoring:
    columns = np.array([(span.row + at, span.tokens[at]) for span, at in places], np.int64).T
    rows, tokens = upload(hidden.device, *columns)
    logprobs = _log_softmax(head(hidden[rows]))
    own, top = logprobs.gather(1, tokens[:, None]), _top(logprobs, count)
    likelier = logprobs.gt_(own).sum(dim=1)  # floats, which count exactly and faster

    def deliver(*columns: list[Any]) -> None:
        for (span, at), logprob, above, tokens, values in zip(places, *columns, strict=True):
            span.scores[span.start + at] = PromptScore(logprob, _ranked(tokens, values), int(above) + 1)

    return Scoring((own[:, 0], likelier, *top), deliver)


def _log_softmax(logits: Tensor) -> Tensor:
    vocabulary = logits.shape[1]
    if ragged := -vocabulary % 16:  # on a GPU, torch sums a row in an order that follows its alignment
        logits = functional.pad(logits, (0, ragged), value=-torch.inf)
    return logits.log_softmax(dim=1)[:, :vocabulary]


def _top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    top = logprobs.topk(min(count, logprobs.shape[1]), dim=1)
    return top.indices, top.values


def _ranked(tokens: list[int], logprobs: list[float]) -> tuple[tuple[int, float], ...]:
    """Among equals the lowest token leads, as it does in a greedy draw. At 16 bits, ties are common."""
    return tuple(sorted(zip(tokens, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0])))
