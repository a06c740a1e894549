"""How much work one program of a kernel takes on."""

from dataclasses import dataclass
from functools import cache

import torch

from infer.kernels.interface import Heads, KernelsUnavailable

_LARGEST_HEAD = 256
_SMALLEST_DOT = 16  # tl.dot takes no shorter side


@dataclass(frozen=True)
class Tiling:
    """Tile sizes, all powers of two. A row is one head of one token."""

    width: int  # the head size, padded
    query_rows: int
    keys: int  # positions taken in one turn of attention's loop; unrelated to BLOCK_SIZE
    rotary_rows: int
    warps: int = 4
    stages: int = 3  # depth of the pipeline that loads keys and values ahead of their use


@cache
def choose_tiling(heads: Heads, dtype: torch.dtype, interpreted: bool) -> Tiling:
    """One tiling for a model, whatever the step holds.

    So each kernel compiles once, and a query meets the same key tiles in prefill as in decode. The sizes for GPUs
    come from the compiler's counts of registers and shared memory, not from timings.
    """
    if heads.size > _LARGEST_HEAD:
        raise KernelsUnavailable(
            f"The triton kernels take heads of up to {_LARGEST_HEAD} elements, and this model's have {heads.size}. "
            "Use --kernels reference."
        )
    width = max(_SMALLEST_DOT, 1 << (heads.size - 1).bit_length())
    if interpreted:  # an operation there costs about the same for any small tile
        return Tiling(width, query_rows=128, keys=128, rotary_rows=1024)
    rotary_rows = 2048 // width
    if dtype == torch.float32:  # without tensor cores, the operands of a product take up registers
        return Tiling(width, query_rows=16, keys=32 if width <= 64 else 16, rotary_rows=rotary_rows)
    return Tiling(width, query_rows=64, keys=64 if width <= 128 else 32, rotary_rows=rotary_rows)
