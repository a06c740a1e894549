"""Rows of every kind on a tiny real model, while workers are lost, and take answers from each other."""

import copy
import random
import threading
import time
from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from infer.engine.core.options import EngineOptions
from infer.engine.core.scores import Scores
from infer.engine.loading import ModelLoader
from infer.jobs.core.watchdog import Watchdog
from infer.jobs.workers import coordinator as coordinating
from infer.jobs.workers import load_balancer, serve
from infer.jobs.workers.coordinator import Coordinator, Watch
from infer.jobs.workers.messages import Exited, Setup
from infer.jobs.workers.placement import Placement
from support.command import PATIENCE
from support.engines import complete, make_engine, request
from support.fake_runner import sampled_in
from support.fakes import Listener, ThreadWorker
from support.models import TOKENIZER

KINDS = [
    {},
    {"logprobs": 2},
    {"prompt_logprobs": 1},
    {"prompt_logprobs": 0, "logprobs": 0},
    {"prompt_logprobs": 0, "max_tokens": 0},
    {"labels": ("yes", "no way", "no"), "n": 1},
    {"labels": ("a", "bc"), "n": 1, "logprobs": 1},
    {"regex": "([a-f]{2}, and then ){6}"},
    {"regex": "([a-f]{2}, and then ){6}", "logprobs": 1},
    {"repetition_penalty": 1.5, "stop": ("e",)},
]
COMPUTING = threading.Lock()  # the kernels' threads serve one engine at a time


class UnsoundRunner:
    def __init__(self, runner, misbehave):
        self._runner, self._misbehave = runner, misbehave

    def forward(self, step):
        if any(request >= 0 for request, _ in sampled_in(step)):
            self._misbehave()
        with COMPUTING:
            self._runner.forward(step)

    def sample(self, step):
        with COMPUTING:
            return self._runner.sample(step)


def random_requests(rng):
    stems = [[rng.randrange(90) for _ in range(rng.randint(1, 40))] for _ in range(3)]
    for index in range(rng.randint(4, 24)):
        prompt = rng.choice(stems) + [rng.randrange(3) for _ in range(rng.choice([0, 1, 9]))]
        usual = {"temperature": rng.choice([0, 1]), "n": rng.choice([1, 1, 2, 9]), "max_tokens": rng.choice([1, 40])}
        yield request(index, prompt, **usual | rng.choice(KINDS))


def outcome(completions):
    """Any of a row's samples may bring the prompt's scores."""
    prompts = {each.request_id: each.prompt_scores for each in completions if each.prompt_scores is not None}
    return prompts, {(each.request_id, each.sample): each._replace(prompt_scores=None) for each in completions}


@pytest.mark.parametrize("seed", range(4))
def test_answers_and_scores_are_those_of_one_sound_engine(tiny, monkeypatch, seed):
    monkeypatch.setattr(serve, "REPORT_EVERY", seed % 2 / 100)
    monkeypatch.setattr(coordinating, "_LONGEST_REPORT_GAP", 0)
    monkeypatch.setattr(load_balancer, "_STEAL_EVERY", 0)
    rng = random.Random(seed)
    requests = list(random_requests(rng))
    expected = complete(make_engine(tiny, context=128), copy.deepcopy(requests))
    options = EngineOptions(
        device="cpu",
        kv_cache_tokens=rng.choice([160, 4096]),
        swap_space=rng.choice([0, 0.001]),
        max_num_seqs=rng.choice([4, 64]),
        max_num_batched_tokens=rng.choice([16, 256]),
    )
    steps, fails_at = count(), rng.randrange(40)

    def start(loader, log, post):
        def misbehave():
            if next(steps) == fails_at:  # as after a stall, or behind a broken network, it goes on and still reports
                post(Exited("given up for lost"))

        def load(progress):
            with COMPUTING:
                runner, loaded = loader(progress)
            limits = replace(loaded.limits, cheap_step_tokens=1)
            return UnsoundRunner(runner, misbehave), replace(loaded, limits=limits, overlap=seed % 3 > 0)

        return ThreadWorker(Placement(), load, log, post)

    watch = Watch(Listener(), Watchdog(600), 600)
    coordinator = Coordinator(
        [start] * (1 + seed % 4), lambda dtype: ModelLoader(tiny, dtype, 128, options), "float32", Path("log"), watch
    )
    deadline, completions = time.monotonic() + PATIENCE, []
    tokens, scores = defaultdict(list), defaultdict(list)  # what the journal would be given
    try:
        coordinator.set_up(Setup(TOKENIZER.to_str(), frozenset()), requests[0].prompt[:1])
        coordinator.submit(requests)
        while len(completions) < len(expected):
            assert time.monotonic() < deadline, "it hangs"
            outputs = coordinator.poll(0.005)
            completions += outputs.completions
            for request_id, sample, new in outputs.new_tokens:
                tokens[request_id, sample] += new
            for request_id, sample, new in outputs.new_scores:
                scores[request_id, sample] += new
    finally:
        coordinator.close()
    assert len(completions) == len(expected)
    for at, each in enumerate(completions):
        if each.scores is not None:  # it has only those that its last engine computed
            earlier = scores[each.request_id, each.sample][: len(each.tokens) - len(each.scores)]
            completions[at] = each._replace(scores=Scores.of([*earlier, *each.scores]))
    assert outcome(completions) == outcome(expected.values())
    for sample, whole in expected.items():
        assert tokens[sample] == list(whole.tokens[: len(tokens[sample])])
        assert scores[sample] == list(whole.scores or [])[: len(tokens[sample])]
    assert any(tokens.values())
