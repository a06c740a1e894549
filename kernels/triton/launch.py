"""Starts a kernel: compiled on a GPU, or under Triton's interpreter on a CPU."""

from typing import Any

import torch
import triton

COMPILER_OPTIONS = {"enable_fp_fusion": True}  # stated, since Triton's default changes in 3.10


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu" or bool(triton.knobs.runtime.interpret)


def start(kernel: Any, programs: int, **arguments: Any) -> None:
    """On the current device and stream. The first argument is a tensor."""
    if is_interpreted(next(iter(arguments.values())).device):
        # It leans on Triton's internals, so a run on a GPU does not even import it.
        from infer.kernels.triton.interpreter import interpret

        interpret(kernel, programs, arguments)
    else:
        kernel[(programs,)](**arguments, **COMPILER_OPTIONS)
