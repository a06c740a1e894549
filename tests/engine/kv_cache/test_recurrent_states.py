"""Recurrent states, followed through random jobs by a runner whose states hold the tokens that they have taken."""

import random
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from infer.engine.core import machine
from infer.engine.core.options import EngineOptions
from infer.engine.core.request import tokens_of
from infer.engine.engine import Engine
from infer.engine.kv_cache.radix_tree import distinct_tokens
from infer.engine.runner import memory_profile
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.kernels.interface import AttentionSpec
from infer.kernels.reference import ReferenceKernels
from support.engines import complete, request
from support.fake_runner import EOS, FakeRunner, engine_limits
from support.models import TOKENIZER
from support.scheduling import assert_blocks_add_up, expected_answer, random_job


class StatefulRunner(FakeRunner):
    """After each run, the state must hold what the blocks of that token's sequence hold."""

    def __init__(self, limits, **options):
        super().__init__(limits, **options)
        self.states, self.host_states = (
            [None] * (limits.max_sequences + limits.kept_states),
            [None] * limits.swap_states,
        )
        self.seen = Counter()

    def _run(self, step, result):
        super()._run(step, result)
        pools = [(self.states, self.host_states), (self.host_states, self.states), (self.states, self.states)]
        for name, (source, target), moves in zip(("out", "in", "fork"), pools, step.states.transfers, strict=True):
            for old, new in moves:
                target[new] = source[old]
                self.seen[name] += 1
        contexts, row = list(self._contexts(step.chunks)), 0
        for slot, count, behind, copy in step.states.runs:
            before = [] if behind is None else self.states[slot][: -behind or None]
            self.states[slot] = before + [context[-1] for context in contexts[row : row + count]]
            row += count
            assert count > 0
            assert self.states[slot] == contexts[row - 1]
            if copy is not None:
                self.states[copy] = self.states[slot]
            self.seen["repeat"] += bool(behind)
        assert row == len(contexts)

    def _contexts(self, chunks):
        ((tables, starts),) = chunks.block_tables
        for first, length, (start, end) in zip(starts, chunks.lengths, pairwise(chunks.token_starts), strict=True):
            blocks = tables[first : first + -(-length // self.size)]
            tokens = [token for block in blocks for token in self.device[block]]
            yield from (tokens[: length - back] for back in reversed(range(end - start)))


def stateful_engine(limits, overlap=True, **options):
    runner = StatefulRunner(limits, **options)
    return Engine(runner, limits, Detokenizer(TOKENIZER), EOS, overlap), runner


def drive(seed):
    rng = random.Random(seed)
    limits = engine_limits(
        context=rng.choice([48, 200]),
        cache_tokens=rng.choice([rng.randint(20, 60), rng.randint(50, 120), 1000]),
        swap_tokens=rng.choice([0, 64, 1000]),
        block_size=rng.choice([1, 4, 16]),
        max_sequences=rng.choice([1, 3, 64]),
        step_tokens=rng.choice([3, 37, 512]),
        kept_states=rng.choice([1, 2, 16]),
        swap_states=rng.choice([0, 1, 16]),
    )
    fits = rng.choice([10_000, 10_000, 10_000, 6])
    engine, runner = stateful_engine(limits, seed % 4 > 0, out_of_memory=lambda step: len(step.chunks.tokens) > fits)
    requests, cache = random_job(rng, limits), engine.scheduler.block_manager
    unsent, completions, withdrawn, idle = list(requests), [], [], 0
    while unsent or engine.busy:
        while unsent and rng.random() < 0.7:
            engine.add(unsent.pop(0))
        if seed % 3 == 0 and engine.scheduler and rng.random() < 0.1:
            withdrawn += engine.withdraw(rng.choice(list(cache.tree.leaves)))
        steps = engine.scheduler.counters.steps
        completions += engine.step()
        idle = idle + 1 if steps == engine.scheduler.counters.steps and engine.scheduler else 0
        assert idle < 3, "it has stalled"
        assert steps < 50_000, "it is going round in circles"
        assert_blocks_add_up(engine.scheduler)
        assert cache.slots.keys() == engine.scheduler.running.keys()
        assert cache.host_slots.keys() == {each for each in engine.scheduler.preempted if each.num_computed_tokens}
    answers = {(c.request_id, c.sample): list(c.tokens) for c in completions}
    left = [(r, n) for r in requests for n in r.samples if (r.request_id, n) not in withdrawn]
    assert answers == {(r.request_id, n): expected_answer(r, n, limits) for r, n in left}
    assert cache.own.used == cache.host_states.used == len(cache.kept_states) == 0
    counters = engine.scheduler.counters
    return runner.seen + Counter(recompute=counters.recomputes, shrink=counters.shrinks, withdraw=len(withdrawn))


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 600), marks=pytest.mark.slow)], ids=str)
def test_in_random_jobs_every_state_has_taken_its_own_sequence_s_tokens(seeds):
    seen = sum(map(drive, seeds), Counter())
    assert all(seen[event] > 5 for event in ("out", "in", "fork", "repeat", "recompute", "shrink", "withdraw")), seen


def prompts_on_documents(documents, questions):
    rng = random.Random(0)
    system = rng.choices(range(5, 90), k=50)
    texts = [[*system, number, *rng.choices(range(5, 90), k=100)] for number in range(documents)]
    return [[*text, number, *rng.choices(range(5, 90), k=20)] for number in range(questions) for text in texts]


def test_prefixes_and_the_prompts_of_samples_are_computed_once():
    prompts = prompts_on_documents(documents=30, questions=4)
    engine, _ = stateful_engine(engine_limits(max_sequences=32, kept_states=8))
    complete(engine, [request(i, prompt, max_tokens=9, n=3, temperature=1) for i, prompt in enumerate(prompts)])
    repeated = engine.scheduler.counters.computed_prompt_tokens - distinct_tokens(list(map(tokens_of, prompts)))
    assert repeated <= 2 * len(prompts)  # a sample that starts late computes its prompt's last token again


def test_a_prefix_that_proves_to_be_shared_only_later_is_computed_once_more():
    first, *others = prompts_on_documents(documents=1, questions=20)
    engine, _ = stateful_engine(engine_limits(kept_states=8, step_tokens=2048, cheap_step_tokens=2048))
    engine.add(request(0, first, max_tokens=200, ignore_eos=True, stop_loops=False))
    for _ in range(5):
        engine.step()
    for index, prompt in enumerate(others, 1):
        engine.add(request(index, prompt, max_tokens=5))
    while engine.busy:
        engine.step()
    assert engine.scheduler.counters.computed_prompt_tokens == 2 * 151 + 20 * 21


def test_states_take_their_share_of_memory_and_limit_how_many_sequences_run(monkeypatch):
    """The sizes are those of a hybrid of 0.8 billion parameters."""
    config = SimpleNamespace(
        hidden=1024, intermediate=6144, vocabulary=248_320, state_size=5_200_000, short_context=None
    )
    model, kernels = (
        SimpleNamespace(config=config, cached=[AttentionSpec(8, 2, 256)] * 6),
        ReferenceKernels(torch.device("cpu"), torch.float32),
    )
    for free, fewest in ((2 * memory_profile.GIB, 4), (8 * memory_profile.GIB, 32), (64 * memory_profile.GIB, 256)):
        monkeypatch.setattr(machine, "free_memory", lambda free=free: free)
        sizes = memory_profile.on_cpu(model, 8192, EngineOptions(), kernels)
        states = sizes.max_sequences + sizes.kept_states + sizes.swap_states
        assert 4 * config.state_size * states + 24_576 * (sizes.cache_tokens + sizes.swap_tokens) < 0.7 * free
        assert sizes.max_sequences >= fewest
        assert min(sizes.kept_states, sizes.swap_states, sizes.swap_tokens) > 0
