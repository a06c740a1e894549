"""Full attention, windows and recurrent states in one pool, under a runner that checks all that it would read."""

import random
from collections import Counter

import pytest

from infer.engine.core.cache_groups import NO_BLOCKS, FullAttention, RecurrentState, SlidingWindow
from infer.engine.core.request import tokens_of
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixTree, distinct_tokens
from infer.engine.scheduler.policy import Lineages, Waiting, in_order
from support.engines import complete, request
from support.fake_runner import engine_limits
from support.groups_runner import engine_with_groups
from support.scheduling import assert_blocks_add_up, expected_answer, random_job

# Every model has some attention. Full attention alone is in the scheduler's own tests too.
MIXES = [
    " ".join(filter(None, (full, windows, state)))
    for full in ("full", "")
    for windows in ("", "window", "window window")
    for state in ("", "state")
    if full or windows
]
HYBRID, WINDOWED = (FullAttention(48), RecurrentState(3)), (SlidingWindow(16, 32), FullAttention(64))


def random_groups(rng, mix):
    kinds = {
        "full": lambda: FullAttention(rng.choice([1, 4, 12])),
        "window": lambda: SlidingWindow(rng.choice([1, 4, 8]), rng.choice([2, 5, 9, 24, 300])),
        "state": lambda: RecurrentState(rng.choice([1, 3])),
    }
    return tuple(kinds[kind]() for kind in mix.split())


def drive(seed, mix):
    rng = random.Random(seed)
    limits = engine_limits(
        context=rng.choice([48, 200]),
        cache_tokens=rng.choice([rng.randint(2, 40), rng.randint(20, 60), rng.randint(50, 120), 1000]),
        swap_tokens=rng.choice([0, 24, 1000]),
        block_size=rng.choice([1, 4, 16]),
        max_sequences=rng.choice([1, 3, 64]),
        step_tokens=rng.choice([3, 37, 512]),
        cheap_step_tokens=rng.choice([1, 16]),
        groups=random_groups(rng, mix),
        cache_states=rng.choice([1, 2, 16]),
        warm_prompts=[0, 0, 0, 2, 16][seed % 5],
    )
    fits = rng.choice([10_000, 10_000, 10_000, 6])
    engine, runner = engine_with_groups(limits, seed % 4 > 0, out_of_memory=lambda step: len(step.chunks.tokens) > fits)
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
    answers = {(c.request_id, c.sample): list(c.tokens) for c in completions}
    left = [(r, n) for r in requests for n in r.samples if (r.request_id, n) not in withdrawn]
    assert answers == {(r.request_id, n): expected_answer(r, n, limits) for r, n in left}
    if limits.warm_prompts:
        assert cache.prefixes.free_unwanted(cache.device.size)
    assert cache.device.used == cache.host.used == 0
    counters, full = engine.scheduler.counters, sum(c.stop_reason == "kv_cache" for c in completions)
    return runner.seen + Counter(recomputes=counters.recomputes, shrinks=counters.shrinks, filled_the_cache=full)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 220), marks=pytest.mark.slow)], ids=str)
def test_random_jobs_read_only_their_own_tokens_and_never_stall(seeds, mix):
    seen = Counter()
    for seed in seeds:
        try:
            seen += drive(seed, mix)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    expected = {"swap_outs", "swap_ins", "copies", "recomputes", "shrinks"}
    expected |= {"filled_the_cache"} if "full" in mix else set()
    expected |= {"snapshots", "repeats"} if "state" in mix else set()
    assert seen.keys() >= expected | ({"slid"} if "window" in mix else set())


@pytest.mark.parametrize("mix", MIXES)
def test_a_cache_of_one_sequence_runs_several_of_its_full_length(mix):
    for seed in range(6):
        rng = random.Random(seed)
        groups = random_groups(rng, mix)
        limits = engine_limits(context=90, cache_tokens=rng.randint(26, 40), swap_tokens=seed % 2 * 500, groups=groups)
        length, engine = min(90, limits.longest_row), engine_with_groups(limits)[0]
        assert length >= limits.cache_tokens
        stem = rng.choices(range(5, 90), k=length - 9)
        requests = [request(i, [*stem, i], n=2, temperature=1, max_tokens=99, ignore_eos=True) for i in range(3)]
        for (index, sample), completion in complete(engine, requests).items():
            assert list(completion.tokens) == expected_answer(requests[index], sample, limits)
            assert len(completion.tokens) == 8


def test_a_window_gives_its_blocks_to_the_other_groups_so_a_row_can_be_longer_than_the_cache():
    limits = engine_limits(cache_tokens=256, groups=WINDOWED)
    assert limits.longest_row == (256 // 16 + 256 // 64 - 3) * 64  # the window needs 3 of the 20 blocks
    engine, _ = engine_with_groups(limits)
    prompts = [[9] * (limits.longest_row - 5), [9] * limits.longest_row]
    done = complete(engine, [request(i, prompt, ignore_eos=True, stop_loops=False) for i, prompt in enumerate(prompts)])
    assert (len(done[0, 0].tokens), done[0, 0].stop_reason) == (5, "kv_cache")
    assert done[1, 0].error.code == "kv_cache_too_small"


def test_the_groups_share_memory_by_need():
    """The same cache runs many short rows, whose memory is mostly states, or one row that is nearly all attention."""
    limits = engine_limits(cache_tokens=960, cache_states=4, groups=HYBRID, step_tokens=512, cheap_step_tokens=512)
    engine, runner = engine_with_groups(limits)
    complete(engine, [request(i, [i, 7], max_tokens=9, ignore_eos=True) for i in range(20)])
    assert max(len(step.sampled) for step in runner.steps) == limits.device_blocks // 4 == 9
    assert len(complete(engine, [request(0, [9] * 1380, max_tokens=9, ignore_eos=True)])[0, 0].tokens) == 9


def prompts_on_documents(documents, questions):
    rng = random.Random(0)
    system = rng.choices(range(5, 90), k=50)
    texts = [[*system, number, *rng.choices(range(5, 90), k=100)] for number in range(documents)]
    return [[*text, number, *rng.choices(range(5, 90), k=20)] for number in range(questions) for text in texts]


@pytest.mark.parametrize("groups", [HYBRID, WINDOWED])
def test_prefixes_and_the_prompts_of_samples_are_computed_once(groups):
    prompts = prompts_on_documents(documents=30, questions=4)
    engine, _ = engine_with_groups(engine_limits(max_sequences=32, groups=groups, cache_states=40))
    complete(engine, [request(i, prompt, max_tokens=9, n=3, temperature=1) for i, prompt in enumerate(prompts)])
    repeated = engine.scheduler.counters.computed_prompt_tokens - distinct_tokens(list(map(tokens_of, prompts)))
    assert repeated <= 2 * len(prompts)  # a sample that starts late computes its prompt's last token again


@pytest.mark.parametrize("groups", [HYBRID, (SlidingWindow(4, 8),)])
def test_a_prefix_that_proves_to_be_shared_only_later_is_computed_once_more(groups):
    first, *others = prompts_on_documents(documents=1, questions=20)
    engine, _ = engine_with_groups(engine_limits(groups=groups, step_tokens=2048, cheap_step_tokens=2048))
    engine.add(request(0, first, max_tokens=200, ignore_eos=True, stop_loops=False))
    for _ in range(5):
        engine.step()
    for index, prompt in enumerate(others, 1):
        engine.add(request(index, prompt, max_tokens=5))
    while engine.busy:
        engine.step()
    assert engine.scheduler.counters.computed_prompt_tokens == 2 * 151 + 20 * 21


@pytest.mark.parametrize(("groups", "cache", "most_again"), [(HYBRID, 480, 0.15), ((SlidingWindow(4, 48),), 600, 0)])
def test_a_prompt_waits_until_there_is_room_to_keep_all_its_shared_prefixes(groups, cache, most_again):
    rng = random.Random(0)
    texts = [[5 + number, *rng.choices(range(5, 90), k=200)] for number in range(6)]
    turns = [text[:end] for text in texts for end in range(40, 201, 40)]
    engine, _ = engine_with_groups(engine_limits(step_tokens=512, groups=groups, cache_tokens=cache, cache_states=16))
    complete(engine, [request(i, prompt, max_tokens=12, ignore_eos=True) for i, prompt in enumerate(turns)])
    assert engine.scheduler.counters.computed_prompt_tokens <= 6 * 200 * (1 + most_again)


def test_a_group_goes_first_if_any_of_its_prefixes_is_kept_though_a_shorter_one_is_not():
    limits, tree = engine_limits(), RadixTree()
    prompts = [[7] * 40, [7] * 80, [7] * 90, [8] * 100, [8] * 110]
    sequences = [Sequence(request(i, prompt), 0, limits, frozenset()) for i, prompt in enumerate(prompts)]
    for sequence in sequences:
        tree.insert(sequence)
    tree.leaves[sequences[1]].kept = NO_BLOCKS
    lineages = Lineages(tree.roots.values())
    waiting = [Waiting(each, at, 1, lineages.of(tree.leaves[each])[0]) for at, each in enumerate(sequences)]
    assert [each.arrival for each in in_order(waiting, 0, set(), set())] == [2, 1, 0, 4, 3]


def test_a_long_prompt_that_runs_alone_does_not_crawl_between_kept_windows():
    document = random.Random(0).choices(range(5, 90), k=1500)
    prompts = [document, *([*document[:end], 4] for end in range(50, 600, 50))]
    limits = engine_limits(cache_tokens=300, groups=(SlidingWindow(4, 32),), step_tokens=256, cheap_step_tokens=128)
    engine, _ = engine_with_groups(limits)
    complete(engine, [request(i, prompt, max_tokens=1) for i, prompt in enumerate(prompts)])
    counters = engine.scheduler.counters
    assert counters.computed_prompt_tokens / counters.steps > 100
