"""Copies any number of the cache's blocks in one launch, bit for bit.

torch would launch a kernel for each block. It would also cut a layer-major block, which is strewn over the whole cache,
into pieces that 32-bit offsets can reach, and launch one for every piece.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.interface import Moves
from infer.kernels.staging import upload
from infer.kernels.triton import launch

_TILE = 8192  # elements. Even one block of a few MB then has a program for each processor


def copy_blocks(source: Tensor, target: Tensor, moves: Moves) -> None:
    """Both are [blocks, elements] or [blocks, layers, elements], with any strides between blocks and between layers."""
    if source.dim() == 2:
        source, target = source[:, None], target[:, None]
    _, layers, elements = source.shape
    launch.start(
        _copy_kernel,
        len(moves) * layers * -(-elements // _TILE),
        source=source,
        target=target,
        moves=upload(source.device, np.array(moves, np.int64).ravel())[0],
        layers=layers,
        elements=elements,
        source_block_stride=source.stride(0),
        source_layer_stride=source.stride(1),
        target_block_stride=target.stride(0),
        target_layer_stride=target.stride(1),
        TILE=_TILE,
    )


@triton.jit(do_not_specialize=["layers"])
def _copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    moves: tl.tensor,  # [moves, 2] int64
    layers: tl.int32,
    elements: tl.int32,
    source_block_stride: tl.int64,
    source_layer_stride: tl.int64,
    target_block_stride: tl.int64,
    target_layer_stride: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """A program takes one tile of one layer of one block."""
    tiles = tl.cdiv(elements, TILE)
    piece, along = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    move, layer = moves + 2 * (piece // layers), (piece % layers).to(tl.int64)
    source += tl.load(move) * source_block_stride + layer * source_layer_stride
    target += tl.load(move + 1) * target_block_stride + layer * target_layer_stride
    tl.store(target + along, tl.load(source + along, mask=along < elements), mask=along < elements)
