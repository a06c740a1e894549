"""Finds a layer's sliding window by evaluating transformers' mask function, out to the end of the context."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from infer.engine.models.hf.config import Unsupported

_FARTHEST = 2**20
_AHEAD = 64

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' mask function: from batch, head, query and key indices to whether the query sees the key."""


class Mask(Tensor):
    """A dummy mask that carries its mask function. A layer may only pass it on to attention, and not compute on it."""

    rule: Rule

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name == "to" or (name == "__getitem__" and _takes_all(args[1])):
            return args[0]
        if name not in ("__get__", "size", "dim"):
            raise Unsupported("it computes with its attention mask, and only causal masks and windows are built")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _takes_all(index: Any) -> bool:
    return all(part in (slice(None), slice(0, None)) for part in (index if isinstance(index, tuple) else [index]))


def make_mask(q_length: int, mask_function: Rule, **others: Any) -> Mask:
    mask = torch.zeros(1, 1, q_length, q_length).as_subclass(Mask)
    mask.rule = mask_function
    return mask


def window_of(rule: Rule, context: int) -> int | None:
    """The sliding window, or None for full causal attention. Any other pattern is refused."""
    last = min(context, _FARTHEST) - 1
    window = int(_seen_from(rule, last).sum())
    for query in {last, max(0, last - 1), last // 2, last // 3, min(last, window), min(last, 1), 0}:
        seen = _seen_from(rule, query)
        behind = query - torch.arange(len(seen))
        if seen[behind < 0].any():
            raise Unsupported("it is a bidirectional model, such as an embedding model, and cannot generate text")
        if not torch.equal(seen, (behind >= 0) & (behind < window)):
            raise Unsupported("its attention mask is neither causal nor a sliding window")
    return window if window <= last else None


def _seen_from(rule: Rule, query: int) -> Tensor:
    keys, zero = torch.arange(query + _AHEAD), torch.tensor(0)
    with _ClampedLookups():
        return rule(zero, zero, torch.tensor(query), keys).expand(len(keys))


class _ClampedLookups(TorchFunctionMode):
    """Clamps indices, for mask functions that look up token types (image or text), known only for traced tokens."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__getitem__" and isinstance(index := args[1], tuple) and len(index) == args[0].ndim:
            pairs = zip(index, args[0].shape, strict=True)
            args = args[0], tuple(at.clamp(max=size - 1) if isinstance(at, Tensor) else at for at, size in pairs)
        return function(*args, **kwargs or {})
