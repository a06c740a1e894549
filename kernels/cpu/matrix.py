"""Chooses a weight's storage format, and packs it into the layout that matrix.h describes."""

import ctypes
from collections.abc import Iterable
from enum import IntEnum

import torch
from torch import Tensor

from infer.kernels.cpu.memory import Arena


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1  # float32 arithmetic
    BFLOAT16_DOT = 2  # activations are rounded to bfloat16 too


class _Header(ctypes.Structure):
    _fields_ = (
        ("words", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("outputs", "inputs", "format", "gated")),
    )


class PackedMatrix:
    """One weight, or a gate and an up projection, each [outputs, inputs], rounded to `precision`."""

    def __init__(self, library: ctypes.CDLL, arena: Arena, precision: torch.dtype, *weights: Tensor) -> None:
        shapes = [tuple(weight.shape) for weight in weights]
        if len(shapes[0]) != 2 or 0 in shapes[0] or len(set(shapes)) > 1:
            raise ValueError(f"weights must be [outputs, inputs], not empty and of one shape, but are {shapes}")
        self.outputs, self.inputs = shapes[0]
        self.gated = len(weights) == 2

        rounded = [_round(weight, precision) for weight in weights]
        if precision == torch.bfloat16 and library.has_bfloat16_dot():
            self.format = Format.BFLOAT16_DOT
        else:
            self.format = Format.BFLOAT16 if all(map(_fits_bfloat16, rounded)) else Format.FLOAT32
        stored = torch.float32 if self.format == Format.FLOAT32 else torch.bfloat16
        sources = [weight.to(stored).contiguous() for weight in rounded]

        self._header = _Header(None, self.outputs, self.inputs, self.format, self.gated)
        self.address = ctypes.addressof(self._header)
        self.size: int = library.matrix_bytes(self.address)
        self._words = arena.take(self.size)
        self._header.words = self._words.data_ptr()
        library.pack(self.address, sources[0].data_ptr(), sources[-1].data_ptr(), torch.get_num_threads())


class PackedExperts:
    """Matrices of one shape, and the array of their addresses."""

    def __init__(self, matrices: Iterable[PackedMatrix]) -> None:
        self.matrices = list(matrices)
        shapes = {(matrix.outputs, matrix.inputs, matrix.gated) for matrix in self.matrices}
        if len(shapes) != 1:
            raise ValueError(f"experts must be of one shape, but (outputs, inputs, gated) are {sorted(shapes)}")
        self.outputs, self.inputs, self.gated = shapes.pop()
        self.addresses = (ctypes.c_void_p * len(self.matrices))(*(matrix.address for matrix in self.matrices))


def _round(weight: Tensor, precision: torch.dtype) -> Tensor:
    if weight.dtype == torch.bfloat16 and precision == torch.float32:
        return weight.cpu()  # widening changes nothing, and most checkpoints come this way
    return weight.to("cpu", precision)


def _fits_bfloat16(weight: Tensor) -> bool:
    """Whether bfloat16 holds it exactly. The first row is tried first, since it rules out nearly all that fail."""
    return weight.dtype == torch.bfloat16 or all(
        torch.equal(part.bfloat16().to(part.dtype), part) for part in (weight[0], weight)
    )
