"""What the waiting queue gains by seeing the whole job, counted in tokens and steps."""

import random

import pytest

from infer.engine.core.batch import RunnerOutput
from infer.engine.kv_cache.radix_tree import distinct_tokens
from support.engines import complete, request
from support.fake_runner import engine_for, engine_limits


def text(rng, length):
    return [rng.randrange(10, 90) for _ in range(length)]


def fixed(index, prompt, length, **settings):
    return request(index, prompt, max_tokens=length, ignore_eos=True, **settings)


def starting_order(runner):
    return list(dict.fromkeys(request_id for step in runner.steps for request_id in step.request_ids))


@pytest.mark.parametrize("batches", [1, 3])
def test_scattered_rows_compute_each_document_once_in_a_cache_that_holds_two(batches):
    rng = random.Random(0)
    opening = text(rng, 40)
    documents = [opening + text(rng, rng.randint(250, 300)) for _ in range(20)]
    prompts = rng.sample([[*document, 1, question, 2] for document in documents for question in range(6)], 120)
    requests = [fixed(index, prompt, rng.randint(4, 12)) for index, prompt in enumerate(prompts)]
    engine, _ = engine_for(engine_limits(cache_tokens=700, swap_tokens=4096))
    for batch in range(batches):
        for each in requests[batch::batches]:
            engine.add(each)
        engine.step()
    while engine.busy:
        engine.step()
    assert engine.scheduler.counters.computed_prompt_tokens <= 1.01 * distinct_tokens([r.prompt for r in requests])


def test_rows_that_must_give_the_same_answer_are_computed_once():
    engine, runner = engine_for(engine_limits(), overlap=False)
    settings = [
        {},
        {"n": 3},
        *[{"temperature": 1, "seed": 7}] * 2,
        *[{"temperature": 1}] * 2,
        {"repetition_penalty": 2},
    ]
    answers = complete(engine, [fixed(index, [5, 6, 7], 10, **each) for index, each in enumerate(settings)])
    assert answers[0, 0].tokens == answers[1, 2].tokens
    assert answers[2, 0].tokens == answers[3, 0].tokens != answers[4, 0].tokens != answers[5, 0].tokens
    assert sum(len(step.sampled) for step in runner.steps) == 5 * 10


def test_prefill_fills_the_steps_that_the_longest_answer_needs_anyway():
    rng = random.Random(0)
    lengths = [min(300, int(rng.lognormvariate(3.5, 0.8)) + 1) for _ in range(99)] + [300]
    engine, runner = engine_for(engine_limits(step_tokens=512))
    complete(engine, [fixed(index, text(rng, 100), length) for index, length in enumerate(lengths)])
    sizes = [len(step.chunks.tokens) for step in runner.steps]
    assert len(sizes) < 330
    assert sum(size < 10 for size in sizes) < 30


def test_a_few_quick_rows_lead_and_then_the_longest():
    rng = random.Random(0)
    engine, runner = engine_for(engine_limits(max_sequences=4))
    complete(engine, [fixed(index, [index, *text(rng, 20)], 2 + index) for index in range(40)])
    assert starting_order(runner) == [3, 2, 1, 0, *range(39, 3, -1)]


def test_a_kind_of_row_that_turns_out_long_moves_to_the_front():
    """All have the same cap. Nothing tells the two kinds apart but their instructions, and what has been seen."""
    rng = random.Random(0)
    engine, runner = engine_for(engine_limits(max_sequences=4, step_tokens=512), overlap=False)
    instructions, sample = [text(rng, 40) for _ in range(6)], runner.sample

    def scripted(metadata):
        sample(metadata)
        rows = zip(metadata.outputs, runner.steps[-1].request_ids, strict=True)
        tokens = [0 if len(output) == (60 if request_id % 6 == 1 else 3) else 50 for output, request_id in rows]
        return lambda: RunnerOutput(tokens)

    runner.sample = scripted
    rows = [request(index, instructions[index % 6] + text(rng, 9)) for index in range(120)]
    complete(engine, rows[:12])
    runner.steps.clear()
    complete(engine, rows[12:])
    # While the long kind's instructions are computed, three other rows take the free places.
    assert [index % 6 for index in starting_order(runner)[:21]].count(1) == 18


def test_no_row_waits_for_ever_behind_a_stream_of_longer_ones():
    rng = random.Random(0)
    engine, _ = engine_for(engine_limits(max_sequences=2))
    shared = text(rng, 40)
    complete(engine, [fixed(-1, [1], 1)])
    engine.add(fixed(0, [2], 1))
    for index in range(1, 400):
        engine.add(fixed(index, shared + text(rng, 5), 9))
        while len(engine.scheduler.waiting) > 20:
            if any(completion.request_id == 0 for completion in engine.step()):
                assert index > 20, "the longer ones should have gone first for a while"
                return
    pytest.fail("the short row never ran")


def test_a_tight_cache_with_no_swap_space_does_not_thrash():
    rng = random.Random(0)
    requests = [fixed(index, text(rng, 60), rng.randint(100, 200)) for index in range(60)]
    engine, runner = engine_for(engine_limits(cache_tokens=2000))
    complete(engine, requests)
    needed = sum(len(each.prompt) + each.sampling.max_tokens - 1 for each in requests)
    assert sum(len(step.chunks.tokens) for step in runner.steps) < 1.15 * needed


def test_a_few_long_answers_do_not_wait_for_a_large_group_of_short_ones():
    rng = random.Random(0)
    tasks = [text(rng, 100), text(rng, 100)]
    requests = [fixed(index, tasks[0] + text(rng, 20), 4) for index in range(600)]
    requests += [fixed(600 + index, tasks[1] * (index % 2) + text(rng, 20), 300) for index in range(4)]
    engine, runner = engine_for(engine_limits())
    complete(engine, requests)
    assert len(runner.steps) < 330


def test_prompts_that_are_prefixes_of_one_another_take_one_pass():
    conversation = text(random.Random(0), 800)
    engine, runner = engine_for(engine_limits())
    complete(engine, [fixed(index, conversation[: 4 * index + 4], 1) for index in range(200)])
    assert len(runner.steps) < 15
    assert engine.scheduler.counters.computed_prompt_tokens < 820


def test_short_passages_that_are_most_of_their_prompts_are_computed_once_in_a_small_cache():
    rng = random.Random(0)
    passages = [text(rng, 20) for _ in range(100)]
    requests = [fixed(index, rng.choice(passages) + text(rng, 5), 2) for index in range(1000)]
    engine, _ = engine_for(engine_limits(cache_tokens=2000))
    complete(engine, requests)
    assert engine.scheduler.counters.computed_prompt_tokens < 1.05 * distinct_tokens([r.prompt for r in requests])


def test_more_samples_than_can_run_at_once_still_share_their_logits():
    engine, runner = engine_for(engine_limits(), overlap=False)
    complete(engine, [fixed(0, range(50), 1, n=640, temperature=1)])
    assert (len(runner.steps), engine.scheduler.counters.computed_prompt_tokens) == (10, 59)
