"""What only some families ask of the kernels: windows, soft caps, sinks, latents, norms, gates and experts."""

import math

import numpy as np
import pytest
import torch

from infer.engine.models.decoder import Decoder
from infer.engine.models.decoder_config import parse_config
from infer.engine.weights.loader import RandomWeights
from infer.kernels.checks import ExpertShape, RotaryShape, Shapes, check_kernels
from infer.kernels.cpu.backend import CpuKernels
from infer.kernels.interface import HeadNorm, PagedBatch
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec, ClampedSwiglu, Routing
from support.back_ends import BACK_ENDS, REFERENCE, assert_near, back_end, exact, given, strided
from support.caches import layer_cache
from support.triton_kernels import normal, sum_rows_alike, triton_kernels

CAPPED, ODD = AttentionSpec(4, 2, 32, window=4096, soft_cap=50.0), AttentionSpec(6, 2, 21, window=7)
SHAPES = {
    "gemma": Shapes(
        (CAPPED,),
        24,
        40,
        99,
        activation="gelu_tanh",
        logit_cap=30.0,
        experts=ExpertShape(5, Routing(3), 20),
    ),
    "sinks": Shapes(
        (ODD,),
        24,
        40,
        99,
        sinks=True,
        rotaries=(RotaryShape(ODD, 6, head_norm=True), RotaryShape(ODD, 20, head_norm=True)),
        experts=ExpertShape(19, Routing(1, False), 16),
    ),
}
MOE = {
    "model_type": "mixtral",
    "vocab_size": 1,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_local_experts": 4,
} | {"num_hidden_layers": 1, "num_attention_heads": 8}
CLAMPED = ClampedSwiglu(alpha=1.5, limit=6.0)
ACTIVATIONS = {
    "silu": lambda g, x: g / (1 + (-g).exp()) * x,
    "gelu_tanh": lambda g, x: g / 2 * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) * x,
    "sigmoid": lambda g, x: x / (1 + (-g).exp()),
    CLAMPED: lambda g, x: g.clip(max=6) / (1 + (-1.5 * g.clip(max=6)).exp()) * (x.clip(-6, 6) + 1),
}
ROUTINGS = {
    "mixtral": Routing(2),
    "deepseek-v2": Routing(4, False, "softmax", groups=4, kept_groups=2, scale=16.0),
    "deepseek-v3": Routing(5, True, "sigmoid", groups=6, kept_groups=3, scale=2.5),
    "unnormalised-sigmoid": Routing(3, False, "sigmoid"),
}


@pytest.fixture(params=BACK_ENDS)
def kernels(request):
    return back_end(request.param)


@pytest.mark.parametrize("kernels", BACK_ENDS[1:], indirect=True)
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


@pytest.mark.parametrize(
    "heads",
    [AttentionSpec(2, 1, 5, window=20), AttentionSpec(4, 2, 16, window=70), AttentionSpec(3, 1, 11, latent=7)],
    ids=str,
)
def test_attention_reads_only_what_its_queries_see_in_a_strided_pool(kernels, heads):
    """Two sequences of 150 positions. Where a window has left blocks behind, each table names the other's."""
    length, counts, tables = 150, [3, 1], np.arange(20).reshape(2, 10)
    elements = kernels.new_cache(1, [heads])[0].numel()
    pool = given(kernels, torch.full((20, elements + -elements % 16 + 32), torch.nan))
    (cache,) = kernels.layer_caches(pool[:, 16 : 16 + elements], [heads])
    queries, expected = [exact(count, heads.query, heads.size) for count in counts], []
    for table, other, own in zip(tables, tables[::-1, ::-1].copy(), queries, strict=True):
        keys, values = exact(2, length, heads.kv, heads.size)
        first = max(0, length - len(own) + 1 - (heads.window or length))
        slots = torch.arange(first, length, device=kernels.device) + int(table[0]) * BLOCK_SIZE
        kernels.store(*(given(kernels, each[first:].flatten(1)) for each in (keys, values)), slots, cache, heads)
        table[: first // BLOCK_SIZE] = other[: first // BLOCK_SIZE]
        values = keys[..., -heads.latent :] if heads.latent else values
        for end, query in enumerate(own.double(), length - len(own) + 1):
            k, v = (each[:end][-(heads.window or end) :].double() for each in (keys, values))
            weights = torch.einsum("hgd,phd->hgp", query.view(heads.kv, -1, heads.size), k).mul(0.3).softmax(-1)
            expected.append(torch.einsum("hgp,phd->hgd", weights, v).flatten())
    plan = kernels.plan_attention(PagedBatch.of(counts, [length] * 2, tables), heads)
    result = kernels.attention(given(kernels, torch.cat(queries).flatten(1)), cache, plan, heads, 0.3)
    assert_near(kernels, result, torch.stack(expected))
    assert torch.cat([pool[:, :16], pool[:, 16 + elements :]], dim=1).isnan().all()


def test_a_latent_is_cached_once(kernels):
    assert kernels.new_cache(1, [AttentionSpec(128, 1, 576, latent=512)]).numel() == BLOCK_SIZE * 576


def test_queries_are_normalised_and_rotated_alike_with_and_without_a_store_and_values_are_normalised(kernels):
    heads, qkv, scales, angles = AttentionSpec(2, 1, 10), exact(1, 40), exact(2, 10), torch.rand(1, 3) * 7
    norm = HeadNorm(scales.to(kernels.device), 0.1, values=True)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)
    by_head = qkv.view(4, 10) / (qkv.view(4, 10).square().mean(1, keepdim=True) + 0.1).sqrt()
    scaled = by_head[:2] * scales[0]
    turned = torch.complex(scaled[:, :3], scaled[:, 3:6]) * torch.exp(1j * angles)
    expected = torch.cat([turned.real, turned.imag, scaled[:, 6:]], dim=1).view(1, 20)
    cache, slots = layer_cache(kernels, 1, heads), torch.tensor([0], device=kernels.device)
    queries = kernels.rotate_and_store(given(kernels, qkv), rotation, slots, cache, heads, norm)
    assert_near(kernels, queries, expected)
    assert_near(kernels, kernels.rotate(given(kernels, qkv[:, :20]), rotation, heads, norm), expected)
    plan = kernels.plan_attention(PagedBatch.of([1], [1], [[0]]), heads)
    assert_near(kernels, kernels.attention(queries, cache, plan, heads, 1.0), by_head[3].repeat(1, 2))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_gate_acts_on_its_element_or_on_its_row(kernels, activation):
    gates, x = 8 * exact(2, 5, 37)
    gates[0, :2] = torch.tensor([-1024, 1024])
    for own in (gates, gates[:, :1]):
        result = kernels.gate(strided(kernels, own), strided(kernels, x), activation)
        assert result.is_contiguous()
        assert_near(kernels, result, ACTIVATIONS[activation](own.double(), x.double()))


def test_squares_are_summed_in_float32(kernels):
    x = exact(5, 37)
    result = kernels.sum_of_squares(strided(kernels, x))
    torch.testing.assert_close(result.cpu(), torch.einsum("tc,tc->t", x, x)[:, None])


@pytest.mark.parametrize("activation", [None, CLAMPED])
def test_each_expert_adds_its_own_biases_before_any_activation(kernels, activation):
    """Small whole numbers, so that no type rounds the sums."""
    x, weights, biases = (torch.randint(-3, 4, shape).float() for shape in ((6, 5), (3, 42, 5), (3, 42)))
    packed = (kernels.pack_gated(*each.chunk(2)) if activation else kernels.pack(each) for each in weights)
    starts, owners = torch.tensor([0, 2, 2, 6], device=kernels.device), [0, 0, 2, 2, 2, 2]
    experts = kernels.pack_experts(packed, 3)
    result = kernels.expert_linear(given(kernels, x), experts, starts, None, activation, biases.to(kernels.device))
    sums = (torch.einsum("ri,roi->ro", x, weights[owners]) + biases[owners]).double()
    assert_near(kernels, result, ACTIVATIONS[activation](*sums.chunk(2, dim=1)) if activation else sums)


def route_one_token(logits, bias, routing):
    scores = 1 / (1 + np.exp(-logits)) if routing.scoring == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
    ranks, counted = scores + bias, 2 if routing.scoring == "sigmoid" else 1
    groups = np.split(np.arange(len(logits)), routing.groups)
    kept = sorted(groups, key=lambda group: -sum(sorted(ranks[group])[-counted:]))[: routing.kept_groups]
    chosen = sorted(np.concatenate(kept).tolist(), key=lambda expert: (-ranks[expert], expert))[: routing.chosen]
    return chosen, routing.scale * scores[chosen] / (scores[chosen].sum() if routing.normalised else 1)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routers_choose_and_weigh_as_defined(kernels, routing):
    logits, bias = exact(20, 24), torch.rand(24) - 1 if routing.scoring == "sigmoid" else None
    choices, weights = kernels.route(given(kernels, logits), routing, None if bias is None else bias.to(kernels.device))
    expected = [route_one_token(row, 0 if bias is None else bias.numpy(), routing) for row in logits.double().numpy()]
    assert choices.tolist() == [chosen for chosen, _ in expected]
    np.testing.assert_allclose(weights.cpu(), [each for _, each in expected], rtol=1e-5)


def test_sigmoid_routing_gives_valid_experts_for_scores_that_are_all_zero_or_not_numbers(kernels):
    logits = given(kernels, torch.tensor([[-200.0] * 24, [torch.nan] * 24]))
    choices, weights = kernels.route(logits, ROUTINGS["deepseek-v3"])
    assert (choices[0].tolist(), weights[0].tolist()) == ([0, 1, 2, 3, 4], [0] * 5)
    assert len(set(choices[1].tolist()) & set(range(24))) == 5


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
    experts = Decoder(config, RandomWeights(kernels.device), kernels, 16).layers[0].mlp
    x = normal(np.random.default_rng(0), 170, config.hidden, dtype=torch.float32)
    together = experts(x, x)
    for rows in ([169], [70, 3, 100]):
        assert torch.equal(experts(x[rows], x[rows]), together[rows])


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
