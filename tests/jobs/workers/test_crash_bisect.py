"""The search for rows that crash the engine."""

import random

import pytest

from infer.jobs.workers.crash_bisect import CLEARED_AFTER, CrashBisect


def test_exactly_the_poisoned_rows_are_blamed_in_few_restarts():
    for seed in range(200):
        rng = random.Random(seed)
        left = set(range(rng.randint(1, 300)))
        poisoned = set(rng.sample(sorted(left), min(len(left), rng.randint(1, 3))))
        bisect, blamed, crashes, held, given = CrashBisect(), set(), 0, set(left), []
        while left:
            admitted = bisect.admit(held)
            held -= set(admitted)
            given += admitted
            assert given, "it has stalled"
            running = given[:64]
            if poisoned.intersection(running):
                crashes += 1
                if (row := bisect.crashed(running)) is not None:
                    blamed.add(row)
                    left.remove(row)
                held, given = set(left), []
            else:
                left.remove(row := given.pop(rng.randrange(len(running))))
                bisect.finished(row)
        assert blamed == poisoned
        assert crashes <= 9 * len(poisoned)


@pytest.mark.parametrize("poisoned", [0, 1, 20, 42, 63])
def test_long_answers_that_are_cleared_and_still_run_do_not_set_the_search_back(poisoned):
    bisect, rows = CrashBisect(), set(range(64))
    blamed = [bisect.crashed(rows)]
    while blamed[-1] is None and len(blamed) <= 12:
        running = bisect.admit(rows)
        while poisoned not in running:
            for row in running:
                bisect.wrote(row, CLEARED_AFTER)
            running += bisect.admit(rows.difference(running))
        blamed.append(bisect.crashed(running))
    assert blamed[-1] == poisoned


def test_one_crash_blames_nobody_and_a_long_answer_holds_up_nobody():
    bisect = CrashBisect()
    assert bisect.admit({0}) == [0]
    assert bisect.crashed([0]) is None
    assert bisect.admit({0, 1, 2}) == [0]
    assert bisect.admit({1, 2}) == []
    bisect.wrote(0, CLEARED_AFTER)
    assert bisect.admit({1, 2}) == [1, 2]
