"""A trial checks a candidate before it times it, and one that hangs or crashes costs only itself."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
import torch

from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.runner import backend
from infer.engine.tuning import trial_process
from infer.engine.tuning.contests import TINY_SHAPES, TUNABLES, contests_for
from infer.engine.tuning.steps import typical_step
from infer.engine.tuning.stopwatch import seconds_for
from infer.engine.tuning.trial_process import TrialProcess
from infer.engine.tuning.trials import Outcome, Trial, Trials
from infer.kernels.checks import Finding, Shapes
from infer.kernels.specs import AttentionSpec
from infer.kernels.triton.backend import TritonKernels
from infer.kernels.triton.launch_config import Chip, Tile

pytest.importorskip("triton")

from infer.kernels.triton import launch

CONTESTS = {contest.setting.kind: contest for contest in contests_for(TINY_SHAPES)[1:]}


@pytest.mark.parametrize("only_at_full_size", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kind", "operation"), [("wide", "attention"), ("experts", "expert_linear")])
def test_a_candidate_that_is_wrong_is_not_timed(monkeypatch, kind, operation, only_at_full_size):
    trials, contest = Trials(EngineOptions(device="cpu", kernels="triton"), "auto"), CONTESTS[kind]
    right = getattr(TritonKernels, operation)

    def wrong(kernels, x, *rest):
        is_the_checks = len(x) in (62, 150)
        return right(kernels, x, *rest) * (1 if only_at_full_size and is_the_checks else 1.1)

    monkeypatch.setattr(TritonKernels, operation, wrong)
    timings, failure = trials.run(Trial(contest, trials.card.config))
    assert not timings
    assert "error" in failure
    assert failure.startswith(operation) != only_at_full_size


@pytest.mark.slow
def test_latent_attention_is_checked_at_full_size_and_timed():
    trials = Trials(EngineOptions(device="cpu", kernels="triton"), "auto")
    contest = contests_for([Shapes((AttentionSpec(10, 1, 24, latent=16),), 0, 0, 0)])[-1]
    timings, failure = trials.run(Trial(contest, contest.trying(Tile(16, 64, 4, 3), trials.card.config)))
    assert (failure, len(timings)) == (None, 3)


@pytest.fixture
def launches(monkeypatch):
    """A trial of the narrow tile for these heads, with nothing run. Gives the arguments of attention's launches."""

    def of(*heads, sinks=False):
        found = []
        monkeypatch.setattr(launch, "start", lambda kernel, programs, **given: found.append(given | {"grid": programs}))
        monkeypatch.setattr(Finding, "of", lambda subject, error, tolerance: (error(), Finding(subject, True, ""))[1])
        trials = Trials(EngineOptions(device="cpu", kernels="triton"), "auto")
        contest = contests_for([Shapes(heads, 0, 0, 0, sinks)])[-1]
        assert trials.run(Trial(contest, contest.trying(Tile(16, 32, 2, 5), trials.card.config))).timings
        return [each for each in found if "KEYS" in each]

    return of


def test_a_candidate_is_launched_with_the_models_windows_and_sinks(launches):
    found = launches(AttentionSpec(2, 1, 16, window=128), AttentionSpec(2, 1, 16), sinks=True)
    tried = {(each["WINDOWED"], each["sinks"] is not None) for each in found if each["KEYS"] == 32}
    assert tried == {(True, True), (False, True)}


def test_a_small_step_is_timed_on_the_grids_that_its_graph_has(launches):
    """A graph launches the wide tile whether or not it has tasks, and these decodes give it none."""
    timed = [each for each in launches(AttentionSpec(2, 1, 16)) if len(each["queries"]) < 62]
    assert [each["pass_number"] for each in timed] == [0, 1] * (len(timed) // 2)


def test_shapes_that_do_not_fit_cost_only_their_trial(monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TritonKernels, "pack_experts", too_large)
    trials = Trials(EngineOptions(device="cpu", kernels="triton"), "auto")
    assert "memory" in trials.run(Trial(CONTESTS["experts"], trials.card.config)).failure


def test_a_gpu_that_another_job_fills_is_refused_until_it_is_idle(simulated_gpu, monkeypatch):
    monkeypatch.setattr("infer.kernels.triton.backend._chip_of", lambda device: Chip(90, 132))
    simulated_gpu.outside_torch = 0.9 * simulated_gpu.total_memory
    with pytest.raises(Refusal, match="needs an idle GPU"):
        Trials(EngineOptions(kernels="triton"), "float16")
    simulated_gpu.outside_torch = 0
    assert Trials(EngineOptions(kernels="triton"), "float16").card.config.chip.name == "sm_90"


def test_on_a_gpu_the_work_is_timed_from_a_graph(gpu):
    device, calls = backend.choose_device("auto"), []
    total = torch.zeros(1, device=device.place)
    assert seconds_for(lambda: calls.append(total.add_(1)), device) > 0
    assert len(calls) == 2  # to warm up, and to capture
    assert float(total) >= 3


@pytest.mark.parametrize("blocks", [500, 20_000])
def test_the_steps_have_their_settings_sizes_and_lie_scattered_in_any_cache(blocks):
    for kind, least, most in (("wide", 1024, 8192), ("wide", 0, 1023), ("narrow", 0, 512)):
        for job in TUNABLES[kind].sizes[least]:
            step = typical_step(job, blocks)
            assert least <= len(step.slot_mapping) <= most
            assert kind == "wide" or len(step.slot_mapping) == len(step.paged.lengths)
            assert len(np.unique(step.slot_mapping)) == len(step.slot_mapping)
            assert set(step.slot_mapping // 16) <= set(step.paged.blocks) <= set(range(blocks))
            assert np.mean([abs(one - other) == 1 for one, other in pairwise(step.paged.blocks)]) < 0.1


STAND_IN = """
import os, signal, time

def hang():
    time.sleep(600)

def serve(channel):
    channel.receive()
    channel.send("a card")
    while True:
        order = channel.receive()
        if order == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        channel.send(hang() if order == "hang" else os.getpid())
"""


def test_a_trial_that_crashes_or_hangs_is_followed_by_a_new_process(tmp_path, monkeypatch, capfd):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(trial_process, "_SERVE", "stand_in:serve")
    with closing(TrialProcess(EngineOptions(), "auto")) as trials:
        first, again = trials.run("go", 60), trials.run("go", 60)
        assert trials.run("crash", 60) == Outcome(failure="its process ended with Segmentation fault")
        second = trials.run("go", 60)
        assert trials.run("hang", 0.3).failure.startswith("it was stopped after")
        assert len({first, again, second, trials.run("go", 60)}) == 3
    assert "in hang" in capfd.readouterr().err
