"""The checks of what follows the LM head: the soft cap and sampling."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from infer.kernels.checks.inputs import normal
from infer.kernels.checks.shapes import Shapes
from infer.kernels.interface import Kernels, SamplingBatch

# Temperature, top-k, top-p and min-p. At a high temperature, a filter that is ignored all but surely changes the token.
_SAMPLING_CASES = [(0, 0, 1, 0), (1, 0, 1, 0), (9, 200, 1, 0), (9, 0, 0.05, 0), (9, 20, 0.2, 0), (9, 0, 0.9, 0.8)]


def soft_cap(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    cap = shapes.logit_cap or 1.0
    return [kernels.soft_cap(normal(kernels, 0, 3, shapes.vocabulary, scale=cap).float(), cap)]


def sample(kernels: Kernels[Any, Any], shapes: Shapes) -> list[Tensor]:
    """A step's logits come in the model's type, or as float32 if anything has changed them."""
    return [_sampled(kernels, shapes, seed, dtype) for seed, dtype in enumerate((kernels.dtype, torch.float32))]


def _sampled(kernels: Kernels[Any, Any], shapes: Shapes, seed: int, dtype: torch.dtype) -> Tensor:
    cases = [*_SAMPLING_CASES, (9, 0, 0.01, 0), (1, 3, 1, 0), (1, 0, 1, 0)]
    settings = torch.tensor(cases, dtype=torch.float32, device=kernels.device)
    temperature, top_k, top_p, min_p = (column.clone() for column in settings.T.contiguous())
    logits = normal(kernels, seed, len(settings), shapes.vocabulary, scale=3).to(dtype)
    # A kernel takes its slow paths where the rivals share a lane, so two rows allow only tokens that do.
    logits[-3:-1].masked_fill_(torch.arange(shapes.vocabulary, device=kernels.device) % 4096 > 0, -torch.inf)
    logits[-1, -1] = torch.nan
    keys = torch.from_numpy(np.random.default_rng(seed).integers(2**63, size=len(settings))).to(kernels.device)
    tokens = kernels.sample(logits, SamplingBatch(temperature, top_k.int(), top_p, min_p, keys, all_greedy=False))
    return tokens[:, None] + 2  # shifted away from 0, so that each has a relative error
