"""Logprobs are the model's own, whatever the settings, and they go with their tokens."""

import pytest

from infer.engine.core.scores import Scores
from support import oracle
from support.engines import complete, make_engine, request
from support.models import scripted_model

PROMPT = [40, 41, 42, 40, 7]


@pytest.mark.parametrize("overlap", [False, True])
def test_logprobs_are_transformers_before_temperature_and_penalties(tiny, overlap):
    settings = [
        {"logprobs": 0},
        {},
        {"logprobs": 20, "temperature": 1.5, "n": 3, "frequency_penalty": 1.0, "logit_bias": ((9, 5.0),)},
        {"logprobs": 2, "temperature": 1.0, "stop_token_ids": tuple(range(160))},
        {"logprobs": 0},  # a duplicate
    ]
    requests = [request(index, PROMPT, max_tokens=12, **each) for index, each in enumerate(settings)]
    completions = complete(make_engine(tiny, overlap=overlap), requests)
    assert completions.pop((1, 0)).scores is None
    assert completions[3, 0].finish_reason == "stop"
    for (index, _), completion in completions.items():
        expected = oracle.logits_along(tiny, PROMPT, list(completion.tokens)).log_softmax(dim=1)
        for token, score, row in zip(completion.tokens, completion.scores, expected, strict=True):
            top = row.topk(settings[index]["logprobs"])
            assert score.logprob == pytest.approx(float(row[token]), abs=1e-3)
            assert [token for token, _ in score.top] == top.indices.tolist()
            assert [logprob for _, logprob in score.top] == pytest.approx(top.values.tolist(), abs=1e-3)


def test_among_equals_the_greedy_token_leads(tmp_path):
    model = scripted_model(tmp_path, {})  # all but one of its logits are equal
    (score,) = complete(make_engine(model), [request(0, PROMPT, max_tokens=1, logprobs=20)])[0, 0].scores
    tied = [token for token, _ in score.top[1:]]
    assert len({logprob for _, logprob in score.top[1:]}) == 1
    assert tied == sorted(tied)


def test_a_half_written_answer_goes_on_and_brings_the_scores_that_were_not_reported(tiny):
    asked = request(0, PROMPT, max_tokens=12, logprobs=3, temperature=1.0)
    engine = make_engine(tiny, overlap=True)
    engine.add(asked)
    tokens, scores = asked.samples[0][:], []
    while len(tokens) < 5:
        report = engine.full_report(engine.step())
        tokens.extend(token for _, _, new in report.new_tokens for token in new)
        scores += [score for _, _, new in report.new_scores for score in new]
    assert len(scores) == 5

    again = make_engine(tiny)
    resumed = complete(again, [asked._replace(samples={0: tokens})])[0, 0]
    whole = resumed._replace(scores=Scores.of([*scores, *resumed.scores]))
    assert whole == complete(make_engine(tiny), [asked])[0, 0]
    assert again.scheduler.counters.drawn_tokens == 12 - 5


def test_a_duplicate_of_a_half_written_answer_gets_all_its_scores(tiny):
    asked = request(0, PROMPT, max_tokens=6, logprobs=2)
    whole = complete(make_engine(tiny), [asked])[0, 0]
    resumed = asked._replace(request_id=1, samples={0: whole.tokens[:3]})
    completions = complete(make_engine(tiny), [resumed, asked])
    assert (completions[0, 0], completions[1, 0].scores) == (whole, whole.scores[3:])
