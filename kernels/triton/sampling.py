"""Gumbel-max sampling in a few passes, without a sort. `SamplingBatch` defines the result, and reference.py the noise.

Top-p works by rejection. A token's noise is fixed, so if the winner among all tokens is in the nucleus, it is also the
nucleus's winner, and one pass tells whether it is. If not, it and all less likely tokens are ruled out, and the draw is
repeated. At a top-p of 0.9, nine draws in ten are accepted the first time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.interface import NO_TOKEN, SamplingBatch
from infer.kernels.triton import launch
from infer.kernels.triton.launch_config import Chip, sampling_tile, warps_for

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, batch: SamplingBatch, chip: Chip) -> Tensor:
    rows, vocabulary = logits.shape
    tokens, tile = logits.new_empty(rows, dtype=torch.int64), sampling_tile(chip, vocabulary)
    launch.start(
        _sampling_kernel,
        rows,
        logits=logits,
        temperatures=batch.temperature,
        top_ks=batch.top_k,
        top_ps=batch.top_p,
        min_ps=batch.min_p,
        keys=batch.keys,
        tokens=tokens,
        VOCABULARY=vocabulary,
        TILE=tile,
        num_warps=warps_for(tile),
    )
    return tokens


@triton.jit
def _sampling_kernel(
    logits: tl.tensor,  # [rows, VOCABULARY] float32
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a row. Each pass keeps a result for each of TILE lanes, and reduces them once at its end."""
    number = tl.program_id(0)
    row = logits + number.to(tl.int64) * VOCABULARY
    highest, found = tl.full([TILE], -_INFINITY, tl.float32), tl.full([TILE], 0, tl.int32)
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(row + ids, mask=ids < VOCABULARY, other=-_INFINITY)
        x = tl.where(x == x, x, _INFINITY)
        highest, found = tl.maximum(highest, x), tl.where(x > highest, ids, found)
    best, token = _first_highest(highest, found, VOCABULARY)

    temperature = tl.load(temperatures + number)
    if tl.abs(best) == _INFINITY:
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        cut, top_k = tl.log(tl.load(min_ps + number)), tl.load(top_ks + number)
        if (top_k > 0) & (top_k < VOCABULARY):
            at_least = _kth_of_lanes(tl.div_rn(highest - best, temperature), top_k)
            cut = tl.maximum(cut, _kth_highest(row, best, temperature, top_k, at_least, VOCABULARY, TILE))
        key, top_p = tl.load(keys + number), tl.load(top_ps + number)
        ruled_out, drawing = tl.full([], -_INFINITY, tl.float32), tl.full([], 1, tl.int1)
        while drawing:
            token = _draw(row, best, temperature, key, cut, ruled_out, VOCABULARY, TILE)
            ruled_out = tl.div_rn(tl.load(row + token) - best, temperature)
            drawing = (top_p < 1) & (ruled_out < 0)
            if drawing:
                drawing = _mass_above(row, best, temperature, cut, ruled_out, VOCABULARY, TILE) >= top_p
    tl.store(tokens + number, token.to(tl.int64))


@triton.jit
def _scaled(
    row: tl.tensor, ids: tl.tensor, best: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Logits divided by the temperature, and shifted so that the highest is 0."""
    return tl.div_rn(tl.load(row + ids, mask=ids < VOCABULARY, other=-_INFINITY) - best, temperature)


@triton.jit
def _first_highest(values: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values, axis=0)
    return best, tl.min(tl.where(values == best, ids, VOCABULARY - 1), axis=0)


@triton.jit
def _kth_of_lanes(scaled: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The k-th highest of the lanes' maxima, a lower bound on the top-k cut-off. A radix select, bit by bit."""
    magnitudes, kth = tl.abs(scaled).to(tl.int32, bitcast=True), tl.full([], 0, tl.int32)
    for bit in range(31):
        trial = kth | (0x40000000 >> bit)
        kth = tl.where(tl.sum((magnitudes < trial).to(tl.int32), axis=0) < k, trial, kth)
    return -tl.minimum(kth, 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _kth_highest(
    row: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The top-k cut-off. `low` is a lower bound on it, and is exact unless two of the top k share a lane.

    Each pass raises `low` to the next value, or past the middle of the range that is left.
    """
    high, searching = tl.full([], 0.0, tl.float32), tl.full([], 1, tl.int1)
    while searching:
        middle = tl.maximum(low, 0.5 * low + 0.5 * high)
        over_low, over_middle = tl.full([TILE], 0, tl.int32), tl.full([TILE], 0, tl.int32)
        after_low, after_middle = tl.full([TILE], 0.0, tl.float32), tl.full([TILE], 0.0, tl.float32)
        for start in range(0, VOCABULARY, TILE):
            x = _scaled(row, start + tl.arange(0, TILE), best, temperature, VOCABULARY)
            over_low, over_middle = over_low + (x > low).to(tl.int32), over_middle + (x > middle).to(tl.int32)
            after_low = tl.minimum(after_low, tl.where(x > low, x, 0.0))
            after_middle = tl.minimum(after_middle, tl.where(x > middle, x, 0.0))
        searching = tl.sum(over_low, axis=0) >= k
        if tl.sum(over_middle, axis=0) >= k:
            low = tl.min(after_middle, axis=0)
        elif searching:
            low, high = tl.min(after_low, axis=0), middle
    return low


@triton.jit
def _draw(
    row: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    cut: tl.tensor,
    ruled_out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The winner among the tokens from `cut` up and above `ruled_out`."""
    highest, found = tl.full([TILE], -_INFINITY, tl.float32), tl.full([TILE], 0, tl.int32)
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        x = _scaled(row, ids, best, temperature, VOCABULARY)
        bits = _scramble(_scramble(ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
        scores = tl.where((x >= cut) & (x > ruled_out), x + _gumbel(bits), -_INFINITY)
        highest, found = tl.maximum(highest, scores), tl.where(scores > highest, ids, found)
    return _first_highest(highest, found, VOCABULARY)[1]


@triton.jit
def _mass_above(
    row: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    value: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The fraction of the probability from `cut` up that lies above `value`."""
    above, kept = tl.full([TILE], 0.0, tl.float32), tl.full([TILE], 0.0, tl.float32)
    for start in range(0, VOCABULARY, TILE):
        x = _scaled(row, start + tl.arange(0, TILE), best, temperature, VOCABULARY)
        mass = tl.exp(x)
        above, kept = above + tl.where(x > value, mass, 0.0), kept + tl.where(x >= cut, mass, 0.0)
    return tl.div_rn(tl.sum(above, axis=0), tl.sum(kept, axis=0))


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Triton's core has no log1p, and 1 - u would lose the small uniforms, which give the large noise.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
