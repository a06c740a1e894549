"""Thinking goes to `reasoning`, whoever opens it, and stop strings and schemas hold for the answer alone."""

import json

import pytest

from support.openai import body_of, chat, completions, responses, validated
from support.talkers import OPENS_THINKING, answers, talker

THINKS = ["<think>", "\n", "Hmm", " wait!", " so", "</think>", "\n\n", "Four", " it is!", " Truly"]
ENDLESS = [["<|assistant|>", "<think>", "\n", "Hmm", "Hmm"], ["</think>", "\n\n", "Four"]]
SCHEMA = {"type": "object", "properties": {"sum": {"enum": [4]}}, "required": ["sum"]}
ASKED = {"prompt": "2+2?"}


def parts(record):
    return record["reasoning"], record["text"], record["finish_reason"]


@pytest.fixture(params=["model", "model, in control tokens", "template", "template, in pieces"])
def thinker(request, job, tmp_path):
    def use(*chains):
        chains, options = list(chains), {}
        if "template" in request.param:
            options["template"] = OPENS_THINKING
        if "control" in request.param:
            options["special"] = ["<think>", "</think>"]
        if "pieces" in request.param:
            pieces = {"<think>": [], "</think>": ["</", "think", ">"], "<|assistant|>": []}
            chains = [[piece for phrase in chain for piece in pieces.get(phrase, [phrase])] for chain in chains]
        job.model = talker(tmp_path / "thinker", *chains, **options)

    return use


def test_thinking_and_the_answer_are_apart_however_the_answer_ends(job, thinker):
    thinker(["<|assistant|>", *THINKS])
    settings = [
        {},
        {"stop": ["!", "\n"]},
        {"max_tokens": 4},
        {"guided_json": SCHEMA, "n": 2},
        {"guided_regex": r"\s*Fo.r"},
    ]
    whole, stopped, cut, fitted, matched, bad = answers(job, [*(ASKED | each for each in settings), {"prompt": ""}])
    assert parts(whole) == ("Hmm wait! so", "Four it is! Truly", "stop")
    assert parts(stopped) == ("Hmm wait! so", "Four it is", "stop")
    assert (cut["reasoning"][:9], cut["text"], cut["finish_reason"]) == ("Hmm wait!", "", "length")
    assert list(map(parts, fitted["samples"])) == [("Hmm wait! so", '{"sum": 4}', "stop")] * 2
    assert parts(matched) == ("Hmm wait! so", "Four", "stop")
    assert parts(bad) == (None, None, "error")
    assert "thinking between <think> and </think> goes to `reasoning`" in job.said()


def test_a_budget_closes_the_block_in_time_for_an_answer(job, thinker):
    thinker(*ENDLESS)
    settings = [
        {"thinking_token_budget": 0},
        {"thinking_token_budget": 400},  # far into a loop
        {"thinking_token_budget": 1000, "max_tokens": 40},
        {"thinking_token_budget": 400, "logprobs": 0},
        {"thinking_token_budget": 5, "guided_json": SCHEMA},
        {},
    ]
    none, long, crowded, scored, fitted, unbounded = answers(job, [ASKED | each for each in settings])
    assert parts(none) == (None, "Four", "stop")
    assert long["reasoning"].count("Hmm") in (399, 400)  # the template may have written the newline
    assert parts(long)[1:] == parts(crowded)[1:] == ("Four", "stop")
    assert (parts(scored), len(scored["logprobs"])) == (parts(long), long["completion_tokens"])
    assert parts(fitted)[1:] == ('{"sum": 4}', "stop")
    assert parts(unbounded)[1:] == ("", "repetition")


def test_a_model_cannot_end_its_turn_in_mid_thought_where_it_owes_json(job, tmp_path):
    job.model = talker(tmp_path / "quitter", ["<|assistant|>", "<think>", "Hmm"], ["</think>", "\n\n"])
    free, bound = answers(job, [ASKED, ASKED | {"guided_json": SCHEMA}], thinking_token_budget=6)
    assert parts(free) == ("Hmm", "", "stop")
    assert (json.loads(bound["text"]), bound["finish_reason"]) == ({"sum": 4}, "stop")


def test_only_a_tag_that_opens_the_assistants_turn_begins_thinking(job, tmp_path):
    job.model = talker(tmp_path / "plain", ["<|assistant|>", "Tags", " like ", "<think>", " or ", "</think>", "."])
    continued = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So or "}]
    mentioned, begun = answers(job, [{"prompt": "What is <think>"}, {"messages": continued}])
    assert parts(mentioned) == (None, "Tags like <think> or </think>.", "stop")
    assert parts(begun) == (None, ".", "stop")


def test_tags_can_be_named_or_turned_off(job, tmp_path):
    job.model = talker(tmp_path / "own", ["<|assistant|>", "\n", "<", "mull>", "Hmm", "</mull", "> Four", "!", "?"])
    assert "reasoning" not in answers(job, [ASKED])[0]
    rows = [ASKED, ASKED | {"stop": ["\n", "r!"]}, ASKED | {"thinking_tags": "none"}]
    named, stopped, off = answers(job, rows, thinking_tags="<mull> </mull>")
    assert (parts(named), parts(stopped)) == (("Hmm", "Four!?", "stop"), ("Hmm", "Fou", "stop"))
    assert (off["text"], "reasoning" in off) == ("\n<mull>Hmm</mull> Four!?", False)


def test_replies_have_the_thinking_where_their_readers_look(job, tmp_path):
    job.model = talker(tmp_path / "thinker", ["<|assistant|>", *THINKS])
    replies = answers(job, [chat(), responses(), completions(prompt="<|assistant|>"), chat(thinking_token_budget=2)])
    message, response, completion, brief = map(validated, replies)
    assert (message.choices[0].message.reasoning, message.choices[0].message.content) == (
        "Hmm wait! so",
        "Four it is! Truly",
    )
    assert (response.output[0].content[0].text, response.output_text) == ("Hmm wait! so", "Four it is! Truly")
    assert response.usage.output_tokens_details.reasoning_tokens == THINKS.index("Four")
    assert completion.choices[0].text == "".join(THINKS)
    assert "reasoning" not in body_of(replies[2])["choices"][0]
    assert brief.choices[0].message.reasoning == "Hmm"


def test_a_budget_writes_the_models_own_closing_token_whatever_the_thinking_ends_in(job, tmp_path):
    job.model = talker(tmp_path / "comparer", ["<|assistant|>", "<think>", "<", "<"], ["</think>", "\n\n", "Four"])
    rows = [{"thinking_token_budget": 3}, *({"thinking_token_budget": each, "max_tokens": 12} for each in range(5, 14))]
    brief, *crowded = answers(job, [ASKED | row for row in rows])
    assert parts(brief) == ("<<<", "Four", "stop")
    assert {record["text"] for record in crowded} == {"Four"}
