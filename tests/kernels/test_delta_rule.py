"""Every back end's gated delta rule, against the recurrence that defines it."""

import pytest
import torch

from infer.kernels.interface import NEXT, REPEAT
from infer.kernels.specs import DeltaSpec
from support.back_ends import BACK_ENDS, REFERENCE, assert_near, back_end
from support.delta_nets import DeltaNet, Run

SPEC = DeltaSpec(key_heads=2, value_heads=4, key_size=8, value_size=5, taps=4)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) if name == "triton" else name for name in BACK_ENDS])
def net(request):
    return DeltaNet(back_end(request.param), SPEC)


def check_steps(net, *steps):
    for runs in steps:
        expected = torch.cat([net.token_by_token(run.sequence[: run.end])[run.start :] for run in runs])
        assert_near(net.kernels, net.step(*runs), expected)


def check_chunks(net):
    a, b, c = net.sequence(140), net.sequence(68), net.sequence(4)
    check_steps(
        net,
        [Run(a, 2, 0, 129), Run(c, 1, 0, 1), Run(b, 0, 0, 2)],
        [Run(b, 0, 2, 66, NEXT), Run(c, 1, 1, 2, NEXT), Run(a, 2, 129, 130, NEXT)],
        [Run(c, 1, 2, 3, NEXT), Run(a, 2, 130, 140, NEXT), Run(b, 0, 66, 67, NEXT)],
    )


def test_sequences_go_on_from_their_own_states_in_chunks_of_any_length(net):
    check_chunks(net)


def test_the_reference_gathers_only_as_many_states_as_it_may(monkeypatch):
    monkeypatch.setattr("infer.kernels.delta_rule._GATHERED_FLOATS", 1)
    check_chunks(DeltaNet(REFERENCE, SPEC))


def test_a_snapshot_goes_on_by_itself_and_can_take_another_last_token(net):
    a = net.sequence(30)
    b = torch.cat([a[:19], net.sequence(11)])
    check_steps(
        net,
        [Run(a, 0, 0, 20, snapshot=1), Run(a, 0, 20, 21, NEXT, snapshot=2), Run(a, 0, 21, 22, NEXT)],
        [Run(b, 1, 19, 20, REPEAT), Run(a, 2, 20, 30, REPEAT), Run(a, 0, 22, 23, NEXT, snapshot=3)],
        [Run(b, 1, 20, 30, NEXT), Run(a, 3, 23, 24, NEXT)],
    )


def test_runs_that_are_shorter_than_the_convolution_and_a_slot_that_is_used_again(net):
    a, b = net.sequence(5), net.sequence(3)
    check_steps(
        net,
        [Run(a, 0, 0, 1)],
        [Run(a, 0, 0, 1, REPEAT, snapshot=1), Run(a, 0, 1, 2, NEXT, snapshot=2), Run(a, 0, 2, 3, NEXT)],
        [Run(a, 1, 1, 5, NEXT), Run(a, 2, 1, 3, REPEAT), Run(b, 0, 0, 2)],
    )
