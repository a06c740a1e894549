"""A mixture's router: from logits to each token's experts and weights, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.specs import Routing
from infer.kernels.triton import launch
from infer.kernels.triton.launch_config import Chip, elements_per_program, padded


def route(logits: Tensor, routing: Routing, bias: Tensor | None, chip: Chip) -> tuple[Tensor, Tensor]:
    (tokens, experts), chosen = logits.shape, routing.chosen
    choices, weights = (logits.new_empty(tokens, chosen, dtype=dtype) for dtype in (torch.int64, torch.float32))
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    padded_groups, padded_size = triton.next_power_of_2(groups), padded(experts // groups)
    rows = max(1, elements_per_program(chip) // 4 // (padded_groups * padded_size))
    launch.start(
        _route_kernel,
        -(-tokens // rows),
        logits=logits,
        bias=bias,
        choices=choices,
        weights=weights,
        tokens=tokens,
        scale=float(routing.scale),
        EXPERTS=experts,
        CHOSEN=chosen,
        NORMALISE=routing.normalised,
        SIGMOID=routing.scoring == "sigmoid",
        GROUPS=groups,
        KEPT_GROUPS=routing.kept_groups,
        PADDED_GROUPS=padded_groups,
        PADDED_SIZE=padded_size,
        ROWS=rows,
    )
    return choices, weights


@triton.jit(do_not_specialize=["tokens"])
def _route_kernel(
    logits: tl.tensor,  # [tokens, EXPERTS]
    bias: tl.tensor,  # [EXPERTS], or None
    choices: tl.tensor,  # [tokens, CHOSEN]
    weights: tl.tensor,  # the same
    tokens: tl.int32,
    scale: tl.float32,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS tokens. Each group of experts fills the first of its PADDED_SIZE columns."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED_GROUPS * PADDED_SIZE)[None, :]
    experts = columns // PADDED_SIZE * (EXPERTS // GROUPS) + columns % PADDED_SIZE
    is_expert = (columns % PADDED_SIZE < EXPERTS // GROUPS) & (columns < GROUPS * PADDED_SIZE)
    inside = (rows < tokens) & is_expert
    ranks = tl.load(logits + rows * EXPERTS + experts, mask=inside, other=float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-ranks))
        ranks = scores if bias is None else scores + tl.load(bias + experts, mask=is_expert)
        ranks = tl.where(is_expert, ranks, float("-inf"))
    else:
        scores = tl.exp(ranks - tl.max(ranks, axis=1)[:, None])
    ranks = tl.where(ranks == ranks, ranks, float("inf"))  # NaN ranks first, so that some expert always wins
    if GROUPS > 1:
        by_group = tl.reshape(ranks, [ROWS, PADDED_GROUPS, PADDED_SIZE])
        ranks = tl.reshape(_keep_best_groups(by_group, KEPT_GROUPS, SIGMOID), ranks.shape)

    places = tl.full(ranks.shape, CHOSEN, tl.int32)  # among the token's choices
    for place in range(CHOSEN):
        is_free = is_expert & (places == CHOSEN)
        best = tl.max(tl.where(is_free, ranks, float("-inf")), axis=1)[:, None]
        winner = tl.min(tl.where(is_free & (ranks == best), columns, PADDED_GROUPS * PADDED_SIZE), axis=1)[:, None]
        places = tl.where(columns == winner, place, places)

    if NORMALISE:  # sigmoids may all be 0
        scores /= tl.sum(tl.where(places < CHOSEN, scores, 0.0), axis=1)[:, None] + 1e-20
    elif not SIGMOID:
        scores /= tl.sum(scores, axis=1)[:, None]
    offsets, is_chosen = rows * CHOSEN + places, inside & (places < CHOSEN)
    tl.store(choices + offsets, tl.broadcast_to(experts, ranks.shape).to(tl.int64), mask=is_chosen)
    tl.store(weights + offsets, scores * scale, mask=is_chosen)


@triton.jit
def _keep_best_groups(ranks: tl.tensor, KEPT: tl.constexpr, BY_BEST_TWO: tl.constexpr) -> tl.tensor:
    """ranks: [rows, groups, members]. Those of all but the best groups become -inf."""
    groups, members = tl.arange(0, ranks.shape[1]), tl.arange(0, ranks.shape[2])[None, None, :]
    totals = tl.max(ranks, axis=2)
    if BY_BEST_TWO:
        first = tl.min(tl.where(ranks == totals[:, :, None], members, ranks.shape[2]), axis=2)
        totals += tl.max(tl.where(members == first[:, :, None], float("-inf"), ranks), axis=2)
    own, other = totals[:, :, None], totals[:, None, :]
    is_ahead = (other > own) | ((other == own) & (groups[None, None, :] < groups[None, :, None]))
    return tl.where(tl.sum(is_ahead.to(tl.int32), axis=2)[:, :, None] < KEPT, ranks, float("-inf"))
