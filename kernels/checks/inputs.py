"""The checks' inputs, which are the same for every back end, type and run."""

from typing import Any

import torch
from torch import Tensor

from infer.kernels.interface import Kernels

ROWS = 150  # more than a tile
_INPUTS = 448  # of the matmuls: enough for more loop iterations than their pipelines have stages
_DISTINCT_OUTPUTS = 1031  # a prime. Weights repeat after so many rows, since generating more is slow


def normal(kernels: Kernels[Any, Any], seed: int, *shape: int, scale: float = 1) -> Tensor:
    """Normal values that every type holds exactly, so that all back ends get the same inputs."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.bfloat16().to(kernels.device, kernels.dtype)


def inputs_for(width: int) -> int:
    """Few, but a multiple of 16 only if the model's are, since Triton compiles anew for that."""
    return _INPUTS + width % 16


def weight(kernels: Kernels[Any, Any], seed: int, outputs: int, inputs: int) -> Tensor:
    distinct = normal(kernels, seed, min(outputs, _DISTINCT_OUTPUTS), inputs, scale=0.05)
    return distinct.repeat(-(-outputs // _DISTINCT_OUTPUTS), 1)[:outputs]


def strided(x: Tensor, aligned: bool) -> Tensor:
    """The same values as some columns of a wider tensor, among NaNs. Aligned rows begin at multiples of 16 elements."""
    columns = x.shape[1]
    first, stride = (16, 32 + columns - columns % 16) if aligned else (1, (columns + 2) | 1)
    return x.new_full((len(x), stride), torch.nan)[:, first : first + columns].copy_(x)


def with_floor(result: Tensor) -> Tensor:
    """Appends the rows' mean length to each, so that one which is near 0 by chance has no large relative error."""
    wide = result.float()
    return torch.cat([wide, wide.square().sum(dim=1).sqrt().mean().expand(len(wide), 1)], dim=1)
