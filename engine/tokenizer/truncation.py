"""Truncates a prompt by cutting the user's texts inside it, so that the template around them stays whole."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from infer.engine.core.request import Tokens
from infer.engine.tokenizer.prompt_encoder import Prompt, PromptEncoder

Cut = TypeVar("Cut", str, Tokens)

_GUESSES = 4


class Shortened(NamedTuple):
    tokens: Tokens
    dropped: int  # tokens
    prompt: Prompt | None = None  # unless it came as token ids


def shorten(
    encoder: PromptEncoder, texts: list[str], build: Callable[[list[str]], Prompt], budgets: Sequence[int], side: str
) -> Shortened | None:
    """Fits the prompt to the first of `budgets` that can be met, or returns None. `build` makes it from the texts.

    The longest texts are cut first: all are capped at one length, the greatest at which the prompt fits. So a short
    question is kept while a long document is cut.
    """
    starts = [encoder.token_starts(text) for text in texts]
    longest = max(map(len, starts), default=0)

    def prompt_at(length: int) -> Prompt:
        return build([cut(text, places, length, side) for text, places in zip(texts, starts, strict=True)])

    whole = encoder.count(prompt_at(longest))
    least = encoder.count(prompt_at(1)) if longest > 1 else whole
    for budget in budgets:
        if least <= budget:
            fitting = _greatest(lambda length: encoder.count(prompt_at(length)), (1, least), (longest, whole), budget)
            (tokens,) = encoder.encode([prompt := prompt_at(fitting)])
            return Shortened(tokens, whole - len(tokens) if fitting < longest else 0, prompt)
    return None


def size_at(encoder: PromptEncoder, texts: list[str], build: Callable[[list[str]], Prompt], length: int) -> int:
    """How many tokens the prompt would have if each text were capped at `length` tokens."""
    return encoder.count(build([cut(text, encoder.token_starts(text), length, "right") for text in texts]))


def cut(content: Cut, starts: Sequence[int], length: int, side: str) -> Cut:
    """Keeps `length` tokens, and drops the rest from `side`. `starts` has the offset of each token."""
    if len(starts) <= length:
        return content
    head = {"right": length, "left": 0, "middle": length // 2}[side]
    tail = length - head
    return content[: starts[head] if head else 0] + content[starts[-tail] if tail else len(content) :]


def _greatest(size: Callable[[int], int], low: tuple[int, int], high: tuple[int, int], budget: int) -> int:
    """The greatest length whose size is within the budget. `low` and `high` are (length, size), and `low` fits.

    Each try costs a tokenization. Size is nearly linear in length, so it interpolates first, and bisects only later.
    """
    if high[1] <= budget:
        return high[0]
    tries = 0
    while high[0] - low[0] > 1 and low[1] < budget:
        fraction = (budget - low[1]) / (high[1] - low[1]) if tries < _GUESSES else 0.5
        length = min(high[0] - 1, low[0] + max(1, round(fraction * (high[0] - low[0]))))
        tried, tries = (length, size(length)), tries + 1
        low, high = (tried, high) if tried[1] <= budget else (low, tried)
    return low[0]
