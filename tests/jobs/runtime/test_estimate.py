"""A job's time follows from its tokens, a few answers' lengths, and a dry run of a part of it."""

import random
from statistics import fmean

import pytest

from infer.engine.api import Engine, dry_run
from infer.engine.core.report import Loaded, Timing
from infer.engine.core.request import Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.turn_format import TurnFormat
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.jobs.requests.resolve_params import ResolvedParams
from infer.jobs.requests.tokenized_row import TokenizedRow
from infer.jobs.runtime import estimate
from infer.jobs.runtime.estimate import AnswerLengths, Workload, as_a_range
from support.clocked import ClockedRunner
from support.fake_runner import EOS, engine_limits
from support.models import TOKENIZER

LIMITS = engine_limits(cache_tokens=65536)


def row(index, prompt=(5,), **sampling):
    params = ResolvedParams(SamplingParams(**sampling), None)
    return TokenizedRow(index, (), "row", index, 10, params, None, prompts=[tokens_of(prompt)], key=index)


def tried(index, length, reason="stop", **sampling):
    answer = {"text": "", "finish_reason": reason, "stop_reason": None, "completion_tokens": length}
    return row(index, **sampling), answer | {"error": None}


def guesses(lengths, **sampling):
    return [lengths.of(row(index, **sampling), 0, index)[0] for index in range(100, 2100)]


def new_engine(runner):
    return Engine(runner, LIMITS, Detokenizer(TOKENIZER), EOS, False)


def test_open_ended_answers_are_like_those_that_were_tried_and_others_run_to_their_caps():
    lengths = AnswerLengths([tried(0, 10), tried(1, 30), tried(2, 500, "length", max_tokens=500, ignore_eos=True)])
    assert fmean(guesses(lengths)) == pytest.approx(20, rel=0.05)
    assert set(guesses(lengths, max_tokens=20)) == {10, 20}
    assert set(guesses(lengths, max_tokens=77, ignore_eos=True)) == {77}
    assert lengths.of(row(1), 0, 0) == (30, False)


def test_an_answer_that_was_cut_off_stands_for_the_longer_ones():
    lengths = AnswerLengths([tried(0, 4), tried(1, 8, "length", max_tokens=8), tried(2, 100)])
    assert fmean(guesses(lengths)) == pytest.approx((4 + 100 + 100) / 3, rel=0.05)
    assert set(guesses(AnswerLengths([tried(0, 8, "length", max_tokens=8)]), max_tokens=50)) == {50}


@pytest.mark.parametrize("count", [4, 8, 32])
def test_the_true_mean_length_is_seldom_outside_the_doubt(count):
    rng, misses = random.Random(count), 0
    for _ in range(300):
        drawn = [max(1, round(rng.gauss(100, 30))) for _ in range(count)]
        misses += abs(100 / fmean(drawn) - 1) > AnswerLengths(list(map(tried, range(count), drawn))).doubt
    assert 10 < misses < 50


def test_shared_prefixes_and_duplicates_count_once_and_samples_each():
    workload, fixed = Workload(AnswerLengths([]), 4096), {"max_tokens": 10, "ignore_eos": True}
    window = [row(0, [1, 2, 3], **fixed), row(1, [1, 2, 3], **fixed), row(2, [1, 2, 4], n=5, temperature=1, **fixed)]
    workload.add(window)
    assert (workload.prompt_tokens, workload.answer_tokens, workload.doubt) == (4, 60, 0)
    low, high = as_a_range(100, workload.doubt)
    assert low < 100 < high < 2 * low


def test_equal_rows_that_think_at_random_before_their_labels_count_each():
    rows = [row(index, labels=("a", "b"), thinking_token_budget=50, temperature=1) for index in range(5)]
    for each in rows:
        each.params = each.params._replace(turn=TurnFormat("<think>", "</think>"))
    workload = Workload(AnswerLengths([tried(9, 30)]), 4096)
    workload.add(rows)
    assert workload.answer_tokens == 5 * 30


def test_workers_share_the_steady_part_and_not_the_tail():
    workload = Workload(AnswerLengths([]), 4096)
    workload.add([row(0, max_tokens=10, ignore_eos=True)])
    assert workload.seconds([Timing(10, 3)], scale=6) == pytest.approx(63)
    assert workload.seconds([Timing(10, 3), Timing(20, 4)], scale=6) == pytest.approx(44)


def test_a_small_pilot_gives_the_time_of_a_job_whose_rows_change_on_the_way(monkeypatch):
    monkeypatch.setattr(estimate, "_PILOT_REQUESTS", 256)
    rng = random.Random(0)
    documents = [rng.choices(range(4, 90), k=400) for _ in range(50)]
    questions = [(rng.choice(documents) + rng.choices(range(4, 90), k=8), 4) for _ in range(600)]
    stories = [(rng.choices(range(4, 90), k=10), rng.randint(10, 80)) for _ in range(600)]
    rows = [row(at, each[0], max_tokens=each[1], ignore_eos=True) for at, each in enumerate(questions + stories)]
    workload = Workload(AnswerLengths([]), 4096)
    workload.add(rows[:600])
    workload.add(rows[600:])
    assert len(workload.pilot) <= 256

    timed, loaded = ClockedRunner(), Loaded("nowhere", "fake", "float32", LIMITS, False)
    timing = dry_run(workload.pilot, new_engine, timed, loaded, timed.clock)
    requests = [Request(each.index, each.prompts[0], each.sampling, 0, {0: tokens_of()}) for each in rows]
    assert workload.seconds([timing], 1) == pytest.approx(ClockedRunner().run(new_engine, requests).clock(), rel=0.15)
