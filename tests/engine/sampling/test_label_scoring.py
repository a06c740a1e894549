"""Prompts' logprobs and labels' probabilities are transformers', and cost each distinct prefix once."""

import functools
import math
import random

import pytest
import torch

from infer.engine.core.request import tokens_of
from infer.engine.kv_cache.radix_tree import distinct_tokens
from support import gpus, oracle
from support.engines import complete, make_engine, request
from support.fake_runner import engine_for, engine_limits
from support.models import TOKENIZER, VOCABULARY, scripted_model, token

PROMPT = [40, 41, 42, 40, 7] * 5


def family_of_prompts(seed):
    """They part at all kinds of places, and some begin others or equal them."""
    rng = random.Random(seed)
    stem = rng.choices(range(VOCABULARY), k=70)
    cuts = [1, 15, 16, 17, 32, 33, 70, 70, 70, 70]
    return [stem[:cut] + rng.choices(range(VOCABULARY), k=rng.choice([0, 0, 1, 20])) for cut in rng.sample(cuts, 10)]


def assert_scores_agree(model, prompt, scores, top):
    assert len(scores) == len(prompt) - 1
    expected = oracle.logits_along(model, prompt[:1], prompt[1:]).log_softmax(dim=1) if scores else []
    for own, score, row in zip(prompt[1:], scores, expected, strict=True):
        assert score.logprob == pytest.approx(float(row[own]), abs=1e-3)
        assert (row > row[own] + 1e-3).sum() < score.rank <= (row > row[own] - 1e-3).sum()
        assert [logprob for _, logprob in score.top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)
        assert [float(row[each]) for each, _ in score.top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)


def test_prompt_logprobs_are_transformers_and_a_shared_prefix_is_computed_once(tiny):
    prompts, engine = family_of_prompts(0), make_engine(tiny)
    requests = [request(n, prompt, prompt_logprobs=3, max_tokens=n % 2 * 4) for n, prompt in enumerate(prompts)]
    completions = complete(engine, requests)
    for n, prompt in enumerate(prompts):
        assert_scores_agree(tiny, prompt, completions[n, 0].prompt_scores, 3)
        assert len(completions[n, 0].tokens) == n % 2 * 4
    distinct = distinct_tokens([each.prompt for each in requests])
    assert distinct <= engine.scheduler.counters.computed_prompt_tokens <= distinct + 2 * len(prompts)


@pytest.mark.parametrize("seed", range(6))
def test_a_prompts_scores_are_the_same_to_the_bit_in_any_company(tiny, seed):
    rng = random.Random(seed)
    requests = [
        request(
            n, prompt, prompt_logprobs=rng.choice([None, 2, 2, 2, 0]), max_tokens=rng.choice([0, 1, 30]), n=1 + n % 2
        )
        for n, prompt in enumerate(family_of_prompts(seed) * 2)
    ]
    limits = {"kv_cache_tokens": rng.choice([128, 1000]), "swap_space": seed % 2 * 0.1, "overlap": seed % 3 > 0}
    crowded = make_engine(tiny, **limits, max_num_batched_tokens=rng.choice([7, 64]), max_num_seqs=rng.choice([3, 32]))
    together, unsent = [], list(requests)
    while unsent or crowded.busy:
        while unsent and rng.random() < 0.6:
            crowded.add(unsent.pop())
        together += crowded.step()
    lone = make_engine(tiny)
    for each in requests:
        alone, own = complete(lone, [each]).values(), [c for c in together if c.request_id == each.request_id]
        assert [c.prompt_scores for c in own] == [c.prompt_scores for c in alone]
        assert {c.sample: c.tokens for c in own} == {c.sample: c.tokens for c in alone}
        assert (own[0].prompt_scores is None) == (each.sampling.prompt_logprobs is None)


def test_a_prompt_that_fills_the_context_is_scored_a_few_rows_of_logits_at_a_time(tiny, monkeypatch):
    engine = make_engine(tiny, context=700, max_num_batched_tokens=700, max_num_seqs=512)
    head, sizes = engine.runner.through_head, []
    monkeypatch.setattr(engine.runner, "through_head", lambda hidden: sizes.append(len(hidden)) or head(hidden))
    prompt = random.Random(0).choices(range(VOCABULARY), k=700)
    completion = complete(engine, [request(0, prompt, prompt_logprobs=0, max_tokens=0)])[0, 0]
    assert (completion.text, completion.error, max(sizes)) == ("", None, 256)
    assert_scores_agree(tiny, prompt, completion.prompt_scores, 0)


def test_an_answer_that_was_saved_whole_still_gets_its_prompts_scores(tiny):
    asked = request(0, PROMPT, prompt_logprobs=1, max_tokens=3)
    whole = complete(make_engine(tiny), [asked])
    assert complete(make_engine(tiny), [asked._replace(samples={0: whole[0, 0].tokens})]) == whole


def spellings(label):
    word = label.strip()
    return [space + first + word[1:] for space in ("", " ") for first in (word[0].lower(), word[0].upper())]


def begins_with(model, prompt, label):
    tokens = TOKENIZER.encode(label, add_special_tokens=False).ids
    logprobs = oracle.logits_along(model, prompt, tokens).double().log_softmax(dim=1)
    return float(logprobs[range(len(tokens)), tokens].sum().exp())


@pytest.mark.parametrize("options", [{}, {"overlap": True, "max_num_batched_tokens": 4, "max_num_seqs": 2}], ids=str)
def test_a_label_has_the_probability_of_beginning_the_answer_and_of_no_longer_label_doing_so(tiny, options):
    longer = {"a": ["ab", "axy"], "ab": ["abcd"], "abcd": [], "axy": [], " no": [], "STOP": [], "é": []}
    engine = make_engine(tiny, **options)
    asked = [request(n, [*PROMPT, n], labels=tuple(longer), logprobs=2, temperature=2.0) for n in range(2)]
    for (n, _), completion in complete(engine, asked).items():
        chance = functools.cache(functools.partial(begins_with, tiny, [*PROMPT, n]))
        totals = {label: sum(map(chance, spellings(label))) for label in longer}
        expected = [math.log(totals[label] - sum(map(totals.get, longer[label]))) for label in longer]
        assert completion.label_scores.logprobs == pytest.approx(expected, abs=1e-3)
        assert completion.text == max(zip(expected, longer, strict=True))[1]
        assert (written := TOKENIZER.decode(completion.tokens)) in spellings(completion.text)
        assert sum(score.logprob for score in completion.scores) == pytest.approx(math.log(chance(written)), abs=1e-3)
    if not options:
        paths = [TOKENIZER.encode(each, add_special_tokens=False).ids for label in longer for each in spellings(label)]
        forks = len({tuple(path[:at]) for path in paths for at in range(1, len(path))})
        assert engine.scheduler.counters.computed_prompt_tokens == len(PROMPT) + 2 * (1 + forks)


def test_labels_that_differ_only_as_spellings_do_are_taken_as_typed(tiny):
    labels = ("x", "X", " y", "y", "z")
    scores = complete(make_engine(tiny), [request(0, PROMPT, labels=labels)])[0, 0].label_scores.logprobs
    counted = [*([label] for label in labels[:-1]), spellings("z")]
    expected = [math.log(sum(begins_with(tiny, PROMPT, each) for each in texts)) for texts in counted]
    assert scores == pytest.approx(expected, abs=1e-3)


def test_of_many_labels_only_the_spellings_that_matter_cost_anything(tmp_path):
    engine = make_engine(scripted_model(tmp_path, {"?": "H", "H": "a", "a": "m"}))
    labels = ("ham", *(f"{letter}123" for letter in "bcdfgijk"))
    completion = complete(engine, [request(0, [*PROMPT, token("?")], labels=labels)])[0, 0]
    assert (completion.text, TOKENIZER.decode(completion.tokens)) == ("ham", "Ham")
    assert completion.label_scores.logprobs[0] == pytest.approx(0, abs=1e-3)
    as_typed = sum(len(label) - 1 for label in labels)
    assert engine.scheduler.counters.computed_prompt_tokens == len(PROMPT) + 1 + as_typed + len("Ha")


def test_a_label_that_is_all_but_certain_to_go_on_loses_to_the_longer_one(tmp_path):
    model = scripted_model(tmp_path, {"?": "1", "1": "0"})
    completion = complete(make_engine(model), [request(0, [token("?")], labels=("1", "10", "2"))])[0, 0]
    after = oracle.logits_along(model, [token("?"), token("1")], [0])[0].double().log_softmax(dim=0)
    after[token("0")] = -torch.inf
    assert completion.text == "10"
    assert completion.label_scores.logprobs[0] == pytest.approx(float(after.logsumexp(dim=0)), abs=1e-3)


def test_labels_of_one_token_take_the_steps_and_the_tokens_of_one_sampled_token(tiny):
    counters = []
    for settings in ({"labels": ("a", "A", "b", "B")}, {"max_tokens": 1}):
        engine = make_engine(tiny)
        complete(engine, [request(n, [*PROMPT, n], **settings) for n in range(20)])
        counters.append(engine.scheduler.counters)
    assert counters[0] == counters[1]


def questions(rng, count, tokens):
    return [
        request(n, [n, *PROMPT], labels=tuple("abcd"), label_scoring="likelihood")._replace(
            continuations=tuple(tuple(rng.choices(range(VOCABULARY), k=tokens)) for _ in range(4))
        )
        for n in range(count)
    ]


def test_long_labels_fill_their_steps(tiny):
    engine = make_engine(tiny, max_num_batched_tokens=256, max_num_seqs=256)
    complete(engine, questions(random.Random(0), 16, 30))
    assert engine.scheduler.counters.computed_prompt_tokens / engine.scheduler.counters.steps > 160


@pytest.mark.parametrize("overlap", [False, True])
def test_long_labels_are_computed_once_where_a_step_has_more_tokens_than_sequences(overlap):
    """As on a GPU."""
    engine, _ = engine_for(engine_limits(max_sequences=64, step_tokens=1024, cheap_step_tokens=256), overlap=overlap)
    complete(engine, requests := questions(random.Random(0), 8, 30))
    prompts = [each.prompt + tokens_of(path[:-1]) for each in requests for path in each.continuations]
    assert engine.scheduler.counters.computed_prompt_tokens < 1.05 * distinct_tokens(prompts)


def test_labels_fail_as_a_row_where_sampling_would(tmp_path):
    engine = make_engine(scripted_model(tmp_path, {}, poisoned=["x"]), kv_cache_tokens=32)
    asked = [([5], ("xy", "z")), ([5] * 32, ("a", "bc")), ([5] * 31, ("a", "bc"))]
    completions = complete(engine, [request(n, prompt, labels=labels) for n, (prompt, labels) in enumerate(asked)])
    errors = [each.error and each.error.code for _, each in sorted(completions.items())]
    assert errors == ["nan_logits", "kv_cache_too_small", None]


@pytest.mark.parametrize("settings", [{"labels": ("abc", "xy")}, {"prompt_logprobs": 0, "n": 2}], ids=str)
def test_a_request_that_is_scored_is_given_up_whole(tiny, settings):
    engine, asked = make_engine(tiny, max_num_batched_tokens=8), request(7, PROMPT, max_tokens=3, **settings)
    engine.add(asked)
    engine.step()
    given = [
        name for sequence in list(engine.scheduler.block_manager.tree.leaves) for name in engine.withdraw(sequence)
    ]
    assert (given, engine.busy) == ([(7, sample) for sample in asked.samples], False)
    assert complete(engine, [asked]) == complete(make_engine(tiny), [asked])


def test_a_gpu_scores_and_masks_as_a_cpu_does_and_never_waits(gpu, tiny):
    settings = [{"labels": ("a", "ab", "c")}, {"prompt_logprobs": 2}, {"regex": "[a-f]xyz[0-9]", "temperature": 1.0}]
    requests = [request(n, tokens_of([5, 6, 7 + n] * 2), max_tokens=5, **each) for n, each in enumerate(settings)]
    limits = {"max_num_batched_tokens": 8, "max_num_seqs": 4, "enforce_eager": True}
    engine = make_engine(tiny, device="auto", kernels="triton", overlap=True, **limits)
    with gpu.forbidding_syncs():
        ours = complete(engine, requests)
    with gpus.on_the_host():
        theirs = complete(make_engine(tiny, kernels="cpu"), requests)
        assert_scores_agree(tiny, list(requests[1].prompt), ours[1, 0].prompt_scores, 2)
    assert {name: each.text for name, each in ours.items()} == {name: each.text for name, each in theirs.items()}
    assert ours[0, 0].label_scores.logprobs == pytest.approx(theirs[0, 0].label_scores.logprobs, abs=1e-4)
