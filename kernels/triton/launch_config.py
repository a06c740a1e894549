"""How kernels are launched, by architecture and by the shape of the work. Nothing is tuned at run time.

The figures come from the compiler's counts of registers and shared memory, not from timings. None depends on a step's
size, so each kernel compiles once or twice for a model.
"""

from typing import Literal, NamedTuple

import torch

from infer.kernels.interface import KernelsUnavailable

_LARGEST_HEAD = 512
_SMALLEST_DOT = 16  # tl.dot takes no shorter side

TileShape = Literal["narrow", "wide"]
"""Of attention's work: the heads of one token, or the many queries of a prompt or of a shared prefix."""


class Chip(NamedTuple):
    architecture: int  # 90 for sm_90
    processors: int


INTERPRETER = Chip(0, 2)
"""An operation there costs about the same for any small tile, so its tiles are large."""


class Tile(NamedTuple):
    """What one program of a product takes on. Its sides are powers of two."""

    rows: int
    columns: int  # in attention, the keys of one turn of the loop; unrelated to BLOCK_SIZE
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
    if dtype == torch.float32:  # without tensor cores, the operands of a product take up registers
        return Tile(16, 32 if head_size <= 64 else 16, 4, 2)
    return _ATTENTION[chip.architecture if chip.architecture in (80, 90) else 86, max(64, padded(head_size))][shape]


def product_tile(chip: Chip, outputs: int, dtype: torch.dtype) -> tuple[Tile, int]:
    """With the inputs that it takes in a turn. Few outputs get small tiles, so that a small step fills the chip."""
    if chip == INTERPRETER:
        return Tile(64, 512, 4, 1), 128
    if dtype == torch.float32:
        return Tile(32, 64, 4, 2), 16
    return (Tile(128, 128, 8, 3) if outputs >= 128 * chip.processors else Tile(64, 64, 4, 4)), 64


def expert_tile(chip: Chip, dtype: torch.dtype) -> tuple[Tile, int]:
    """As `product_tile`. An expert has few rows in most steps, so its tiles are low."""
    return product_tile(chip, 0, dtype) if chip == INTERPRETER or dtype == torch.float32 else (Tile(64, 128, 4, 3), 64)


def elements_per_program(chip: Chip) -> int:
    """For the kernels that only stream through memory."""
    return 1 << 16 if chip == INTERPRETER else 2048


def sampling_tile(chip: Chip, vocabulary: int) -> int:
    return min(padded(vocabulary), 1 << 17 if chip == INTERPRETER else 4096)


def warps_for(elements: int) -> int:
    return min(16, max(4, elements // 256))
