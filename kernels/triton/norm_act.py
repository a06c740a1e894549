"""Fused row-wise kernels: the residual add with RMSNorm, and the gated activation (SiLU or GELU, times up)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.specs import Activation
from infer.kernels.triton import launch
from infer.kernels.triton.launch_config import Chip, elements_per_program, padded, warps_for


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, chip: Chip) -> Tensor:
    (tokens, hidden), result = residual.shape, torch.empty_like(residual)
    rows = max(1, elements_per_program(chip) // padded(hidden))
    launch.start(
        _norm_kernel,
        -(-tokens // rows),
        residual=residual,
        update=update,
        weight=weight,
        result=result,
        tokens=tokens,
        eps=eps,
        HIDDEN=hidden,
        WIDTH=padded(hidden),
        ROWS=rows,
        num_warps=warps_for(rows * padded(hidden)),
    )
    return result


def gate(both: Tensor, activation: Activation, chip: Chip) -> Tensor:
    """activation(gate) * up, from [tokens, 2 * width] with the gate first, to [tokens, width]."""
    tokens, width, tile = len(both), both.shape[1] // 2, elements_per_program(chip)
    result = both.new_empty(tokens, width)
    launch.start(
        _gate_kernel,
        -(-tokens * width // tile),
        both=both,
        result=result,
        tokens=tokens,
        WIDTH=width,
        GELU=activation == "gelu_tanh",
        TILE=tile,
    )
    return result


@triton.jit(do_not_specialize=["tokens"])
def _norm_kernel(
    residual: tl.tensor,  # [tokens, HIDDEN]
    update: tl.tensor,  # the same, or None
    weight: tl.tensor,  # [HIDDEN]
    result: tl.tensor,
    tokens: tl.int32,
    eps: tl.float32,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """It rounds where transformers does: after the sum, and before and after the weight."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets, inside = rows.to(tl.int64) * HIDDEN + columns, (rows < tokens) & (columns < HIDDEN)
    x = tl.load(residual + offsets, mask=inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, mask=inside)
    wide = x.to(tl.float32)
    normal = (wide * tl.rsqrt(tl.sum(wide * wide, axis=1)[:, None] / HIDDEN + eps)).to(x.dtype)
    gain = tl.load(weight + columns, mask=columns < HIDDEN, other=0.0)
    tl.store(result + offsets, (normal.to(tl.float32) * gain.to(tl.float32)).to(x.dtype), mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _gate_kernel(
    both: tl.tensor, result: tl.tensor, tokens: tl.int32, WIDTH: tl.constexpr, GELU: tl.constexpr, TILE: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    rows = offsets // WIDTH
    source, inside = both + rows * WIDTH + offsets, rows < tokens
    gate, up = tl.load(source, mask=inside).to(tl.float32), tl.load(source + WIDTH, mask=inside).to(tl.float32)
    # Both activations are the gate times a sigmoid, since (1 + tanh y) / 2 is the sigmoid of 2y.
    argument = gate * (1.59576912 + 0.0713548163 * gate * gate) if GELU else gate
    tl.store(result + offsets, (gate / (1 + tl.exp(-argument)) * up).to(result.dtype.element_ty), mask=inside)
