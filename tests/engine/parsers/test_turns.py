"""The thinking, the budget, schemas and labels all follow the turn that a model's template shows."""

import pytest
from template_sweep import TOOLS
from tokenizers import Tokenizer

from support import turn_templates
from support.parrot import parrot_model, parroted, question
from support.talkers import answers, talker
from support.turn_templates import ALWAYS_THINKS, CALLERS, COHERE, GRANITE, HARMONY, STRIPS_ITS_OWN_TAGS, SWITCHED

SCHEMA = {"type": "object", "properties": {"a": {"enum": [0, 1]}}, "required": ["a"]}
ANALYSIS = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
MAY_CLOSE_AT_ONCE = turn_templates.template(
    "<|assistant|>{% if m.reasoning %}<think>{{ m.reasoning }}{% endif %}</think>{{ m.content }}<|end|>"
)
ONE_TAG_OR_THE_OTHER = turn_templates.template(
    "{{ '    ' }}<|assistant|>  </plan>{{ m.content }}<|end|>",
    " <|assistant|> {{ '</plan>' if thinking is false else '<plan>' }}",
)


def run(folder, template, *cases):
    """Each case is a script, and the row's own fields."""
    scripts = [script for script, _ in cases]
    model = parrot_model(folder / "model", template, "".join(scripts))
    return parroted(model, [{"prompt": question(n)} | fields for n, (_, fields) in enumerate(cases)], scripts)


def parts(record):
    return record["reasoning"], record["text"], record["finish_reason"]


def test_channels_are_read_by_their_headers(tmp_path):
    constrained = '<|channel|>final <|constrain|>json<|message|>{"a": %d}'
    records = run(
        tmp_path,
        HARMONY,
        (f"{FINAL}Paris<|return|>", {}),
        (ANALYSIS + constrained % 1, {}),
        (ANALYSIS + constrained % 1, {"guided_json": SCHEMA}),
        (constrained % 1, {"guided_json": SCHEMA}),
        (ANALYSIS + constrained % 7, {"guided_json": SCHEMA}),
        ("<|channel|>" + "x" * 99, {"guided_json": SCHEMA}),
        (f"{ANALYSIS}{ANALYSIS}{FINAL}It is a cat", {"stop": ["a"]}),
        (f"{ANALYSIS}{FINAL}Paris", {"max_tokens": 26}),
        (f"{FINAL}Paris<|end|><|start|>assistant{FINAL}Again", {}),
        ("No header at all", {"stop": [" at"]}),
    )
    assert list(map(parts, records)) == [
        (None, "Paris", "stop"),
        ("Hmm", '{"a": 1}', "stop"),
        ("Hmm", '{"a": 1}', "stop"),
        (None, '{"a": 1}', "stop"),
        ("Hmm", '{"a": 0}', "stop"),
        (None, '{"a": 0}', "stop"),
        ("Hmm\n\nHmm", "It is ", "stop"),
        ("Hmm", "", "length"),
        (None, "Paris", "stop"),
        (None, "No header", "stop"),
    ]


@pytest.mark.parametrize(
    ("template", "script", "expected"),
    [
        (COHERE, "<|START_THINKING|>Hmm<|END_THINKING|><|START_RESPONSE|>1<|END_RESPONSE|>", ("Hmm", "1")),
        (CALLERS["Apertus"], "<|inner_prefix|>Hmm<|inner_suffix|>1", ("Hmm", "1")),
        (GRANITE, "<think>Hmm</think><response>1</response>", ("Hmm", "1")),
        (GRANITE, "<response>1</response>", (None, "<response>1</response>")),
        (STRIPS_ITS_OWN_TAGS, "<mull>Hmm</mull>1", ("Hmm", "1")),
        (SWITCHED, "<think>\nHmm\n</think>\n1", ("Hmm", "1")),
        (ALWAYS_THINKS, "<think>\nHmm\n</think>\n1", ("Hmm", "1")),
        (MAY_CLOSE_AT_ONCE, "</think>1", (None, "1")),
        (ONE_TAG_OR_THE_OTHER, "Hmm</plan>1", ("Hmm", "1")),
    ],
    ids=[
        "Cohere",
        "Apertus",
        "Granite",
        "Granite without thinking",
        "stripped tags",
        "an empty block",
        "opened twice",
        "a closer alone",
        "indented",
    ],
)
def test_markers_are_in_neither_the_thinking_nor_the_answer(tmp_path, template, script, expected):
    free, bound = run(tmp_path, template, (script, {}), (script, {"guided_regex": "[01]"}))
    assert parts(free) == (*expected, "stop")
    assert parts(bound) == (expected[0], "1" if expected[1] == "1" else "0", "stop")


@pytest.mark.parametrize(
    ("template", "thinking", "closing", "fields"),
    [
        (SWITCHED, "<think>abc", "\n</think>\n", {}),
        (SWITCHED, "<think>ab\n", "</think>\n", {}),
        (CALLERS["Hermes"], "<think>abc", "\n</think>\n\n", {}),
        (COHERE, "<|START_THINKING|>abc", "<|END_THINKING|><|START_RESPONSE|>", {}),
        (HARMONY, "<|channel|>analysis<|message|>abc", f"<|end|><|start|>assistant{FINAL}", {}),
        (HARMONY, "<|channel|>analysis<|message|>abc", "<|end|><|start|>assistant", {"tools": TOOLS}),
    ],
    ids=["SmolLM3", "after a newline", "Qwen3", "Cohere", "gpt-oss", "gpt-oss, which may call"],
)
def test_a_budget_closes_the_block_as_the_model_would(tmp_path, template, thinking, closing, fields):
    model = parrot_model(tmp_path / "model", template, "<think></think>")
    row = {"prompt": question(0), "thinking_token_budget": 3} | fields
    (record,) = parroted(model, [row], [thinking + "defgh"], token_ids=True)
    written = Tokenizer.from_file(str(model / "tokenizer.json")).decode(record["token_ids"], skip_special_tokens=False)
    assert written == f"{thinking}{closing}</s>"


def test_a_block_that_a_budget_has_closed_cannot_open_again(job, tmp_path):
    job.model = talker(tmp_path / "stubborn", ["<|assistant|>", "<think>", "Hmm", "Hmm"], ["</think>", "<think>"])
    (record,) = answers(job, [{"prompt": "Hi"}], thinking_token_budget=2, max_tokens=30)
    assert (record["reasoning"], "think" in record["text"], "Hmm" in record["text"]) == ("HmmHmm", False, False)

    again = "<|channel|>analysis<|message|>ab<|end|><|start|>assistant<|channel|>analysis<|message|>More"
    (record,) = run(tmp_path, HARMONY, (again, {"thinking_token_budget": 2, "tools": TOOLS}))
    assert record["reasoning"] == "ab"


@pytest.mark.parametrize(
    ("template", "before"),
    [
        (SWITCHED, "<|end|><|assistant|><think>\n\n</think>\n"),
        (ALWAYS_THINKS, "<|end|><|assistant|><think>\n\n</think>\n\n"),
        (ALWAYS_THINKS, "<|end|><|assistant|><think>\n\n</think>"),
        (HARMONY, f"<|end|><|start|>assistant{FINAL}"),
        (COHERE, "<|end|><|assistant|><|START_RESPONSE|>"),
        (CALLERS["GLM"], "<|end|><|assistant|>\n<think></think>\n"),
        (CALLERS["Hermes"], "<|end|><|assistant|><think>\n\n</think>\n\n"),
        (CALLERS["Hermes"], "<|end|><|assistant|>"),
        (CALLERS["GLM"], "<|end|><|assistant|>"),
    ],
    ids=[
        "turned off",
        "closed",
        "with no gap",
        "a header",
        "a marker",
        "its own way",
        "would think",
        "would not",
        "never does",
    ],
)
def test_labels_are_scored_where_the_answer_begins(tmp_path, template, before):
    labels = {"labels": ["spam", "ham"]}
    for record in run(tmp_path, template, *((before + each, labels) for each in ("ham", "Ham", " ham"))):
        assert (record["label"], record["reasoning"]) == ("ham", None)
        assert record["label_logprobs"]["ham"] == pytest.approx(0, abs=1e-3)


def test_labels_follow_the_thinking_if_that_is_asked_for_and_the_prompt_if_tags_are_off(job, tmp_path):
    chain = ["<|assistant|>", "<think>", "Hmm", " so", "</think>", "\n", "no"]
    job.model = talker(tmp_path / "thinker", chain, template=SWITCHED)
    asks = [
        {},
        {"chat_template_kwargs": {"enable_thinking": True}, "logprobs": 1},
        {"thinking_token_budget": 1},
        {"thinking_token_budget": 9, "prompt_logprobs": 0},
        {"thinking_tags": "none", "labels": ["no", "<think>"]},
    ]
    *records, typed = answers(job, [{"prompt": "Hi", "labels": ["yes", "no"]} | each for each in asks])
    assert [each["reasoning"] for each in records] == [None, "Hmm so", "Hmm", "Hmm so"]
    assert all(each["label"] == "no" and each["label_logprobs"]["no"] > -1e-3 for each in records)
    assert [each["token"] for each in records[1]["logprobs"]] == [*chain[1:5], "no"]
    assert len(records[3]["prompt_logprobs"]) == records[3]["prompt_tokens"] < records[0]["prompt_tokens"]
    assert typed["label"] == "<think>"


def test_a_block_that_is_written_with_thinking_turned_off_is_thinking_too(tmp_path):
    (record,) = run(tmp_path, SWITCHED, ("<think>Hmm</think>1", {"chat_template_kwargs": {"enable_thinking": False}}))
    assert parts(record) == ("Hmm", "1", "stop")


def test_a_wrapper_around_a_tools_result_is_not_taken_for_the_answers(tmp_path):
    template = SWITCHED + "{% if messages[-1].role == 'tool' %}<response></response>{% endif %}"
    (record,) = run(tmp_path, template, ("<think>Hmm</think><response>1</response>", {}))
    assert record["text"] == "<response>1</response>"


def test_a_marker_that_is_no_token_may_share_one_with_a_newline(job, tmp_path):
    job.model = talker(tmp_path / "pieces", ["<|assistant|>", "<th", "ink", ">\n", "Hmm", "Hmm"], ["\n\n", "<th"])
    rows = [{"prompt": "Hi", "guided_json": SCHEMA}, {"prompt": "Hi"}]
    bound, free = answers(job, rows, thinking_token_budget=2, token_ids=True, max_tokens=60)
    assert (bound["reasoning"], bound["token_ids"][:5]) == ("HmmHmm", free["token_ids"][:5])
