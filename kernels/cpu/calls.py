"""What all the calls into C have in common: the library, memory for results, and the checks on tensors."""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from infer.kernels.cpu.build import load_kernels
from infer.kernels.cpu.memory import ResultPool
from infer.kernels.specs import Activation

ACTIVATIONS = get_args(Activation)  # C knows each by its index


class Caller:
    """The base of the back end's parts."""

    def __init__(self, target: Sequence[str] | None) -> None:
        self._c = load_kernels(target)
        self._results = ResultPool()


def address(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """Checks a tensor and returns its address. The C code checks no shapes, so every tensor passes through here."""
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {shape} on the cpu, but is {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()
