"""The cpu's delta rule takes any sizes, and gives a token the same bits however its sequence is cut."""

import platform
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from infer.kernels.interface import FRESH, NEXT, NO_SLOT, REPEAT, StateBatch
from infer.kernels.specs import DeltaSpec
from support.back_ends import assert_near, assert_same_bits
from support.delta_nets import DeltaNet, Run

SPECS = [DeltaSpec(1, 1, 1, 1, 1), DeltaSpec(2, 6, 7, 37, 2), DeltaSpec(3, 3, 33, 16, 5), DeltaSpec(1, 2, 128, 128, 4)]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_any_sizes_follow_the_recurrence(kernels, spec):
    net = DeltaNet(kernels, spec)
    sequence = net.sequence(30)
    assert_near(kernels, net.step(Run(sequence, 0, 0, 30)), net.token_by_token(sequence))


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_token_has_the_same_bits_in_any_chunk_after_a_repeat_or_a_snapshot_and_on_any_threads(kernels, spec):
    net, rng, length = DeltaNet(kernels, spec, slots=6), random.Random(spec.channels), 60
    sequences = [net.sequence(length) for _ in range(3)]
    torch.set_num_threads(1)
    whole = [net.step(Run(sequence, 0, 0, length)) for sequence in sequences]
    places = {i: (i, 0) for i in range(3)}  # each unfinished sequence's slot, and the tokens in its state
    while places:
        torch.set_num_threads(rng.choice([1, 2, 7]))
        runs, expected = [], []
        for i in rng.sample(sorted(places), rng.randint(1, len(places))):
            slot, start = places.pop(i)
            beginning = rng.choice([NEXT, REPEAT]) if start else FRESH
            start, moved = start - (beginning == REPEAT), None
            for _ in range(rng.choice([1, 1, 3])):
                if (end := min(length, start + rng.choice([1, 1, 1, 2, 3, 17]))) > start:
                    snapshot = (slot + 3) % 6 if not moved and end < length and rng.random() < 0.3 else NO_SLOT
                    moved = moved if snapshot == NO_SLOT else (snapshot, end)
                    runs.append(Run(sequences[i], slot, start, end, beginning, snapshot))
                    expected.append(whole[i][start:end])
                    start, beginning = end, NEXT
            if moved or start < length:
                places[i] = moved or (slot, start)
        assert_same_bits(net.step(*runs), torch.cat(expected))


def test_a_nan_stays_in_its_own_sequence(kernels):
    net = DeltaNet(kernels, SPECS[1])
    sick, well = net.sequence(9), net.sequence(9)
    sick[5, net.spec.channels - 1] = torch.nan
    result = net.step(Run(sick, 0, 0, 9), Run(well, 1, 0, 9))
    assert result.isnan().any(dim=1).tolist() == [False] * 5 + [True] * 4 + [False] * 9


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only an x86 flushes them")
def test_a_fading_memory_holds_no_denormals_and_the_caller_keeps_its_own(kernels):
    net, smallest = DeltaNet(kernels, DeltaSpec(1, 8, 8, 8, 1)), torch.finfo(torch.float32).tiny
    sequence = net.sequence(100)
    sequence[1:, -8:] = -200  # only the first token is written
    assert ((expected := net.token_by_token(sequence).abs()) < smallest)[expected > smallest / 1000].any()
    for values in (net.step(Run(sequence, 0, 0, 100)), net.pool[1]):
        assert not ((values != 0) & (values.abs() < smallest)).any()
    assert np.float32(smallest) / np.float32(4) > 0


def test_runs_that_c_would_misread_are_refused(kernels):
    net = DeltaNet(kernels, SPECS[0], slots=2)
    for run in (Run(net.sequence(1), 2, 0, 1), Run(net.sequence(1), 0, 0, 1, snapshot=2)):
        with pytest.raises(IndexError, match="slot 5 is not one of 4"):
            net.step(run)
    batch = StateBatch(*(np.array(each, np.int32) for each in ([0, 1], [FRESH], [[0]], [[NO_SLOT]])))
    for field, value, message in (
        ("token_starts", [0, 0], "not empty"),
        ("token_starts", [1, 2], "from token 0"),
        ("beginnings", [2], "begin with"),
        ("slots", [[-1]], "negative"),
        ("snapshots", [[0], [1]], "not those of 1 runs"),
    ):
        with pytest.raises(ValueError, match=message):
            kernels.plan_delta_rule(replace(batch, **{field: np.array(value, np.int32)}), net.spec)
