"""The search for rows that crash the engine."""

import random

import pytest

from infer.jobs.workers.crash_bisect import CLEARED_AFTER, CrashBisect


def test_exactly_the_poisoned_rows_are_blamed_in_few_restarts():
    for seed in range(200):
        rng = random.Random(seed)
        left = set(range(rng.randint(1, 300)))
        poisoned = set(rng.sample(sorted(left), min(len(left), rng.randint(1, 3))))
        trials, blamed, crashes, held, given = CrashBisect(), set(), 0, set(left), []
        while left:
            admitted = trials.admit(held)
            held -= set(admitted)
            given += admitted
            assert given, "it has stalled"
            running = given[:64]
            if poisoned.intersection(running):
                crashes += 1
                if (row := trials.crashed(running)) is not None:
                    blamed.add(row)
                    left.remove(row)
                held, given = set(left), []
            else:
                left.remove(row := given.pop(rng.randrange(len(running))))
                trials.finished(row)
        assert blamed == poisoned
        assert crashes <= 9 * len(poisoned)


@pytest.mark.parametrize("poisoned", [0, 1, 20, 42, 63])
def test_long_answers_that_are_cleared_and_still_run_do_not_set_the_search_back(poisoned):
    trials, rows = CrashBisect(), set(range(64))
    blamed = [trials.crashed(rows)]
    while blamed[-1] is None and len(blamed) <= 12:
        running = trials.admit(rows)
        while poisoned not in running:
            for row in running:
                trials.wrote(row, CLEARED_AFTER)
            running += trials.admit(rows.difference(running))
        blamed.append(trials.crashed(running))
    assert blamed[-1] == poisoned


def test_one_crash_blames_nobody_and_a_long_answer_holds_up_nobody():
    trials = CrashBisect()
    assert trials.admit({0}) == [0]
    assert trials.crashed([0]) is None
    assert trials.admit({0, 1, 2}) == [0]
    assert trials.admit({1, 2}) == []
    trials.wrote(0, CLEARED_AFTER)
    assert trials.admit({1, 2}) == [1, 2]
