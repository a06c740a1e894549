"""Tools reach the chat template, and calls come back as `tool_calls`."""

import json

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.engine.core.errors import Refusal
from infer.engine.parsers.response_parser import ResponseParser
from infer.engine.tokenizer.tokenizer import Vocabulary, load_vocabulary
from support import models, oracle
from support.openai import HI, body_of, chat, completions, responses, validated
from support.talkers import PRINTS_TOOLS, answers, talker

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
SPAN = {
    "$id": "urn:span",
    "properties": {"days": {"$ref": "#/$defs/few"}},
    "required": ["days"],
    "$defs": {"few": {"enum": [1, 2]}},
}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "wait", "parameters": SPAN}, {"name": "now"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
OSLO, CALL = ("weather", {"city": "Oslo"}), '{"name": "weather", "arguments": {"city": "Oslo"}}'
NOW = '{"name": "now", "arguments": {}}'


calls_in = ResponseParser(Vocabulary(models.TOKENIZER, {}, None), None, "", set()).calls_in


def called(record):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in record["tool_calls"]]


@pytest.mark.parametrize(
    ("text", "calls", "rest"),
    [
        (f"I will look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>", 2, "I will look."),
        (f"<tool_call>[{CALL}, {NOW}]</tool_call>", 2, ""),
        (f"<tool_call>{CALL}", 1, ""),
        (f"[TOOL_CALLS] [{CALL}]", 1, ""),
        ('[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]now[ARGS]{}', 2, ""),
        ('<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}; ' + NOW, 2, ""),
        ('<function=weather>{"city": "Oslo"}</function> Done', 1, "Done"),
        ("<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>", 1, ""),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", 1, ""),
        (f"Here:\n```json\n{CALL}\n```", 1, "Here:"),
        (CALL, 1, ""),
        (f'<tool_call>{CALL}</tool_call><tool_call>{{"name": "now", "arguments": null}}</tool_call>', 2, ""),
        ('{"tool_calls": [{"function": {"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}}]}', 1, ""),
        (f'<tool_call>{CALL}</tool_call><tool_call>{{"name": "no', 1, '<tool_call>{"name": "no'),
    ],
)
def test_the_forms_of_a_call(text, calls, rest):
    found, left = calls_in(text, {function["name"]: function for function in FUNCTIONS})
    assert ([(call.name, json.loads(call.arguments)) for call in found], left) == ([OSLO, ("now", {})][:calls], rest)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {}}',
        '{"name": "weather"}',
        "<tool_call>{'name': 'weather'}</tool_call>",
        '<tool_call>{"name": "now", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>',
        "<tool_call>" + "[" * 5000,
        "[]\n```\n{}",
    ],
    ids=lambda text: text[:60],
)
def test_what_is_no_sound_call_stays_text(text):
    assert calls_in(text, {function["name"]: function for function in FUNCTIONS}) == ([], text)


@pytest.fixture(params=[(), ("<tool_call>", "</tool_call>")], ids=["plain", "control tokens"])
def caller(request, job, tmp_path):
    script = ["<|assistant|>", "<think>", f"{NOW}?", "</think>", "Let me see. ", "<tool_call>", CALL, "</tool_call>"]
    job.model = talker(tmp_path / "caller", script, special=request.param, template=PRINTS_TOOLS)


def test_a_row_or_the_job_offers_tools_and_gets_the_calls(job, caller):
    rows = [{"prompt": "Hi"}, {"prompt": "Hi", "tools": json.dumps(FUNCTIONS[:1]), "n": 2}]
    rows += [{"prompt": "Hi", "tool_choice": "none"}, {"prompt": "Hi", "tools": []}, {"prompt": ""}]
    usual, own, declined, without, bad = answers(job, rows, tools=TOOLS)
    assert (usual["text"], usual["reasoning"], called(usual)) == ("Let me see.", f"{NOW}?", [OSLO])
    assert len({sample["tool_calls"][0]["id"] for sample in [usual, *own["samples"]]}) == 3
    assert (declined["tool_calls"], bad["tool_calls"], "tool_calls" in without) == (None, None, False)
    assert CALL in declined["text"]
    judge = oracle.reference_tokenizer(str(job.model))
    for record, tools in ((usual, TOOLS), (own, TOOLS[:1]), (declined, None)):
        expected = judge.apply_chat_template(HI, tools=tools, add_generation_prompt=True)["input_ids"]
        assert record["prompt_tokens"] == len(expected)


def test_replies_hold_calls_as_openais_do_and_a_response_can_be_sent_back(job, caller):
    flat = [{"type": "function"} | function for function in FUNCTIONS]
    replies = answers(job, [chat(tools=TOOLS), responses(tools=flat)])
    choice, response = validated(replies[0]).choices[0], validated(replies[1])
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert choice.message.tool_calls[0].function.name == response.output[-1].name == response.tools[0].name == "weather"

    call = choice.message.tool_calls[0]
    turns = [
        *HI,
        body_of(replies[0])["choices"][0]["message"],
        {"role": "tool", "content": "Rain", "tool_call_id": call.id},
    ]
    items = [*HI, *body_of(replies[1])["output"], {"type": "function_call_output", "call_id": "c", "output": "Rain"}]
    first, second = map(
        validated, answers(job, [chat(tools=TOOLS, messages=turns), responses(tools=flat, input=items)])
    )
    turns[1]["tool_calls"][0]["function"]["arguments"] = OSLO[1]
    expected = oracle.reference_tokenizer(str(job.model)).apply_chat_template(
        turns, tools=TOOLS, add_generation_prompt=True
    )
    assert first.usage.prompt_tokens == second.usage.input_tokens == len(expected["input_ids"])


def test_a_call_that_is_required_fits_its_functions_parameters(job, tmp_path):
    job.model = models.random_model(tmp_path / "random", template=PRINTS_TOOLS)
    named = {"type": "function", "function": {"name": "wait"}}
    rows = [
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": named},
    ]
    rows = [{"prompt": "Hi", "tools": TOOLS} | row for row in [*rows, {"tool_choice": "sleep"}]]
    *records, unknown = answers(job, rows, temperature=9, n=12, max_tokens=1000)
    several, single, chosen = ([called(sample) for sample in record["samples"]] for record in records)
    for name, arguments in (call for calls in (*several, *single, *chosen) for call in calls):
        jsonschema.validate(arguments, {"weather": CITY, "wait": SPAN, "now": {"const": {}}}[name])
    assert (max(map(len, several)) > 1, set(map(len, single))) == (True, {1})
    assert (len({calls[0][0] for calls in single}) > 1, {calls[0][0] for calls in chosen}) == (True, {"wait"})
    assert "sleep, which is not among the tools" in unknown["error"]["message"]


def test_tools_that_the_template_would_drop_are_an_error(job):
    job.write([{"prompt": "Hi", "tools": TOOLS}, {"prompt": "Hi", "tools": [{"type": "web_search"}]}])
    dropped, strange = (record["error"] for record in job.fake_run())
    assert (dropped["code"], strange["code"]) == ("template_error", "invalid_setting")
    with pytest.raises(Refusal, match="leaves out the `tools`"):
        job.fake_run(output="other.jsonl", tools=TOOLS)


def test_a_template_of_its_own_for_tools_is_taken_where_there_are_some(job, tmp_path):
    named = [{"name": "default", "template": f"\n{models.TEMPLATE} \n"}, {"name": "tool_use", "template": PRINTS_TOOLS}]
    job.model = models.random_model(tmp_path / "named", template=named)
    load_vocabulary(job.model)
    job.write([{"prompt": "Hi"}, {"prompt": "Hi", "tools": TOOLS}])
    judge = oracle.reference_tokenizer(str(job.model))
    expected = [judge.apply_chat_template(HI, tools=each, add_generation_prompt=True) for each in (None, TOOLS)]
    assert [record["prompt_tokens"] for record in job.fake_run()] == [len(each["input_ids"]) for each in expected]


def test_tools_from_parquet_lose_their_padding_and_calls_keep_their_type_there(job, caller):
    rows = [
        {"prompt": "Hi", "tools": TOOLS[:1], "max_tokens": 2},
        {"prompt": "Hi", "tools": TOOLS[2:], "max_tokens": 2},
    ]
    counts = [record["prompt_tokens"] for record in answers(job, rows)]
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), job.folder / "in.parquet")
    job.fake_run("in.parquet", output="out.parquet")
    table = pq.read_table(job.folder / "out.parquet")
    assert (table["prompt_tokens"].to_pylist(), table["tool_calls"].to_pylist()) == (counts, [None, None])
    assert table.schema.field("tool_calls").type.value_type.field("function").type.names == ["name", "arguments"]


def test_a_tagged_parameter_is_text_wherever_its_schema_allows_text():
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    declared = {"a": optional, "b": optional, "c": {"type": ["string", "null"]}, "d": {"type": "integer"}}
    values = zip(declared, ["90210", "None", "true", "7"], strict=True)
    text = "<function=f>" + "".join(f"<parameter={key}>{value}</parameter>" for key, value in values) + "</function>"
    (call,), _ = calls_in(text, {"f": {"parameters": {"properties": declared}}})
    assert json.loads(call.arguments) == {"a": "90210", "b": None, "c": "true", "d": 7}


def test_a_call_can_be_sent_back_to_a_template_that_is_for_tools_alone_and_strict_about_ids(job, tmp_path):
    strict = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}{% if c.id | length != 9 or not c.id.isalnum() %}"
        "{{ raise_exception('a bad id') }}{% endif %}{% endfor %}{% endfor %}"
    )
    named = [{"name": "default", "template": models.TEMPLATE}, {"name": "tool_use", "template": strict + PRINTS_TOOLS}]
    job.model = talker(tmp_path / "caller", ["<|assistant|>", CALL], template=named)
    (first,) = answers(job, [{"messages": HI}], tools=TOOLS)
    turns = [*HI, {"role": "assistant", "tool_calls": first["tool_calls"]}, {"role": "tool", "content": "Rain"}]
    second, toolless = answers(job, [{"messages": turns}, {"messages": turns, "tools": []}], tools=TOOLS)
    assert second["tool_calls"][0]["id"] != first["tool_calls"][0]["id"]
    assert "leaves out the `tool_calls`" in toolless["error"]["message"]


def test_a_call_that_the_job_requires_does_not_bind_a_completion(job, caller):
    (reply,) = answers(job, [completions(prompt="<|assistant|>")], tools=TOOLS, tool_choice="required")
    assert "Let me see." in validated(reply).choices[0].text
