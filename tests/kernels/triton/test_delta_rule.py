"""The triton kernels' gated delta rule, against the recurrence that defines it, in float64 and a token at a time."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional

from infer.kernels import checks
from infer.kernels.interface import FRESH, NEXT, NO_SLOT, REPEAT, DeltaWeights, LayerStates, StateBatch
from infer.kernels.specs import DeltaSpec
from infer.kernels.staging import StaticBuffer
from infer.kernels.triton.delta_plan import DeltaPlan
from support.triton_kernels import DEVICE, DTYPES, TOLERANCE, every_dtype, normal, triton_kernels

pytest.importorskip("triton")

from infer.kernels.triton import launch

SMALL, ODD, REAL = DeltaSpec(1, 2, 8, 5, 4), DeltaSpec(2, 6, 21, 37, 3), DeltaSpec(1, 2, 128, 128, 4)
SLOTS, SPARE = 8, 7
slow = pytest.mark.slow


class Run(NamedTuple):
    slot: int
    count: int
    beginning: int = NEXT
    snapshot: int = NO_SLOT


def batch_of(runs):
    """The layer under test has column 1. Column 0 names other slots."""
    slots, counts, beginnings, snapshots = np.array(runs, np.int32).T
    columns = (np.stack([np.where(each < 0, each, SLOTS + each), each], axis=1) for each in (slots, snapshots))
    return StateBatch(np.cumsum([0, *counts], dtype=np.int32), beginnings, *columns)


def token_by_token(tokens, weights):
    """A whole sequence's outputs. tokens: [tokens, channels + 2 * value heads]."""
    spec, (taps, rates, biases) = weights.spec, (each.cpu().double() for each in weights[1:])
    x, decay, strength = tokens.cpu().double().split([spec.channels, spec.value_heads, spec.value_heads], dim=1)
    mixed = functional.silu(functional.conv1d(x.T, taps.T[:, None], padding=spec.taps - 1, groups=spec.channels).T)
    pairs, values = mixed[: len(x)].tensor_split([2 * spec.key_heads * spec.key_size], dim=1)
    pairs = pairs.reshape(len(x), 2, spec.key_heads, -1).repeat_interleave(spec.value_heads // spec.key_heads, dim=2)
    pairs = pairs / (pairs.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    decays = (-rates * functional.softplus(decay + biases)).exp()
    memory, outputs = torch.zeros(spec.value_heads, spec.key_size, spec.value_size).double(), []
    for (query, key), value, a, b in zip(pairs, values, decays, strength.sigmoid(), strict=True):
        memory = memory * a[:, None, None]
        correction = b[:, None] * (value.view(spec.value_heads, -1) - (memory * key[:, :, None]).sum(1))
        memory = memory + key[:, :, None] * correction[:, None]
        outputs.append((memory * query[:, :, None]).sum(1).flatten() / spec.key_size**0.5)
    return torch.stack(outputs)


class Layer:
    """A pool of NaN with gaps between its slots, and the tokens that each slot has seen."""

    def __init__(self, kernels, spec, rates=(0.01, 1.0)):
        self.kernels, self.spec, self.rng, self.seen = kernels, spec, np.random.default_rng(0), {}
        taps = normal(self.rng, spec.taps, spec.channels, dtype=torch.float32)
        biases = normal(self.rng, spec.value_heads, dtype=torch.float32)
        rates = torch.tensor(np.resize(rates, spec.value_heads), dtype=torch.float32, device=DEVICE)
        self.weights = DeltaWeights(spec, taps / 2, rates, biases)
        self.pool = torch.full((2 * SLOTS, 16 + spec.state_size), torch.nan, device=DEVICE)
        self.states = LayerStates(self.pool[:, 16:], 1)

    def tokens(self, count):
        return normal(self.rng, count, self.spec.channels + 2 * self.spec.value_heads, dtype=self.kernels.dtype)

    def plan(self, runs, static=None):
        return self.kernels.plan_delta_rule(batch_of(runs), self.spec, static)

    def run(self, plan, tokens):
        columns = tokens.split([self.spec.channels, self.spec.value_heads, self.spec.value_heads], dim=1)
        return self.kernels.delta_rule(*columns, self.weights, self.states, plan)

    def check(self, *runs, tokens=None, plan=None):
        tokens = self.tokens(sum(run.count for run in runs)) if tokens is None else tokens
        self.compare(runs, tokens, self.run(plan or self.plan(runs), tokens))

    def compare(self, runs, tokens, result):
        assert result.dtype == self.kernels.dtype
        wholes = []
        for run, own in zip(runs, tokens.split([run.count for run in runs]), strict=True):
            before = own[:0] if run.beginning == FRESH else self.seen[run.slot]
            whole = torch.cat([before[:-1] if run.beginning == REPEAT else before, own])
            self.seen[run.slot] = self.seen[run.snapshot] = whole
            wholes.append(token_by_token(whole, self.weights))
        expected = torch.cat([outputs[-run.count :] for run, outputs in zip(runs, wholes, strict=True)])
        # Outputs are far below 1, so the error is measured against the largest of them.
        tolerance = TOLERANCE[result.dtype] * torch.cat(wholes).abs().max().item()
        torch.testing.assert_close(result.cpu().double(), expected, atol=tolerance, rtol=0)
        unused = [slot for slot in range(2 * SLOTS) if slot not in self.seen]
        assert self.pool[unused].isnan().all()
        assert self.pool[:, :16].isnan().all()


@pytest.mark.parametrize(
    ("spec", "dtype", "architecture"),
    [
        (SMALL, torch.float32, None),
        pytest.param(ODD, torch.float32, None, marks=slow),
        pytest.param(DeltaSpec(1, 5, 20, 2, 1), torch.float16, None, marks=slow),
        pytest.param(DeltaSpec(1, 2, 21, 37, 5), torch.float16, 90, marks=slow),
        pytest.param(REAL, torch.bfloat16, 90, marks=slow),
    ],
    ids=str,
)
def test_sequences_go_on_from_their_slots_and_snapshots_in_either_form(spec, dtype, architecture):
    layer = Layer(triton_kernels(dtype, architecture=architecture), spec)
    layer.check(Run(2, 33, FRESH, 3), Run(2, 1, NEXT, 4), Run(2, 32), Run(0, 1, FRESH, 5), Run(0, 1), Run(1, 5, FRESH))
    layer.check(Run(3, 1, REPEAT), Run(2, 1), Run(4, 2, REPEAT, 6), Run(4, 6), Run(0, 5), Run(5, 1, REPEAT))
    layer.check(Run(3, 1), Run(6, 1), Run(4, 1, REPEAT), Run(5, 1), Run(1, 2, FRESH))


def random_runs(rng, seen):
    free, runs = [int(slot) for slot in rng.permutation(SPARE)], []
    while len(free) > 2:
        slot = free.pop()
        beginning = rng.choice([FRESH, NEXT, NEXT, REPEAT]) if slot in seen else FRESH
        for _ in range(rng.choice([1, 1, 2, 3])):
            snapshot = free.pop() if free and rng.random() < 0.3 else NO_SLOT
            runs.append(Run(slot, int(rng.choice([1, 1, 1, 2, 3, 4, 5, 31, 32, 33, 65])), beginning, snapshot))
            beginning = NEXT
    return runs


@slow
@every_dtype
def test_random_steps_agree_with_the_recurrence_when_few_programs_take_them(dtype):
    layer, rng = Layer(triton_kernels(dtype), SMALL), np.random.default_rng(DTYPES.index(dtype))
    for _ in range(5):
        runs = random_runs(rng, layer.seen)
        layer.check(*runs, plan=layer.plan(runs).crowded())


@slow
def test_the_check_at_start_up_finds_a_fault_that_shows_only_when_programs_take_several_parts(monkeypatch):
    kernels, shapes = triton_kernels(torch.float32), checks.Shapes((), 0, 0, 0, deltas=(SMALL,))
    assert checks.check(checks.delta_rule, kernels, shapes).passed

    def none_if_too_few(plan, which, parts):
        return needed if (needed := plan.sizes[which] * parts) <= plan.most_programs else 0

    monkeypatch.setattr(DeltaPlan, "programs", none_if_too_few)
    finding = checks.check(checks.delta_rule, kernels, shapes)
    assert (finding.passed, finding.trace) == (False, "")


@pytest.mark.parametrize("dtype", [pytest.param(torch.float16, marks=slow), torch.bfloat16], ids=str)
def test_a_repeated_token_loses_no_digits_in_the_triangular_solve(dtype):
    layer = Layer(triton_kernels(dtype), DeltaSpec(1, 4, 16, 16, 4), rates=[1e-4])
    tokens = layer.tokens(1) + layer.tokens(64) / 1000
    tokens[:, -4:] = torch.tensor([-1.0, 0.3, 1.5, 9.0])
    layer.check(Run(0, 64, FRESH), tokens=tokens)


@slow
@every_dtype
def test_decays_may_be_of_any_strength(dtype):
    layer = Layer(triton_kernels(dtype), DeltaSpec(1, 4, 16, 16, 4), rates=[1e-6, 16, 1e5, 1e36])
    tokens = layer.tokens(70)
    tokens[:, -8:-4] -= torch.tensor([7, 7, 17, 7], device=DEVICE)
    tokens[3:60:20, -8:-4] = 60000
    layer.check(Run(0, 67, FRESH), Run(1, 3, FRESH), tokens=tokens)
    layer.check(Run(0, 1), Run(1, 9))


@pytest.mark.parametrize(
    ("dtype", "architecture"), [(torch.float32, None), pytest.param(torch.bfloat16, 90, marks=slow)], ids=str
)
def test_deterministic_tokens_get_the_same_bits_in_any_batch_and_under_any_chunking(dtype, architecture):
    layer = Layer(triton_kernels(dtype, True, architecture), SMALL)
    tokens = layer.tokens(9)

    def step(runs, *parts):
        return layer.run(layer.plan(runs), torch.cat(parts))

    whole = step([Run(0, 9, FRESH)], tokens)
    first = step([Run(3, 1, FRESH), Run(1, 2, FRESH, 2), Run(1, 4)], layer.tokens(1), tokens[:6])
    second = step([Run(1, 1), Run(2, 8, REPEAT)], tokens[6:7], tokens[1:])
    assert torch.equal(torch.cat([first[1:], second[:1]]), whole[:7])
    assert torch.equal(second[1:], whole[1:])
    torch.testing.assert_close(layer.pool[2], layer.pool[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("padding", [1, pytest.param(16, marks=slow)])
def test_launches_recorded_on_padding_replay_any_step_of_that_size(padding, deterministic, monkeypatch):
    layer, static = Layer(triton_kernels(torch.float32, deterministic), SMALL), StaticBuffer(DEVICE, 4096)
    tokens, recorded = layer.tokens(16), []
    with monkeypatch.context() as patch:
        patch.setattr(launch, "start", lambda *arguments, **named: recorded.append((arguments, named)))
        result = layer.run(layer.plan([Run(SPARE, padding, FRESH)] * (16 // padding), static), tokens)
    assert len(recorded) == (3 if deterministic else 5)
    for runs in (
        [Run(0, 7, FRESH, 1), Run(0, 9)],
        [Run(0, 1), Run(1, 6, REPEAT), Run(2, 2, FRESH), Run(SPARE, 6, FRESH), Run(SPARE, 1, FRESH)],
    ):
        layer.plan(runs, static)
        tokens.copy_(layer.tokens(16))
        for arguments, named in recorded:
            launch.start(*arguments, **named)
        layer.compare(runs, tokens, result)


@slow
def test_slots_may_lie_beyond_32_bits(tmp_path):
    layer, stride = Layer(triton_kernels(torch.float32), SMALL), 2**29
    if DEVICE.type == "cpu":  # a sparse file takes no memory
        floats = torch.from_file(str(tmp_path / "pool"), shared=True, size=7 * stride)
    elif torch.cuda.mem_get_info()[0] > 32 * stride:
        floats = torch.empty(7 * stride, device=DEVICE)
    else:
        pytest.skip("it needs 16 GiB of the card")
    layer.states = LayerStates(floats.view(7, stride)[:, : SMALL.state_size], 1)
    layer.check(Run(4, 6, FRESH, 5), Run(6, 1, FRESH))
    layer.check(Run(5, 1), Run(6, 6))
    (tmp_path / "pool").unlink(missing_ok=True)


def test_falling_back_takes_the_references_plan_too_and_ends_graphs(monkeypatch):
    layer = Layer(triton_kernels(torch.float32, True), SMALL)
    layer.kernels.fall_back("delta_rule")
    monkeypatch.delattr(launch, "start")
    layer.check(Run(0, 9, FRESH, 1))
    layer.check(Run(0, 1), Run(1, 1, REPEAT))
    assert not layer.kernels.recordable
    assert not layer.kernels.batch_invariant
