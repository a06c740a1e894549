"""What only some families ask of the kernels: windows, soft caps, sinks, norms of heads, experts and unlike layers."""

import math

import numpy as np
import pytest
import torch

from infer.engine.models.decoder_config import parse_config
from infer.engine.models.layers import Experts
from infer.engine.weights.loader import RandomWeights
from infer.kernels.checks import ExpertShape, Shapes, check_kernels
from infer.kernels.cpu.backend import CpuKernels
from infer.kernels.interface import PagedBatch
from infer.kernels.specs import AttentionSpec, Routing
from support.caches import layer_cache
from support.triton_kernels import REFERENCE, normal, sum_rows_alike, triton_kernels

SHAPES = {
    "gemma": Shapes(
        (AttentionSpec(4, 2, 32, window=4096, soft_cap=50.0),),
        24,
        40,
        99,
        head_norm=True,
        activation="gelu_tanh",
        logit_cap=30.0,
        experts=ExpertShape(5, 3, 20),
    ),
    "sinks": Shapes(
        (AttentionSpec(6, 2, 21, window=7),),
        24,
        40,
        99,
        sinks=True,
        rotated=(6, 20),
        head_norm=True,
        experts=ExpertShape(19, 1, 16, False),
    ),
}
MOE = {
    "model_type": "mixtral",
    "vocab_size": 1,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_local_experts": 4,
} | {"num_hidden_layers": 1, "num_attention_heads": 8}
BACK_ENDS = {
    "cpu": lambda: CpuKernels(torch.float32),
    "triton": lambda: triton_kernels(torch.float32),
    "triton-bfloat16-deterministic": lambda: triton_kernels(torch.bfloat16, deterministic=True),
}


@pytest.fixture(params=["cpu", "triton", pytest.param("triton-bfloat16-deterministic", marks=pytest.mark.slow)])
def kernels(request):
    if request.param != "cpu":
        pytest.importorskip("triton")
    return BACK_ENDS[request.param]()


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_each_back_end_agrees_with_the_reference(kernels, shapes):
    assert [finding for finding in check_kernels(kernels, shapes) if not finding.passed] == []


def test_the_references_cap_and_sink_are_as_defined():
    heads = AttentionSpec(1, 1, 1, soft_cap=2.0)
    cache = layer_cache(REFERENCE, 1, heads)
    REFERENCE.store(torch.tensor([[1.0], [-3]]), torch.tensor([[10.0], [20]]), torch.arange(2), cache, heads)
    plan = REFERENCE.plan_attention(PagedBatch.of([1], [2], [[0]]), heads)
    result = REFERENCE.attention(torch.tensor([[8.0]]), cache, plan, heads, 0.5, torch.tensor([3.0]))
    weights = np.exp([2 * math.tanh(4 / 2), 2 * math.tanh(-12 / 2), 3])
    assert result.item() == pytest.approx(weights @ [10, 20, 0] / weights.sum())


def test_layers_of_unlike_shapes_lie_apart_and_are_copied_together(kernels):
    layers = [AttentionSpec(2, 2, 5), AttentionSpec(2, 1, 48), AttentionSpec(2, 2, 5, window=3)]
    cache, slots = kernels.new_cache(3, layers).fill_(torch.nan), torch.tensor([16], device=kernels.device)
    caches = kernels.layer_caches(cache, layers)
    values = [torch.randn(1, heads.kv * heads.size).to(kernels.device, kernels.dtype) for heads in layers]
    for heads, layer, value in zip(layers, caches, values, strict=True):
        kernels.store(value, value, slots, layer, heads)
    cache[2] = cache[1]
    for heads, layer, value in zip(layers, caches, values, strict=True):
        expected = value.repeat(1, heads.query // heads.kv)  # attention over one position gives its value
        plan = kernels.plan_attention(PagedBatch.of([1], [1], [[2]]), heads)
        torch.testing.assert_close(kernels.attention(expected, layer, plan, heads, 1.0), expected)


def test_routing_takes_the_lowest_among_equals_and_survives_what_is_not_a_number(kernels):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[1, 3, 1, 1, 0], [-inf, -inf, -inf, -inf, 2], [nan] * 5, [0, nan, inf, 1, 2], [-inf] * 5])
    choices, weights = kernels.route(logits.to(kernels.device, kernels.dtype), Routing(3, False))
    assert choices[:2].tolist() == [[1, 0, 2], [4, 0, 1]]
    torch.testing.assert_close(weights[:2].cpu(), logits[:2].softmax(1).gather(1, choices[:2].cpu()))
    assert all(len(set(row) & set(range(5))) == 3 for row in choices.tolist())
    assert weights[2:].isnan().all()


def test_tritons_deterministic_experts_give_a_token_the_same_bits_in_any_batch(monkeypatch):
    pytest.importorskip("triton")
    sum_rows_alike(monkeypatch)
    kernels, config = triton_kernels(torch.float32, deterministic=True), parse_config(MOE, {})
    experts = Experts(config, config.experts, RandomWeights(kernels.device), kernels, "mlp")
    x = normal(np.random.default_rng(0), 170, config.hidden, dtype=torch.float32)
    together = experts(x)
    for rows in ([169], [70, 3, 100]):
        assert torch.equal(experts(x[rows]), together[rows])


def test_the_cpus_experts_refuse_indices_that_c_would_misread():
    kernels = CpuKernels(torch.float32)
    experts = kernels.pack_experts([kernels.pack(torch.ones(2, 3))] * 2, 2)
    with pytest.raises(IndexError, match="choice 2 is not one of 2"):
        kernels.group(torch.tensor([[0, 2]]), 2)
    for starts in ([1, 1, 4], [0, 5, 4], [0, 2, 5]):
        with pytest.raises(ValueError, match="must rise from 0 to 4"):
            kernels.expert_linear(torch.ones(4, 3), experts, torch.tensor(starts))
    with pytest.raises(IndexError, match="place 2"):
        kernels.mix(torch.ones(2, 3), torch.tensor([[0, 2]]), torch.ones(1, 2))


def test_the_cpus_cap_is_accurate_from_the_smallest_logits_to_infinity():
    sizes = torch.cat([torch.logspace(-20, 5, 2001), torch.tensor([0, torch.inf, torch.nan])])
    logits = torch.stack([sizes, -sizes])
    expected = (30 * torch.tanh(logits.double() / 30)).float()
    actual = CpuKernels(torch.float32).soft_cap(logits, 30.0)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
