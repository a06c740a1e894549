"""A dry run foretells what the requests take when they are really run, on a device whose clock follows a formula."""

import random
from dataclasses import replace

import pytest

from infer.engine.api import Engine, dry_run
from infer.engine.core.report import Loaded
from infer.engine.core.request import Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.tokenizer.detokenizer import Detokenizer
from support.clocked import ClockedRunner
from support.fake_runner import EOS, engine_limits
from support.models import TOKENIZER

LIMITS = engine_limits(cache_tokens=32768)


def new_engine(runner, limits=LIMITS):
    return Engine(runner, limits, Detokenizer(TOKENIZER), EOS, False)


def requests(count, shared, own, answer):
    rng = random.Random(count)
    opening = rng.choices(range(4, 90), k=shared)
    return [
        Request(
            number,
            tokens_of(opening + rng.choices(range(4, 90), k=rng.randint(1, own))),
            SamplingParams(max_tokens=rng.randint(1, answer), ignore_eos=True),
            number,
            {0: tokens_of()},
        )
        for number in range(count)
    ]


def foretold(given, limits=LIMITS, overlap=False):
    runner = ClockedRunner(is_asynchronous=overlap)
    loaded = Loaded("nowhere", "fake", "float32", limits, overlap)
    return dry_run(given, lambda each: new_engine(each, limits), runner, loaded, runner.clock), runner


@pytest.mark.parametrize("overlap", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("shape", "limits"),
    [
        ((200, 0, 60, 100), LIMITS),
        ((200, 900, 20, 60), LIMITS),
        ((40, 0, 2000, 1), LIMITS),  # most of whose steps sample nothing
        ((100, 0, 200, 100), replace(LIMITS, cache_tokens=1024, swap_tokens=1024)),
    ],
    ids=["unshared", "shared", "long prompts", "small cache"],
)
def test_a_few_timed_steps_give_the_time_of_them_all(shape, limits, overlap):
    timing, timed = foretold(requests(*shape), limits, overlap)
    real = ClockedRunner().run(lambda runner: new_engine(runner, limits), requests(*shape))
    assert sum(timing) == pytest.approx(real.clock(), rel=0.15)
    assert timed.steps < real.steps * (0.9 if overlap else 0.45)


def test_the_steps_of_one_long_answer_are_a_tail_and_those_of_a_full_batch_are_not():
    (lone,) = requests(1, 0, 5, 1)
    alone, _ = foretold([lone._replace(sampling=SamplingParams(max_tokens=500, ignore_eos=True))])
    crowd, _ = foretold(requests(1000, 0, 20, 20))
    assert alone.tail > 5 * alone.steady
    assert crowd.tail < 0.1 * crowd.steady


def test_a_step_reads_only_blocks_that_have_been_written():
    _, runner = foretold(requests(100, 300, 100, 50))
    assert runner.read
    assert runner.read <= runner.copied_to


def test_no_requests_take_no_time():
    assert foretold([])[0] == (0, 0)
