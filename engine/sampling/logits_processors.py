"""The rules that change logits before a draw. Each works on all its rows at once, and in place."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from infer.engine.core.request import Tokens, tokens_of
from infer.engine.core.sequence import Sequence
from infer.engine.structured.state import StructuredState
from infer.kernels.staging import upload

LogitsProcessor = Callable[[Tensor, list[Sequence]], None]
"""Takes logits, [rows, vocabulary], and the sequence of each row. It must not wait for the device."""

# For each byte of a mask, what is added to its eight logits.
_EIGHT_BITS = np.array([0 if byte >> bit & 1 else -np.inf for byte in range(256) for bit in range(8)], np.float32)


def logit_bias(logits: Tensor, sequences: list[Sequence]) -> None:
    biases = {row: s.sampling.logit_bias for row, s in enumerate(sequences) if s.sampling.logit_bias}
    if biases:
        tokens = {row: tokens_of(token for token, _ in pairs) for row, pairs in biases.items()}
        cells, _, amounts = _cells(logits, tokens, [bias for pairs in biases.values() for _, bias in pairs])
        logits.view(-1).index_add_(0, cells, amounts)


def too_early_to_stop(logits: Tensor, sequences: list[Sequence]) -> None:
    early = {
        row: tokens_of(s.stop_tokens)
        for row, s in enumerate(sequences)
        if (len(s.output) < s.sampling.min_tokens and not (s.guide and s.guide.is_incomplete))
        or (s.guide and s.guide.owes_an_answer)
    }
    if early:
        logits.view(-1).index_fill_(0, _cells(logits, early)[0], -torch.inf)


def repetition_penalty(logits: Tensor, sequences: list[Sequence]) -> None:
    seen = {row: s.prompt + s.output for row, s in enumerate(sequences) if s.sampling.repetition_penalty != 1}
    if seen:
        cells, rows, penalties = _cells(logits, seen, [s.sampling.repetition_penalty for s in sequences])
        values, penalty = logits.view(-1)[cells], penalties[rows]
        logits.view(-1).scatter_(0, cells, torch.where(values > 0, values / penalty, values * penalty))


def presence_and_frequency_penalties(logits: Tensor, sequences: list[Sequence]) -> None:
    used = {
        row: s.output
        for row, s in enumerate(sequences)
        if (s.sampling.presence_penalty or s.sampling.frequency_penalty) and s.output
    }
    if used:
        penalties = [s.sampling.presence_penalty for s in sequences], [s.sampling.frequency_penalty for s in sequences]
        cells, rows, presence, frequency = _cells(logits, used, *penalties)
        flat = logits.view(-1)
        uses = torch.zeros_like(flat).index_add_(0, cells, flat.new_ones(len(cells)))
        flat.scatter_(0, cells, flat[cells] - frequency[rows] * uses[cells] - presence[rows])


def guided(logits: Tensor, sequences: list[Sequence]) -> None:
    guides = {row: s.guide for row, s in enumerate(sequences) if s.guide and s.guide.limits_the_draw}
    if not guides:
        return
    vocabulary = logits.shape[1]
    words = masks_of(list(guides.values()), vocabulary)
    rows, sent, table = upload(logits.device, np.array(list(guides), np.int64), words.ravel(), _EIGHT_BITS)
    masks = sent.view(torch.uint8).view(len(guides), -1)
    at_once = len(guides) if logits.is_cuda else 8  # rows, which stay in a processor's cache
    for start in range(0, len(guides), at_once):
        bias = functional.embedding(masks[start : start + at_once].int(), table.view(256, 8)).flatten(1)
        logits.index_add_(0, rows[start : start + at_once], bias[:, :vocabulary])


LOGITS_PROCESSORS: tuple[LogitsProcessor, ...] = (
    guided,
    too_early_to_stop,
    logit_bias,
    repetition_penalty,
    presence_and_frequency_penalties,
)


def _cells(logits: Tensor, tokens: dict[int, Tokens], *numbers: list[float]) -> list[Tensor]:
    """On the device: where these tokens of these rows lie in the flat logits, the row of each, and `numbers`.

    A cell that is named twice is written twice, with the same value.
    """
    columns = np.frombuffer(b"".join(tokens.values()), np.int32)
    rows, counts, sent, *floats = upload(
        logits.device,
        np.array(list(tokens), np.int64),
        np.array([len(ids) for ids in tokens.values()], np.int64),
        columns,
        *(np.array(each, np.float32) for each in numbers),
    )
    rows = rows.repeat_interleave(counts, output_size=len(columns))
    return [rows * logits.shape[1] + sent, rows, *floats]


def masks_of(guides: list[StructuredState], vocabulary: int) -> NDArray[np.int32]:
    """[guides, at least vocabulary / 32]. A set bit allows a token, and the lowest bit comes first."""
    allowed = [guide.allowed() for guide in guides]
    masks = np.zeros((len(guides), -(-vocabulary // 32)), np.uint32)
    if matching := [(each.matcher, row) for row, each in enumerate(allowed) if each.matcher]:
        matchers = guides[0].guides.matchers
        words = -(-matchers.tokenizer.vocab_size // 32)  # the model may have more tokens, or fewer
        made = masks if words == masks.shape[1] else np.zeros((len(guides), words), np.uint32)
        matchers.executor.unsafe_compute_mask_ptr(matching, made.ctypes.data, made.strides[0], len(made))
        if made is not masks:
            masks[:, :words] = made[:, : masks.shape[1]]
        if (eos := matchers.tokenizer.eos_token) < vocabulary:
            masks[:, eos // 32] &= ~np.uint32(1 << eos % 32)
    for mask, guide, (matcher, tokens) in zip(masks, guides, allowed, strict=True):
        is_whole = matcher and matcher.is_accepting()
        if matcher and (matcher.is_stopped() or (is_whole and not mask.any())):
            guide.overran, mask[:] = True, 2**32 - 1
        elif is_whole:
            tokens = [*tokens, *guide.stop_tokens]
        for token in tokens:
            if token < vocabulary:
                mask[token // 32] |= 1 << token % 32
    return masks.view(np.int32)
