"""Chats that end with the assistant's turn: a data set's reference answer, or the start of an answer."""

import json

import pytest

from infer.jobs.api import Refusal, generate
from support import inline
from support.fakes import FAKE_MACHINERY
from support.openai import HI, chat, responses

ASKED = "<s><|user|>Hi<|end|><|assistant|>"
SHAREGPT = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes."}]}


def ending(text, **more):
    return [*HI, {"role": "assistant", "content": text} | more]


def as_format_3(job):
    manifest = json.loads((job.checkpoint / "manifest.json").read_text())
    del manifest["began_in_format_3"]
    (job.checkpoint / "manifest.json").write_text(json.dumps(manifest | {"format": 3}))


def codes(records):
    return [record["error"] and record["error"]["code"] for record in records]


@pytest.mark.parametrize(("purpose", "prompt"), [("answer", ASKED), ("continue", f"{ASKED}Yes.")])
def test_sharegpts_answers_are_refused_until_the_option_says_what_they_are_for(job, prompts, purpose, prompt):
    job.write([SHAREGPT])
    for refusal in job.quick(expect=2), job.infer_inline("check", job.input, "-m", job.model, expect=2).stderr:
        assert "in.jsonl line 1" in refusal
        assert f"add --last-turn {purpose}" in " ".join(refusal.split())
    job.quick("--last-turn", purpose)
    assert (prompts, job.records()[0]["input"]) == ([prompt], SHAREGPT)


def test_settings_that_contradict_each_other_spoil_only_their_row(job):
    job.write([{"messages": ending("So,"), "min_tokens": 9}, {"messages": ending("So,")}])
    job.quick(expect=3)
    assert codes(job.records()) == ["invalid_setting", None]


def test_an_answer_far_into_the_file_is_refused_too(job):
    job.write([{"conversations": SHAREGPT["conversations"][:1]}] * 1001 + [SHAREGPT])
    assert "line 1002" in job.quick(expect=2)


def test_the_whole_answer_is_left_out_in_every_form_of_chat_unless_the_row_says_otherwise(job, prompts):
    call = {"from": "function_call", "value": "not even a call"}
    answered = [
        {"messages": ending("Yes.")},
        {"messages": HI},
        {"conversations": [*SHAREGPT["conversations"], call]},
        {"conversation": [{"input": "Hi", "output": "Yes."}]},
        chat(messages=ending("Yes.")),
        responses(input=ending("Yes.")),
    ]
    begun = [chat(messages=ending("Y"), continue_final_message=True), {"messages": ending("Y", prefix=True)}]
    job.write([*answered, *begun, {"messages": ending("Yes.")[1:]}])
    job.quick("--last-turn", "answer", expect=3)
    assert prompts == [ASKED] * len(answered) + [f"{ASKED}Y"] * len(begun)
    assert codes(job.records())[-1] == "empty_prompt"


@pytest.mark.parametrize("scoring", [{"prompt_logprobs": 0}, {"max_tokens": 0}])
def test_scoring_takes_the_whole_chat(job, scoring):
    ((name, value),) = scoring.items()
    options = f"--{name.replace('_', '-')}", value
    for row, given in (SHAREGPT | scoring, ()), (SHAREGPT, options):
        job.write([row])
        assert "<|assistant|>Yes." in job.infer_inline("check", job.input, "-m", job.model, *given).stdout


def test_labels_are_not_scored_after_a_reference_answer(job, prompts):
    labels = "--label", "a", "--label", "b"
    for row, given in (SHAREGPT | {"labels": ["a", "b"]}, ()), (SHAREGPT, labels):
        job.write([row])
        assert "add --last-turn answer" in job.quick(*given, expect=2)
    job.run_inline(*labels, "--last-turn", "answer")
    job.write([{"messages": ending("So,")}])
    checked = job.infer_inline("check", job.input, "-m", job.model, *labels)
    assert "warning: a chat that ends with the assistant's turn is continued" in checked.stderr
    assert (prompts, f"{ASKED}So," in checked.stdout) == ([ASKED], True)


def test_an_empty_continuation_is_an_error_that_either_purpose_mends(job, script):
    script({"<|assistant|>": "a", "a": "<|end|>", ",": "a"}, otherwise="<|end|>")
    whole, called = {"messages": ending("Yes.")}, {"messages": ending("", tool_calls=[{"name": "f"}])}
    job.write([{"messages": ending("So,")}, whole | {"prompt_logprobs": 0}, {"prompt": f"{ASKED}."}, whole | {"n": 2}])
    job.run_inline(expect=3)
    assert codes(job.records()) == [None, None, None, "ambiguous_last_turn"]
    assert "infer retry OUT --last-turn answer" in job.records()[3]["error"]["message"]
    job.infer_inline("retry", job.output, "--last-turn", "continue")
    job.write([whole, SHAREGPT, called], "a")
    job.run_inline(expect=3)
    assert codes(job.records())[3:] == [None, *["ambiguous_last_turn"] * 3]
    job.infer_inline("retry", job.output, "--last-turn", "answer")
    assert [record["text"] for record in job.records()] == ["a", "", "", "", "a", "a", "a"]


@pytest.mark.parametrize("options", [(), ("--last-turn", "continue")])
def test_a_job_of_format_3_goes_on_continuing_sharegpts_answers(job, prompts, options):
    job.write([{"prompt": "Hi"}, SHAREGPT])
    job.quick("--limit", 1)
    as_format_3(job)
    job.quick(*options)
    assert prompts == [ASKED, f"{ASKED}Yes."]


def test_a_job_of_format_3_goes_on_taking_newer_settings_for_data(job, prompts):
    newer = {"sampling_params": {"max_tokens": 1}, "reasoning_effort": 3, "chat_template_kwargs": 1, "bad_words_ids": 1}
    asked = {"conversations": SHAREGPT["conversations"][:1], "system": "Be"}
    job.write([{"prompt": "Hi"}, {"prompt": "Hi", "max_tokens": 2} | newer, asked, chat(reasoning_effort=3)])
    job.put("in.csv", f'prompt\n"{HI}"\n')
    job.quick("--limit", 1, inputs=["in.jsonl", "in.csv"])
    as_format_3(job)
    job.quick(inputs=["in.jsonl", "in.csv"])
    assert prompts == [ASKED] * 4 + [ASKED.replace("Hi", str(HI))]
    assert job.records()[1]["completion_tokens"] == 2


def test_the_python_api_takes_the_option(tiny, prompts):
    with inline.engines(machinery=FAKE_MACHINERY), pytest.raises(Refusal, match="--last-turn"):
        list(generate([SHAREGPT], model=tiny))
    with inline.engines():
        (record,) = generate([SHAREGPT], model=tiny, last_turn="answer", max_tokens=1, kv_cache_tokens=1024)
    assert (prompts, record["input"]) == ([ASKED], SHAREGPT)
