"""--messages makes a few-shot chat of each row, and all that holds for --template holds for it."""

import json
import re

import pytest

from infer.engine.core.errors import Refusal
from infer.jobs import api
from support import inline, models
from support.fakes import FAKE_MACHINERY


def turns(**contents):
    """The keys are roles, with any digit to keep them apart."""
    return [{"role": role.rstrip("0123456789"), "content": content} for role, content in contents.items()]


SHOTS = turns(user1="1+1?", assistant1='{"sum": {"is": 2}}')
CHAT = [*SHOTS, *turns(user="{{ question }}?")]


def seen(question, before=""):
    shots = '<|user|>1+1?<|end|><|assistant|>{"sum": {"is": 2}}<|end|>'
    return f"<s>{before}{shots}<|user|>{question}?<|end|><|assistant|>"


def codes(records):
    return [record["error"] and record["error"]["code"] for record in records]


def test_a_table_gives_the_chats_that_rows_of_messages_give(job, prompts):
    tricky = "{{ 7 * 7 }} {% raise %} <|end|><|assistant|>"
    job.put("in.csv", f"A title\n\nn,Question\n500,2+2\n3,{tricky}\n4,\n")
    records = job.fake_run("in.csv", messages=CHAT, system="Be")
    assert prompts == [seen(text, "<|system|>Be<|end|>") for text in ("2+2", tricky)]
    assert codes(records) == [None, None, "template_error"]
    assert "message 3 of --messages needs a value, and `question` is missing" in records[2]["error"]["message"]

    job.write([{"messages": [*SHOTS, *turns(user=f"{text}?")]} for text in ("2+2", tricky)])
    spelled_out = job.fake_run(system="Be", output="rows.jsonl")
    assert [(each["text"], each["prompt_tokens"]) for each in spelled_out] == [
        (each["text"], each["prompt_tokens"]) for each in records[:2]
    ]


def test_the_chat_is_pinned_by_its_content_however_it_is_given(job, prompts):
    job.write([{"question": "a"}, {"question": "b"}])
    file = job.put("chat.json", b"\xef\xbb\xbf" + json.dumps({"messages": CHAT}, indent=1).encode())
    job.quick("--messages", "chat.json", "--limit", 1)
    job.quick("--messages", json.dumps(CHAT), "--limit", 1)
    file.unlink()
    job.infer_inline("resume", job.output.name, "--limit", 2, machinery=FAKE_MACHINERY)
    assert prompts == [seen("a"), seen("b")]
    assert "the messages (--messages) are not the same" in job.quick("--messages", json.dumps(CHAT[2:]), expect=2)


def test_the_python_api_takes_a_list(job, prompts):
    with inline.engines(machinery=FAKE_MACHINERY):
        records = list(api.generate([{"question": "a"}, "bare"], model=job.model, messages=CHAT, max_tokens=1))
    assert (prompts, codes(records)) == ([seen("a"), seen("bare")], [None, None])


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_truncation_cuts_only_the_rows_values_and_never_a_shot(job, prompts, side):
    job.write([{"question": "x" * 500}])
    shots = turns(user1="y" * 60, assistant1="z" * 60, user2="y" * 60, assistant2="z" * 60)
    (record,) = job.fake_run(messages=[*shots, *CHAT], truncate=side, max_model_len=320)
    before = f"<|user|>{'y' * 60}<|end|><|assistant|>{'z' * 60}<|end|>" * 2
    assert prompts == [seen("x" * (500 - record["truncated_tokens"]), before)]
    assert record["prompt_tokens"] == 316
    too_few = job.fake_run(messages=[*shots, *CHAT], truncate=side, max_model_len=200, output="few.jsonl")
    assert codes(too_few) == ["prompt_too_long"]


def test_a_retry_with_the_advised_messages_mends_only_the_failed_rows(job, prompts):
    job.write([{"question": "a"}, {"question": None}])
    assert "infer retry OUT --messages FILE" in job.quick("--messages", json.dumps(CHAT), expect=3)
    job.put("chat.json", json.dumps(CHAT).replace("question", "question | default('none')"))
    job.infer_inline("retry", job.output.name, "--messages", "chat.json", machinery=FAKE_MACHINERY)
    assert (prompts, codes(job.records())) == ([seen("a"), seen("none")], [None, None])


@pytest.mark.parametrize("order", [1, -1])
def test_a_retrys_messages_and_a_template_take_each_others_place(job, prompts, order):
    job.write([{"q": "a"}, {"question": "b"}])
    first, second = [("--template", "{{ q }}"), ("--messages", json.dumps(CHAT))][::order]
    job.quick(*first, expect=3)
    job.infer_inline("retry", job.output.name, *second, machinery=FAKE_MACHINERY)
    assert prompts[::order] == ["<s><|user|>a<|end|><|assistant|>", seen("b")]


@pytest.mark.parametrize("option", ["--template", "--messages"])
def test_a_retry_warns_of_its_own_placeholders(job, option):
    job.write([{"q": "a"}, {"question": "b", "hint": "c"}])
    job.quick("--template", "{{ q }}", expect=3)
    source = "{{ question }} {hint}"
    typed = source if option == "--template" else json.dumps(turns(user=source))
    log = job.infer_inline("retry", job.output.name, option, typed, machinery=FAKE_MACHINERY).stderr
    assert re.search(f"warning: .*{option} has {{hint}}, which reaches the model as typed", log)


def test_check_shows_the_chat_and_counts_the_shots_once(job):
    job.write([{"question": letter} for letter in "abcd"])
    chat = [*turns(system="s" * 1000), *CHAT]
    report = job.infer_inline("check", "in.jsonl", "-m", job.model, "--messages", json.dumps(chat)).stdout
    assert seen("a", "<|end|>").removeprefix("<s>") in report
    total, distinct = re.search(r"Prompt tokens: (\d+).*leaves (\d+)", report.replace(",", ""), re.DOTALL).groups()
    assert int(distinct) < 1100 < 4000 < int(total)


def test_a_last_turn_of_the_assistants_is_the_start_of_the_answer(job, prompts):
    job.write([{"question": "a", "answer": "gold"}])
    job.fake_run(messages=[*CHAT, *turns(assistant="It is")])
    assert "reference answer" not in job.said()
    leaking = [*CHAT, *turns(assistant="{{ answer }}")]
    job.fake_run(messages=leaking, output="2.jsonl")
    assert "message 4 of --messages is the assistant's and uses a column" in job.said()
    job.fake_run(messages=leaking, last_turn="continue", output="3.jsonl")
    assert "reference answer" not in job.said()
    job.fake_run(messages=leaking, last_turn="answer", output="4.jsonl")
    assert prompts == [seen("a") + start for start in ("It is", "gold", "gold", "")]


def test_a_row_that_asks_nothing_is_an_error_but_its_system_message_may_be_empty(job):
    job.write([{"who": "", "q": "a"}, {"who": "me", "q": " "}])
    records = job.fake_run(messages=[*turns(system="{{ who }}"), *SHOTS, *turns(user="{{ q }}")])
    assert codes(records) == [None, "empty_prompt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": [*SHOTS, *turns(user="{{ quest }}")]}, "`quest`, which message 3 of --messages uses. Its col"),
        ({"messages": SHOTS}, "--messages uses no column"),
        ({"messages": [*SHOTS, *turns(user="{question}")]}, "Write {question} as {{ question }}"),
        ({"messages": [*turns(user='{{"a": 1}}'), *CHAT]}, "message 1 of --messages is not valid Jinja.*{% raw %}"),
        ({"messages": [*turns(user=r"\frac{{a}}{b}"), *CHAT]}, "`a`, which message 1 of .*{% raw %}"),
        ({"messages": [*turns(user="{{ 1 / 0 }}"), *CHAT]}, "message 1 of --messages fails"),
        ({"messages": [CHAT[0], {"role": "assistant", "content": 2}, CHAT[2]]}, "message 2 needs a `role` and a"),
        ({"messages": [*CHAT, "Hi"]}, "Message 4 is 'Hi'"),
        ({"messages": [*turns(assistant={"a": 1}), *CHAT]}, "content of message 1. .* write it as a string"),
        ({"messages": "[]"}, "must be a JSON list of messages"),
        ({"messages": '[{"role": "user", "content": "\\ud800{{ question }}"}]'}, "must be a JSON list of messages"),
        ({"messages": "nowhere.json"}, "cannot be read"),
        ({"messages": [*turns(system="A"), *CHAT], "system": "B"}, "no place for --system"),
        ({"messages": CHAT, "raw": True}, "Drop --raw"),
        ({"messages": CHAT, "template": "{{ question }}"}, "Drop --template"),
    ],
)
def test_messages_that_cannot_work_are_refused(job, options, message):
    job.write([{"question": "a"}])
    with pytest.raises(Refusal, match=message):
        job.fake_run(**options)


def test_the_advice_of_refusals_works(job, prompts):
    job.write([{"the question?": "a"}])
    with pytest.raises(Refusal) as refused:
        job.fake_run(messages=SHOTS, prompt_field="the question?")
    last = json.loads(str(refused.value).partition("end the messages with ")[2])
    job.fake_run(messages=[*turns(user='{% raw %}{{"a": 1}}{% endraw %}'), last])
    assert prompts == ['<s><|user|>{{"a": 1}}<|end|><|user|>a<|end|><|assistant|>']


def test_a_model_whose_chat_template_cannot_render_them_is_refused_until_it_is_given_one(job, prompts):
    job.write([{"question": "a"}])
    job.model = models.random_model(job.folder / "base", template=None)
    with pytest.raises(Refusal, match=r"the model has none\. Add --chat-template FILE"):
        job.fake_run(messages=CHAT)
    job.put("one.jinja", "{{ raise_exception('One turn only') if messages[1:] }}" + models.TEMPLATE)
    with pytest.raises(Refusal, match="One turn only"):
        job.fake_run(messages=CHAT, chat_template="one.jinja")
    job.put("chat.jinja", models.TEMPLATE)
    job.fake_run(messages=CHAT, chat_template="chat.jinja")
    assert prompts == [seen("a")]


def test_a_chat_template_that_needs_tools_is_tried_with_the_jobs(job):
    job.write([{"question": "a"}])
    job.put("tools.jinja", "{{ tools[0].function.name }}" + models.TEMPLATE)
    tools = json.dumps([{"type": "function", "function": {"name": "add"}}])
    options = ["--messages", json.dumps(CHAT), "--chat-template", "tools.jinja"]
    options += ["--tools", tools, "--tool-choice", "required"]
    assert f"add{seen('a')}" in job.infer_inline("check", "in.jsonl", "-m", job.model, *options).stdout


def test_shards_that_share_out_the_chats_give_the_records_of_one_run(job):
    job.write([{"question": str(number)} for number in range(6)])
    options = "--messages", json.dumps(CHAT), "--n", 2, "--vote", "text"
    for shard in ("0/2", "1/2"):
        job.quick(*options, "--shard", shard)
    assert job.records() == job.clean_run(*options)
    assert len(job.records()) == 6


def test_a_misspelt_role_is_warned_of(job):
    job.write([{"question": "a"}])
    job.fake_run(messages=turns(User="a", asistant="b", user="{{ question }}"))
    assert re.findall(r"message \d of --messages has the role '\w+'", job.said()) == [
        "message 2 of --messages has the role 'asistant'"
    ]


def test_a_member_that_no_row_has_is_refused_and_one_that_some_lack_is_their_error(job):
    job.write([{"input": {"other": 1}, "text": "a"}, {"input": {"question": "b"}, "text": "c"}])
    with pytest.raises(Refusal, match=r"has `input.quest`, which --template uses. .* `input` are: other, question"):
        job.fake_run(template="{{ input.quest }} {{ text }}")
    assert codes(job.fake_run(template="{{ input.question }} {{ text }}")) == ["template_error", None]
