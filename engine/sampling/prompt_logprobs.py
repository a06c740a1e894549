"""The scores of prompts' tokens. They lie in the prefix tree, so a shared prefix is scored once, as it is computed."""

from typing import NamedTuple

from infer.engine.core.request import PromptScore, Tokens
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixTree


class PromptSpan(NamedTuple):
    """Consecutive tokens of one prefix, each to be scored from the logits of the position before it."""

    tokens: Tokens
    start: int  # the first one's position
    row: int  # where the position before that stands among the step's tokens
    top: int  # how many of the likeliest tokens to add
    scores: dict[int, PromptScore]  # where they go


def unscored(tree: RadixTree, sequence: Sequence, start: int, end: int, row: int) -> list[PromptSpan]:
    """What a chunk is to score. It computes positions `start` to `end`, from `row` on among the step's tokens."""
    if (top := sequence.sampling.prompt_logprobs) is None:
        return []
    spans = []
    for node in tree.path(sequence):
        if node.scores is None:
            node.scores = {}
        first, stop = max(start + 1, node.start), min(end + 1, node.end)
        while first < stop and first in node.scores:  # it is being recomputed
            first += 1
        if first < stop:
            spans.append(PromptSpan(sequence.prompt[first:stop], first, row + first - 1 - start, top, node.scores))
    return spans


def scores_of(tree: RadixTree, sequence: Sequence) -> list[PromptScore]:
    """From its second token on. Call it once the sequence has drawn a token, and before it leaves the tree."""
    nodes = reversed(tree.path(sequence))
    return [(node.scores or {})[position] for node in nodes for position in range(max(1, node.start), node.end)]
