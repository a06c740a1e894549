"""The rules that change logits before a draw. Each works on all its rows at once, and in place."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from infer.engine.request import Tokens, tokens_of
from infer.engine.sequence import Sequence

LogitRule = Callable[[Tensor, list[Sequence]], None]
"""Takes logits, [rows, vocabulary], and the sequence of each row."""


def logit_bias(logits: Tensor, sequences: list[Sequence]) -> None:
    biases = {row: s.sampling.logit_bias for row, s in enumerate(sequences) if s.sampling.logit_bias}
    if biases:
        cells = _cells(logits, {row: tokens_of(token for token, _ in pairs) for row, pairs in biases.items()})
        logits[cells] += _floats(logits, (bias for pairs in biases.values() for _, bias in pairs))


def min_tokens(logits: Tensor, sequences: list[Sequence]) -> None:
    early = {row: tokens_of(s.stop_tokens) for row, s in enumerate(sequences) if len(s.output) < s.sampling.min_tokens}
    if early:
        logits[_cells(logits, early)] = -torch.inf


def repetition_penalty(logits: Tensor, sequences: list[Sequence]) -> None:
    seen = {row: s.prompt + s.output for row, s in enumerate(sequences) if s.sampling.repetition_penalty != 1}
    if seen:
        cells = _cells(logits, seen)
        values, penalty = logits[cells], _floats(logits, (s.sampling.repetition_penalty for s in sequences))[cells[0]]
        logits[cells] = torch.where(values > 0, values / penalty, values * penalty)


def presence_and_frequency_penalties(logits: Tensor, sequences: list[Sequence]) -> None:
    used = {
        row: s.output
        for row, s in enumerate(sequences)
        if s.output and (s.sampling.presence_penalty or s.sampling.frequency_penalty)
    }
    if used:
        cells = _cells(logits, used)
        uses = torch.zeros_like(logits).index_put_(cells, logits.new_ones(len(cells[0])), accumulate=True)
        presence = _floats(logits, (s.sampling.presence_penalty for s in sequences))[cells[0]]
        frequency = _floats(logits, (s.sampling.frequency_penalty for s in sequences))[cells[0]]
        logits[cells] = logits[cells] - frequency * uses[cells] - presence


RULES: tuple[LogitRule, ...] = (min_tokens, logit_bias, repetition_penalty, presence_and_frequency_penalties)


def _cells(logits: Tensor, tokens: dict[int, Tokens]) -> tuple[Tensor, Tensor]:
    """Indices of these tokens in these rows. One that is named twice is written twice, with the same value."""
    rows = np.repeat(list(tokens), [len(ids) for ids in tokens.values()])
    columns = np.frombuffer(b"".join(tokens.values()), np.int32)
    both = torch.from_numpy(np.stack([rows, columns])).to(logits.device)
    return both[0], both[1]


def _floats(logits: Tensor, values: Iterable[float]) -> Tensor:
    return logits.new_tensor(list(values))
