"""Tile sizes, warps and pipeline stages for each kernel, by GPU architecture and shape. There is no autotuning.

The figures come from the compiler's counts of registers and shared memory, not from timings. None depends on the batch
size, so each kernel compiles once or twice for a model.
"""

from typing import Literal, NamedTuple

import torch

from infer.kernels.interface import KernelsUnavailable

_LARGEST_HEAD = 512
_SMALLEST_DOT = 16  # tl.dot takes no shorter side

TileShape = Literal["narrow", "wide"]
"""Attention's two tiles: narrow for the heads of one decode, and wide for a prefill or a shared prefix."""


class Chip(NamedTuple):
    architecture: int  # 90 for sm_90
    processors: int  # streaming multiprocessors


INTERPRETER = Chip(0, 2)
"""Triton's interpreter. An operation there costs about the same at any small size, so its tiles are large."""


class Tile(NamedTuple):
    """The block of a matmul that one program computes. Its sides are powers of two."""

    rows: int
    columns: int  # in attention, the keys of one loop iteration; unrelated to BLOCK_SIZE
    warps: int
    stages: int  # depth of the pipeline that loads operands ahead of their use


# For 16-bit types, by architecture and padded head size. sm_86 stands for all chips with 99 KiB of shared memory.
# Keys are found through the block table, which takes stages of its own: 3 stages buffer them once, and 5 twice.
_ATTENTION: dict[tuple[int, int], dict[TileShape, Tile]] = {
    (80, 64): {"narrow": Tile(16, 64, 4, 5), "wide": Tile(64, 64, 4, 5)},
    (80, 128): {"narrow": Tile(16, 64, 4, 5), "wide": Tile(64, 32, 4, 5)},
    (80, 256): {"narrow": Tile(16, 32, 4, 5), "wide": Tile(32, 32, 4, 3)},
    (80, 512): {"narrow": Tile(16, 16, 4, 3), "wide": Tile(32, 16, 8, 3)},
    (86, 64): {"narrow": Tile(16, 64, 4, 5), "wide": Tile(64, 64, 4, 5)},
    (86, 128): {"narrow": Tile(16, 32, 4, 5), "wide": Tile(64, 32, 4, 3)},
    (86, 256): {"narrow": Tile(16, 32, 4, 3), "wide": Tile(32, 32, 4, 3)},
    (86, 512): {"narrow": Tile(16, 16, 4, 3), "wide": Tile(16, 16, 4, 3)},
    (90, 64): {"narrow": Tile(16, 64, 4, 5), "wide": Tile(64, 64, 4, 5)},
    (90, 128): {"narrow": Tile(16, 64, 4, 5), "wide": Tile(64, 64, 4, 5)},
    (90, 256): {"narrow": Tile(16, 32, 4, 5), "wide": Tile(32, 32, 4, 5)},
    (90, 512): {"narrow": Tile(16, 16, 4, 3), "wide": Tile(32, 16, 8, 3)},
}


def padded(size: int) -> int:
    return max(_SMALLEST_DOT, 1 << (size - 1).bit_length())


def attention_tile(chip: Chip, shape: TileShape, head_size: int, dtype: torch.dtype) -> Tile:
    if head_size > _LARGEST_HEAD:
        raise KernelsUnavailable(
            f"The triton kernels take heads of up to {_LARGEST_HEAD} elements, and this model's have {head_size}. "
            "Use --kernels reference."
        )
    if chip == INTERPRETER:
        return Tile(128 if shape == "wide" else 16, 64, 4, 1)
    if dtype == torch.float32:  # without tensor cores, the operands of a matmul take up registers
        return Tile(16, 32 if head_size <= 64 else 16, 4, 2)
    return _ATTENTION[chip.architecture if chip.architecture in (80, 90) else 86, max(64, padded(head_size))][shape]


def matmul_tile(chip: Chip, outputs: int, dtype: torch.dtype) -> tuple[Tile, int]:
    """Returns the tile and its depth in inputs. Few outputs get small tiles, so that a small batch fills the GPU."""
    if chip == INTERPRETER:
        return Tile(64, 512, 4, 1), 128
    if dtype == torch.float32:
        return Tile(32, 64, 4, 2), 16
    return (Tile(128, 128, 8, 3) if outputs >= 128 * chip.processors else Tile(64, 64, 4, 4)), 64


def expert_tile(chip: Chip, dtype: torch.dtype) -> tuple[Tile, int]:
    """As `matmul_tile`. An expert gets few rows in most steps, so its tiles have few rows."""
    return matmul_tile(chip, 0, dtype) if chip == INTERPRETER or dtype == torch.float32 else (Tile(64, 128, 4, 3), 64)


def elements_per_program(chip: Chip) -> int:
    """The tile of the elementwise, memory-bound kernels."""
    return 1 << 16 if chip == INTERPRETER else 2048


def sampling_tile(chip: Chip, vocabulary: int) -> int:
    return min(padded(vocabulary), 1 << 17 if chip == INTERPRETER else 4096)


def warps_for(elements: int) -> int:
    return min(16, max(4, elements // 256))
