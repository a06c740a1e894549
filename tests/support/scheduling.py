"""Random jobs for the fake runner, their right answers, and what must hold of the blocks after every step."""

from collections import Counter
from itertools import pairwise

from infer.engine.core.cache_groups import FullAttention
from infer.engine.core.randomness import derive
from support.engines import request
from support.fake_runner import EOS, fake_token


def expected_answer(each, sample, limits):
    """What the fake model answers to one sequence, worked out with no cache."""
    room = min(limits.context, limits.longest_row) - len(each.prompt)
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
    owners = [sequence.blocks for sequence in sequences] + [node.kept for node in cache.prefixes.kept]
    owned = Counter(block for blocks in owners for block in blocks.held())
    assert owned == {block: count for block, count in enumerate(cache.device.ref_counts) if count}
    assert len(owned) == cache.device.used <= cache.device.size
    on_host = [block for sequence in sequences for block in sequence.host_blocks]
    assert len(on_host) == len(set(on_host)) == cache.host.used
    writable = []
    for number, group in enumerate(cache._groups):
        tables = {sequence: sequence.blocks.tables[number] for sequence in scheduler.running}
        writable += (block for s, table in tables.items() for block in table[group.whole(s.num_computed_tokens) :])
        if type(group) is FullAttention:
            links = {pair for table in tables.values() for pair in pairwise([None, *table])}
            assert len(links) == len({block for _, block in links}), "a block is shared, and the one before it is not"
    assert len(writable) == len(set(writable))
