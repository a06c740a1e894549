"""Random jobs for the fake runner, their right answers, and what must hold of the blocks after every step."""

from collections import Counter
from itertools import pairwise

from infer.engine.core.randomness import derive
from support.engines import request
from support.fake_runner import EOS, fake_token


def expected_answer(each, sample, limits):
    """What the fake model answers to one sequence, worked out with no cache."""
    room = min(limits.context, limits.cache_tokens) - len(each.prompt)
    answer = []
    while len(answer) < min(each.sampling.max_tokens, room):
        answer.append(fake_token([*each.prompt, *answer], derive(each.key, sample), each.sampling))
        if answer[-1] in EOS and not each.sampling.ignore_eos:
            break
    return answer


def random_job(rng, limits):
    stems = [[rng.randrange(3) for _ in range(rng.randint(1, 30))] for _ in range(3)]
    requests = []
    for index in range(rng.randint(1, 25)):
        stem = rng.choice(stems)
        prompt = stem[: rng.randint(1, 40)] + [rng.randrange(3) for _ in range(rng.choice([0, 0, 1, 5, 20]))]
        settings = {"max_tokens": rng.choice([1, 2, 9, 40]), "n": rng.choice([1, 1, 2, 7])}
        each = request(index, prompt, temperature=rng.choice([0, 1]), ignore_eos=rng.random() < 0.5, **settings)
        for sample, known in each.samples.items():
            if rng.random() < 0.2:
                known.extend(expected_answer(each, sample, limits)[: rng.randint(1, 12)])
        requests.append(each)
    return requests


def assert_blocks_add_up(scheduler):
    cache = scheduler.block_manager
    sequences = list(cache.tree.leaves)
    owned = Counter(
        block for table in [s.block_table for s in sequences] + [n.kept for n in cache.kept] for block in table
    )
    assert owned == {block: count for block, count in enumerate(cache.device.ref_counts) if count}
    assert len(owned) == cache.device.used <= cache.device.size
    on_host = [block for sequence in sequences for block in sequence.host_block_table]
    assert len(on_host) == len(set(on_host)) == cache.host.used
    size = scheduler.block_manager._limits.block_size
    writable = [
        block
        for sequence in scheduler.running
        for block in sequence.block_table[sequence.num_computed_tokens // size :]
    ]
    assert len(writable) == len(set(writable))
    links = {pair for sequence in scheduler.running for pair in pairwise([None, *sequence.block_table])}
    assert len(links) == len({block for _, block in links}), "a block is shared, and the one before it is not"
