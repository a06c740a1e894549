"""The result of a check, and how its error is measured."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The relative error allowed in a row: a few roundings of the type. TF32 would fail float32's.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Finding(NamedTuple):
    """The result of one check."""

    subject: str
    passed: bool
    detail: str
    trace: str = ""  # the traceback, if it raised

    @classmethod
    def of(cls, subject: str, measure_error: Callable[[], float], tolerance: float) -> "Finding":
        try:
            error = measure_error()
        except torch.OutOfMemoryError:
            raise  # running out of memory is not the kernel's fault
        except Exception as raised:
            # CUDA's errors open with their cause. Triton's open with a place, "at 12:4:", and end with it.
            lines = str(raised).strip().splitlines() or [""]
            cause = lines[-1] if lines[0].endswith(":") else lines[0]
            return cls(subject, False, f"{type(raised).__name__}: {cause[:200]}", traceback.format_exc())
        if not tolerance:
            return cls(subject, not error, "not equal" if error else "equal")
        return cls(subject, error <= tolerance, f"error {error:.1e}, of {tolerance:.0e} allowed")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The relative L2 error of the worst row, since one wrong row is one wrong answer. NaN if any row has a NaN."""
    error, size = (each.square().sum(dim=-1) for each in (actual.float() - expected.float(), expected.float()))
    return float((error / size).max().sqrt())
