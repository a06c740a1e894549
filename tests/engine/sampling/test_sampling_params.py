"""Each sampling setting does what it says, row by row in one batch."""

import random
from collections import Counter

import pytest
import torch

from infer.engine.core.randomness import derive, row_key
from support import oracle
from support.engines import complete, make_engine, request
from support.models import VOCABULARY

PROMPT = [40, 41, 42, 40, 7]


def answer(completions, index, sample=0):
    return list(completions[index, sample].tokens)


@pytest.mark.parametrize("overlap", [False, True])
def test_penalties_and_biases_follow_their_definitions(tiny, overlap):
    settings = [
        {},
        {"repetition_penalty": 1.7},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 0.9, "presence_penalty": 0.2},
        {"logit_bias": ((9, 4.0), (77, -100.0)), "repetition_penalty": 0.6, "frequency_penalty": 2.0},
    ]
    requests = [request(index, PROMPT, max_tokens=60, **each) for index, each in enumerate(settings)]
    completions = complete(make_engine(tiny, overlap=overlap), requests)
    assert len({tuple(answer(completions, index)) for index in range(5)}) == 5
    for each in requests:
        tokens, sampling = answer(completions, each.request_id), each.sampling
        for position, row in enumerate(oracle.logits_along(tiny, PROMPT, tokens).tolist()):
            for token, bias in sampling.logit_bias:
                row[token] += bias
            for token in {*PROMPT, *tokens[:position]}:
                row[token] *= sampling.repetition_penalty ** (-1 if row[token] > 0 else 1)
            for token, uses in Counter(tokens[:position]).items():
                row[token] -= sampling.presence_penalty + uses * sampling.frequency_penalty
            assert row[tokens[position]] > max(row) - oracle.TOLERANCE
    assert answer(completions, 1) == oracle.generate(
        tiny, PROMPT, max_new_tokens=60, repetition_penalty=1.7, eos_token_id=[-1], pad_token_id=0
    )


def test_first_tokens_follow_the_models_distribution(tiny):
    samples = 8000
    completions = complete(make_engine(tiny), [request(0, PROMPT, n=samples, max_tokens=1, temperature=1.5, top_k=20)])
    top = (oracle.logits_along(tiny, PROMPT, [0])[0].double() / 1.5).topk(20)
    counts = Counter(completion.tokens[0] for completion in completions.values())
    assert set(counts) == set(top.indices.tolist())
    expected, seen = top.values.softmax(0) * samples, torch.tensor([counts[token] for token in top.indices.tolist()])
    assert ((seen - expected) ** 2 / expected).sum() < 43.8  # chi-square, 19 degrees of freedom, p = 0.001


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_cut_is_greedy(tiny, setting):
    completions = complete(make_engine(tiny), [request(0, PROMPT, max_tokens=20, temperature=5.0, **setting)])
    oracle.assert_greedy(tiny, PROMPT, answer(completions, 0))


def test_min_tokens_masks_the_stop_tokens_until_it_is_met(tiny):
    eager = {"logit_bias": ((9, 100.0), (10, 90.0)), "stop_token_ids": (10,), "max_tokens": 20}
    requests = [
        request(0, PROMPT, **eager),
        request(1, PROMPT, min_tokens=5, **eager),
        request(2, PROMPT, ignore_eos=True, **eager | {"logit_bias": ((9, 100.0),)}),
    ]
    completions = complete(make_engine(tiny, eos=[9], overlap=True), requests)
    assert answer(completions, 0) == [9]
    assert [token in (9, 10) for token in answer(completions, 1)] == [False] * 5 + [True]
    assert answer(completions, 2) == [9] * 20


def test_the_kernels_sample_the_same_tokens(tiny):
    requests = [request(index, PROMPT, max_tokens=12, temperature=1.0, top_p=0.9, n=3) for index in range(4)]
    on_cpu, on_reference = (complete(make_engine(tiny, kernels=name), requests) for name in ("cpu", "reference"))
    assert on_cpu == on_reference
    assert len({tuple(completion.tokens) for completion in on_cpu.values()}) == 12


def test_a_rows_own_seed_replaces_the_jobs_seed_and_its_index():
    assert row_key(1, 5, 42) == row_key(2, 9, 42) != row_key(1, 5, 43)
    keys = {
        derive(derive(row_key(seed, index, None), sample), at)
        for seed in range(8)
        for index in range(8)
        for sample in range(8)
        for at in range(8)
    }
    assert len(keys) == 8**4


def test_a_resumed_answer_goes_on_as_it_would_have(tiny):
    rng = random.Random(0)
    settings = {"max_tokens": 40, "temperature": 1.0, "n": 4, "frequency_penalty": 0.5}
    prompt = [rng.randrange(VOCABULARY) for _ in range(30)]
    whole = complete(make_engine(tiny), [request(3, prompt, **settings)])
    known = {sample: answer(whole, 3, sample)[:length] for sample, length in enumerate([0, 1, 25, 40])}
    assert complete(make_engine(tiny), [request(3, prompt, known=known, **settings)]) == whole
