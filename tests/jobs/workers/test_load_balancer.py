"""How requests are cut into portions for workers."""

import random
from collections import Counter

from infer.engine.core.request import tokens_of
from infer.jobs.workers.load_balancer import Backlog, _in_common
from support.engines import request


def samples_of(requests):
    return [(each.request_id, sample) for each in requests for sample in each.samples]


def test_every_sample_comes_out_once_in_portions_near_the_wanted_size():
    for seed in range(200):
        rng, backlog, put, taken = random.Random(seed), Backlog(), [], []
        for turn in range(30):
            prompts = ([rng.randrange(3) for _ in range(rng.randint(1, 40))] for _ in range(rng.randrange(12)))
            new = [request(100 * turn + i, each, n=rng.choice([1, 1, 3, 50])) for i, each in enumerate(prompts)]
            backlog.add(new)
            put += samples_of(new)
            there, wanted = backlog.sequences, rng.choice([1, 2, 7, 90])
            portion = backlog.take(wanted)
            assert min(there, wanted / 2) <= len(samples_of(portion)) <= 1.5 * wanted
            assert all(each.samples for each in portion)
            if rng.random() < 0.2:
                backlog.put_back(portion)
            else:
                taken += samples_of(portion)
            assert backlog.sequences == len(put) - len(taken)
        assert Counter(taken + samples_of(backlog.take(10**6))) == Counter(put)


def test_shuffled_rows_that_share_a_prefix_come_out_in_one_portion():
    rng, backlog = random.Random(0), Backlog()
    documents = [[7] * 20 + [rng.randrange(50_000) for _ in range(200)] for _ in range(40)]
    rows = [(number, [*each, i]) for number, each in enumerate(documents) for i in range(rng.randint(3, 20))]
    rng.shuffle(rows)
    backlog.add([request(index, prompt) for index, (_, prompt) in enumerate(rows)])
    portions = []
    while backlog:
        portions.append({rows[each.request_id][0] for each in backlog.take(50)})
    assert len(portions) > 5
    assert sum(map(len, portions)) == len(documents)


def test_a_row_that_sorts_last_is_not_overtaken_for_ever():
    backlog, seen = Backlog(), []
    backlog.add([request(0, [255]), *(request(index, [1, index]) for index in range(1, 30))])
    for turn in range(1, 10):
        seen += [each.request_id for each in backlog.take(10)]
        backlog.add([request(100 * turn + i, [0, i]) for i in range(10)])
    assert 0 in seen[:45]


def test_the_common_prefix_is_counted_in_whole_tokens():
    for last in (6, 5 + 2**8, 5 + 2**16, 5 + 2**30):
        assert _in_common(tokens_of([3, 4, 5, 9]), tokens_of([3, 4, last, 9, 9])) == 2
    assert _in_common(tokens_of([3, 4]), tokens_of([3, 4, 5])) == 2
    assert _in_common(tokens_of([1]), tokens_of([2])) == 0
