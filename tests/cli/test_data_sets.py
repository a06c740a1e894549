"""Data sets as they are published, and as their libraries write them, give the prompts of plain JSON Lines."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs.outputs.openai_replies import reply_to
from support.openai import HI, body_of, chat, responses

# It prints all that a chat may hold, a message to a line.
TEMPLATE = """\
{% if tools %}tools {{ tools | map(attribute="function") | list | tojson }}
{% endif %}
{% if reasoning_effort or enable_thinking is defined or mood is defined %}\
[{{ reasoning_effort }},{{ enable_thinking }},{{ mood }}]
{% endif %}
{% for m in messages %}{{ m.role }}{% if m.tool_call_id %} {{ m.name }}#{{ m.tool_call_id }}{% endif %}: \
{% if m.reasoning %}({{ m.reasoning }}){% endif %}{{ m.content }}\
{% for c in m.tool_calls %} {{ c.type }} {{ c.function.name }}#{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}

{% endfor %}"""
GO_ON = {"role": "user", "content": "So?"}


@pytest.fixture
def run(job, prompts):
    """Runs a file, or else rows, as a new job. Returns the prompts."""
    job.put("all.jinja", TEMPLATE)

    def run(source, *options, expect=0):
        if not isinstance(source, str):
            job.write(source)
        prompts.clear()
        job.output = job.folder / f"out{len(list(job.folder.iterdir()))}.jsonl"
        inputs = [source if isinstance(source, str) else "in.jsonl"]
        job.said = job.quick("--chat-template", "all.jinja", *options, inputs=inputs, expect=expect)
        return [prompt.removesuffix("\n") for prompt in prompts]

    return run


def errors(job):
    return [record["error"] and record["error"]["message"] for record in job.records()]


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4"}]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


AGENTS = [
    {
        "messages": calling("f", {"city": 'It\'s "x"\n... é', "near": [{"km": 1.5}, {"stops": ["a", "b"]}]}),
        "tools": [tool("f", city={"type": "string", "default": "Oslo"})],
        "chat_template_kwargs": {"mood": "calm"},
        "sampling_params": {"max_tokens": 2, "stop": ["zzz", "yyy"]},
    },
    {
        "messages": calling("g", {"days": [1, -20], "hot": True}),
        "tools": [tool("g", days={"type": "array"})],
        "chat_template_kwargs": {"enable_thinking": False},
        "sampling_params": {"temperature": 0.5},
    },
    {"messages": calling("h", {})},
]


def write_with_pandas(folder):
    pd.DataFrame(AGENTS).to_csv(folder / "lists.csv", index=False)
    pq.write_table(pa.Table.from_pylist(AGENTS), folder / "in.parquet")
    frame = pd.read_parquet(folder / "in.parquet")
    frame.to_csv(folder / "arrays.csv")
    frame.rename(columns={"messages": "prompt"}).to_csv(folder / "prompt.tsv", sep="\t")
    return "lists.csv", "in.parquet", "arrays.csv", "prompt.tsv"


def write_with_datasets(folder):
    import datasets

    data = datasets.Dataset.from_list(AGENTS)
    data.to_csv(folder / "d.csv")
    data.to_parquet(folder / "d.parquet")
    data.to_json(folder / "d.jsonl")
    return "d.csv", "d.parquet", "d.jsonl"


@pytest.mark.parametrize("write", [write_with_pandas, pytest.param(write_with_datasets, marks=pytest.mark.slow)])
def test_a_chat_gives_the_same_prompt_from_every_file(job, run, write):
    expected = run(AGENTS)
    assert expected[1].endswith('assistant:  function g#{"days": [1, -20], "hot": true}\ntool: 4')
    for name in write(job.folder):
        assert run(name) == expected, name
        assert [record["completion_tokens"] for record in job.records()] == [2, 4, 4]


@pytest.mark.slow
def test_objects_that_datasets_keeps_as_json_text_are_read(job, run):
    import datasets

    def asking(*contents):
        return {"messages": [{"role": "user", "content": content} for content in contents]}

    def schema(name):
        return {"type": "object", "properties": {name: {"const": None}}, "required": [name]}

    text, thought = {"type": "text", "text": "Hi"}, {"type": "thinking", "thinking": "Hm"}
    sets = {
        "turns": AGENTS,
        "prompts": [{"prompt": row["messages"]} for row in AGENTS],
        "contents": [asking([text]), asking("a", "b"), asking('"x" é/')],
        "parts": [asking([thought, text])],
        "schemas": [{"prompt": "a", "guided_json": schema(name), "max_tokens": 20} for name in "xy"],
    }
    for name, rows in sets.items():
        expected = run(rows)
        answers = [record["text"] for record in job.records()] if name == "schemas" else None
        data = datasets.Dataset.from_json(str(job.input), cache_dir=job.folder / name)
        assert "Json" in str(data.features), name
        for write, file in (data.to_csv, "d.csv"), (data.to_parquet, "d.parquet"), (data.to_json, "d.jsonl"):
            write(job.folder / file)
            assert run(file) == expected, (name, file)
            assert not answers or [record["text"] for record in job.records()] == answers


def test_turns_and_schemas_may_be_json_text_but_a_users_quotes_are_text(job, run):
    spelt = tool("f")
    spelt["function"]["parameters"]["properties"] = json.dumps({"a": {"type": "null"}})
    quoted = [{"role": "user", "content": '"Hi"'}]
    cells = [str([json.dumps(HI[0])] * 2).replace("', '", "'\n '"), str(quoted), str(['{"a": 1}'])]
    pd.DataFrame({"prompt": cells, "tools": [[spelt], None, None]}).to_csv(job.folder / "in.csv")
    rows = [{"messages": HI * 2, "tools": [tool("f", a={"type": "null"})]}, {"messages": quoted}, {"prompt": cells[2]}]
    assert run("in.csv") == run(rows)


def test_a_parquet_schema_may_mean_null(job, run):
    schema = {"type": "object", "properties": {"x": {"const": None}}, "required": ["x"]}
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    rows = [
        {"prompt": "a", "Guided JSON": schema, "max_tokens": 20},
        {"prompt": "a", "sampling_params": {"structured_outputs": {"json": schema}, "max_tokens": 20}},
        chat(response_format=wrapped, max_tokens=20),
    ]
    for number, row in enumerate(rows):
        pq.write_table(pa.Table.from_pylist([row]), job.folder / f"{number}.parquet")
    job.infer_inline("run", "0.parquet", "1.parquet", "2.parquet", "-m", job.model, "-o", job.output)
    *native, reply = job.records()
    texts = [*(record["text"] for record in native), body_of(reply)["choices"][0]["message"]["content"]]
    assert list(map(json.loads, texts)) == [{"x": None}] * 3


def test_a_parquet_tool_keeps_the_nulls_that_are_meant_and_no_others(job, run):
    kinds = {"type": ["string"], "default": "a"}, {"type": ["string"]}, {"type": ["string", "null"], "default": None}
    rows = [{"prompt": "a", "tools": [tool("f", a=kind, b={"const": None})]} for kind in kinds]
    pq.write_table(pa.Table.from_pylist(rows), job.folder / "in.parquet")
    assert run("in.parquet") == run(rows)


def test_a_null_that_is_meant_stays(job, run):
    arguments = {"a": None, "b": [None, 1]}
    pq.write_table(pa.table({"messages": [calling("f", json.dumps(arguments))]}), job.folder / "text.parquet")
    as_json = pa.array([json.dumps(calling("f", arguments))], pa.json_())
    pq.write_table(pa.table({"messages": as_json}), job.folder / "json.parquet")
    pd.DataFrame({"messages": [calling("f", arguments)]}).to_csv(job.folder / "in.csv")
    unset = [HI[0] | {"tool_calls": None}, *calling("f", arguments)[1:]]
    for source in (
        [{"messages": calling("f", arguments)}],
        [{"messages": unset}],
        "text.parquet",
        "json.parquet",
        "in.csv",
    ):
        assert '{"a": null, "b": [null, 1]}' in run(source)[0]


def test_padding_reaches_neither_a_template_nor_a_request_and_stays_in_the_record(job, run):
    pq.write_table(pa.table({"facts": [{"a": 1}, {"b": [{"c": 2}, {"d": 3}]}]}), job.folder / "in.parquet")
    assert run("in.parquet", "--template", "{{ facts }}") == ['user: {"a": 1}', 'user: {"b": [{"c": 2}, {"d": 3}]}']
    assert job.records()[0]["input"] == {"facts": {"a": 1, "b": None}}
    assert run("in.parquet", "--template", "{{ facts.a }}", expect=3) == ["user: 1"]
    assert "`facts.a` is missing, null" in errors(job)[1]
    requests = [chat(messages=row["messages"]) for row in AGENTS]
    pq.write_table(pa.Table.from_pylist(requests), job.folder / "requests.parquet")
    assert run("requests.parquet") == run(requests)


def test_only_a_whole_chat_in_a_cell_is_one(job, run):
    texts = ["[1 2 3]", "[]", "[{'a': 1}, ...]", "[{'role': 'admin', 'content': 'x'}]", f"{HI} Is this valid?"]
    texts += ["[{'input': 'a', 'output': 'b'}]", "[{'role': 'user', 'content': oops}] Why not?"]
    dated = "[{'role': 'user', 'content': 'Hi', 'at': datetime.datetime(2024, 1, 2, tzinfo=<UTC>), 'p': nan}]"
    long = pa.array([HI * 1001]).to_pandas()
    damaged = [str(long[0]), str(HI)[:30] + "...", str(HI)[:12] + "...", str(HI)[:-2]]
    with (job.folder / "in.csv").open("w") as file:
        csv.writer(file).writerows([cell] for cell in ["prompt", *texts, json.dumps(HI), dated, *damaged])
    assert run("in.csv", expect=3) == [f"user: {text}" for text in [*texts, "Hi", "Hi"]]
    assert all("shortened with `...`" in error for error in errors(job)[-4:])
    job.infer_inline("retry", job.output, "--template", "{{ prompt }}")
    assert errors(job) == [None] * 13
    assert run([{"prompt": json.dumps(HI)}]) == [f"user: {json.dumps(HI)}"]


def test_a_prompt_field_that_is_named_for_a_chat_may_hold_text(run):
    texts = ["[...] A: hi", '["hi", "yo"]', '[{"speaker":"Alice","text":"hi"}]', '{"a": 1}', "[1, 2]"]
    chats = [json.dumps(HI), '[{"human": "Hi", "assistant": "Yes"}]']
    rows = [{"conversation": cell} for cell in texts + chats]
    expected = [f"user: {text}" for text in [*texts, "Hi", "Hi"]]
    assert run(rows, "--prompt-field", "conversation", "--last-turn", "answer") == expected


def test_raw_leaves_a_cell_that_spells_a_chat_as_typed(job, run):
    pd.DataFrame({"prompt": [HI, None], "messages": [None, HI]}).to_csv(job.folder / "in.csv")
    assert run("in.csv", "--raw") == [f"<s>{HI}", "user: Hi"]


def test_duckdbs_chats_in_csv_are_an_error_and_run_from_its_parquet(job, run):
    import duckdb

    other = [{"role": "user", "content": "Yes, it's"}]
    table = duckdb.from_arrow(pa.table({"prompt": [HI, other, None], "messages": [None, None, HI]}))
    table.write_csv(str(job.folder / "in.csv"))
    assert run("in.csv", expect=3) == []
    assert ["as DuckDB prints" in error and "or Parquet" in error for error in errors(job)] == [True] * 3
    table.write_parquet(str(job.folder / "in.parquet"))
    assert run("in.parquet") == ["user: Hi", "user: Yes, it's", "user: Hi"]


@pytest.mark.parametrize("effort", ["It took me a long time", 3])
def test_an_effort_that_is_no_known_word_is_ambiguous(job, run, effort):
    rows = [{"prompt": "Hi", "Reasoning Effort": each} for each in ("High", effort)]
    run(rows, expect=2)
    assert "line 2: the column `reasoning_effort` holds" in job.said
    assert run(rows, "--no-row-settings") == ["user: Hi"] * 2
    if isinstance(effort, str):
        assert run(rows, "--row-settings") == [f"[{each},True,]\nuser: Hi" for each in ("high", effort)]


def test_token_ids_that_numpy_shortened_are_an_error(job, run):
    pa.table({"prompt_token_ids": [[70, 5], [70] * 1001]}).to_pandas().to_csv(job.folder / "in.csv")
    assert run("in.csv", expect=3) == ["g&"]
    assert "shortened with `...`" in errors(job)[1]


@pytest.mark.parametrize("layout", ["lines", None, 0, 2])
def test_nan_is_null(job, run, layout):
    frame = pd.DataFrame({"prompt": ['NaN "Infinity"', "b"], "score": [None, float("-inf")], "max_tokens": [2, None]})
    rows = frame.to_dict("records")
    job.put("in.json", "\n".join(map(json.dumps, rows)) if layout == "lines" else json.dumps(rows, indent=layout))
    assert run("in.json") == ['user: NaN "Infinity"', "user: b"]
    assert [(record["input"]["score"], record["completion_tokens"]) for record in job.records()] == [
        (None, 2),
        (None, 4),
    ]


def test_infinity_does_not_unset_a_setting(job, run):
    banned = {"logit_bias": {"5": float("-inf")}}
    assert run([{"prompt": "a"} | banned, chat(**banned)], expect=3) == []
    assert all("holds Infinity" in error for error in errors(job))


def test_rays_sampling_params_are_honoured_or_named(job, run):
    usual = {"max_tokens": 3, "n": 2, "temperature": 1, "detokenize": False, "skip_special_tokens": True}
    odd = [{"bad_words": ["x"], "max_tokens": 1}, {"guided_decoding": {"regex": "("}}, "many"]
    rows = [{"prompt": "a", "max_tokens": 9, "sampling_params": each} for each in (usual, *odd)]
    run(rows, expect=3)
    assert job.records()[0]["completion_tokens"] == 6
    assert [record["error"]["code"] for record in job.records()[1:]] == ["unsupported_field", *["invalid_setting"] * 2]
    assert "infer retry OUT --ignore-field bad_words" in errors(job)[1]
    run(rows[1:2], "--ignore-field", "bad_words")
    assert job.records()[0]["completion_tokens"] == 1
    run(rows, "--no-row-settings")
    assert {record["completion_tokens"] for record in job.records()} == {4}


def test_a_prompt_and_an_id_may_be_nested(job, run):
    rows = [{"Ask": {"chat": HI, "turns": ["a", "b"], "raw": b"c", "png": b"\xff"}, "meta": {"key": 7}}]
    pq.write_table(pa.Table.from_pylist(rows), job.folder / "in.parquet")
    frame = pd.read_parquet(job.folder / "in.parquet")
    frame.assign(Ask=[{"chat": frame.Ask[0]["chat"]}]).to_csv(job.folder / "in.csv")
    for source, field, text in [
        ("in.parquet", "ask.chat", "Hi"),
        ("in.parquet", "ask.turns.1", "b"),
        ("in.parquet", "ask.raw", "c"),
        ("in.csv", "ask.chat", "Hi"),
        ([{"a.b": "flat", "a": {"b": "nested"}, "meta.key": 7}], "a.b", "flat"),
    ]:
        assert run(source, "--prompt-field", field, "--id-field", "meta.key") == [f"user: {text}"]
        assert job.records()[0]["id"] == 7
    for options in ("--prompt-field", "ask.chats"), ("--prompt-field", "ask.chat", "--id-field", "meta.keys"):
        run("in.parquet", *options, expect=2)
        assert f"has `{options[-1]}`" in job.said


def turns(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def test_sharegpt_in_full(job, run):
    spellings = [
        '{"name": "f", "arguments": {"a": "it\'s"}}',
        '[{"name": "f", "arguments": "{\\"a\\": \\"it\'s\\"}"}]',
        """<functioncall> {"name": "f", "arguments": '{"a": "it's"}'} <|endoftext|>""",
        '<tool_call>\n{"name": "f", "arguments": {"a": "it\'s"}}\n</tool_call>',
    ]
    beside = {"system": "Be", "tools": json.dumps([{"name": "f"}])}
    rows = [
        {"conversations": turns(("human", "Hi"), ("function_call", call), ("observation", "4"), ("gpt", "Four"))}
        | beside
        for call in spellings
    ]
    others = turns(("Human", "Hi"), ("function-call", spellings[0]), ("function_response", 4))
    rows.append({"Conversation": others, "System Prompt": "Be", "tools": ['{"name": "f"}']})
    called = 'assistant:  function f#call00001{"a": "it\'s"}\ntool f#call00001: 4'
    expected = f'tools [{{"name": "f"}}]\nsystem: Be\nuser: Hi\n{called}'
    assert run(rows, "--last-turn", "answer", "--system", "Other") == [expected] * 5
    assert "kept as data" not in job.said
    assert run(rows[:1], "--last-turn", "answer", "--prompt-field", "conversations") == [expected]
    assert run(rows[:1], "--last-turn", "answer", "--no-row-settings") == [f"user: Hi\n{called}"]


def test_sharegpts_turns_become_whole_messages(job, run):
    two = '<think>Hm</think>[{"name": "f", "arguments": {}}, {"name": "g"}]'
    agent = turns(("human", "Hi"), ("gpt", "Wait"), ("function_call", two), ("observation", "1"), ("tool", {"x": 2}))
    rows = [
        {"conversations": agent, "system": "", "tools": ""},
        {"conversations": turns(("system", "Own"), ("human", "Hi")), "system": "Be", "tools": "[]"},
        {"messages": [*HI, {"role": "observation", "content": "a role of the template's"}], "system": "is data"},
        {"conversations": turns(("human", "Hi"), ("function_call", "f(1)"), ("observation", "1"))},
    ]
    assert run(rows, expect=3) == [
        "user: Hi\nassistant: (Hm)Wait function f#call00001{} function g#call00002{}\n"
        'tool f#call00001: 1\ntool g#call00002: {"x": 2}',
        "system: Own\nuser: Hi",
        "user: Hi\nobservation: a role of the template's",
    ]
    assert "message 2 has the call 'f(1)'" in errors(job)[3]


def test_other_providers_batch_lines_run(job, run):
    system, parts = [{"role": "system", "content": "Be"}], [{"text": "Hi"}]
    anthropic = {"system": [{"type": "text", "text": "Be"}], "messages": HI, "max_tokens": 2, "stop_sequences": ["zz"]}
    gemini = {"systemInstruction": {"parts": [{"text": "Be"}]}, "contents": [{"parts": parts}]}
    nova = {"system": [{"text": "Be"}], "messages": [{"role": "user", "content": parts}]}
    rows = [
        {"custom_id": "0", "body": {"messages": system + HI, "max_tokens": 2, "random_seed": 3, "safe_prompt": False}},
        {"custom_id": "1", "params": anthropic},
        {"key": "2", "request": gemini | {"generationConfig": {"maxOutputTokens": 2, "topK": 1}}},
        {"recordId": "3", "modelInput": anthropic | {"anthropic_version": "bedrock-2023-05-31"}},
        {"recordId": "4", "modelInput": nova | {"inferenceConfig": {"maxTokens": 2}}},
        {"custom_id": "5", "body": {"prompt": "Hi", "max_tokens": 2}},
    ]
    assert run(rows) == ["system: Be\nuser: Hi"] * 5 + ["<s>Hi"]
    assert [reply["custom_id"] for reply in job.records()] == list("012345")
    assert {body_of(reply)["usage"]["completion_tokens"] for reply in job.records()} == {2}


def test_anthropics_tools_run_and_what_cannot_is_named(job, run):
    use, result = {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}, {"type": "tool_result"}
    history = [*HI, {"role": "assistant", "content": [use]}]
    history.append({"role": "user", "content": [result | {"tool_use_id": "t", "content": "4"}]})
    tools = {"tools": [{"name": "f", "input_schema": {"type": "object"}}], "tool_choice": {"type": "auto"}}
    rows = [
        {"custom_id": "a", "params": {"messages": history} | tools},
        {"custom_id": "b", "params": {"messages": HI, "thinking": {"type": "enabled", "budget_tokens": 9}}},
        {"key": "c", "request": {"contents": [{"parts": [{"fileData": {"fileUri": "x"}}]}]}},
        {"recordId": "d", "modelInput": {"inputText": "Hi"}},
        {"custom_id": "e", "body": {"input": "Hi"}},
    ]
    assert run(rows, expect=3) == [
        'tools [{"name": "f", "parameters": {"type": "object"}}]\n'
        'user: Hi\nassistant:  function f#t{"a": 1}\ntool f#t: 4'
    ]
    for error, cause in zip(errors(job)[1:], ["`thinking`", "a file", "`messages`", "embedding"], strict=True):
        assert cause in error


def test_a_rows_variables_reach_the_template(job, run):
    rows = [
        chat(reasoning_effort="high"),
        responses(reasoning={"effort": "none", "summary": "auto"}),
        {"prompt": "Hi", "Reasoning Effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": HI, "chat_template_kwargs": {"mood": "<|end|>"}},
        {"prompt": "Hi"},
        *({"prompt": "Hi", "chat_template_kwargs": {name: []}} for name in ("messages", "tools", "eos_token")),
        chat(chat_template_kwargs={"add_generation_prompt": False}),
    ]
    heads = ["high,True,job", "none,False,job", "low,False,job", ",,<|end|>", ",,job"]
    assert run(rows, "--chat-template-kwargs", '{"mood": "job"}', expect=3) == [f"[{head}]\nuser: Hi" for head in heads]
    spelt, plain = (record["prompt_tokens"] for record in job.records()[3:5])
    assert spelt - plain == len("<|end|>") - len("job")
    assert all("may not set" in error for error in errors(job)[5:])


def test_text_parts_are_joined_with_a_newline_only_in_a_request(run):
    asked = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert run([chat(messages=asked), responses(input=asked), {"messages": asked}]) == [*["user: a\nb"] * 2, "user: ab"]


def test_earlier_reasoning_and_calls_come_out_in_one_form(run):
    text, function = {"type": "text", "text": "Yes"}, {"name": "f", "arguments": '{"a": 1}'}
    forms = [
        ({"content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, text]}, "(Hm)Yes"),
        ({"content": [{"type": "thinking", "thinking": [text | {"text": "Hm"}]}, text]}, "(Hm)Yes"),
        ({"content": [{"type": "reasoning", "text": "Hm"}]}, "(Hm)"),
        ({"content": None, "reasoning": "Hm", "refusal": None}, "(Hm)"),
        ({"content": None, "tool_calls": []}, ""),
        ({"tool_calls": [function]}, ' function f#{"a": 1}'),
        ({"tool_calls": json.dumps([{"id": "c", "function": function}])}, ' function f#c{"a": 1}'),
        ({"content": None, "function_call": function}, ' function f#call00001{"a": 1}'),
    ]
    rows = [{"messages": [*HI, {"role": "assistant"} | form, GO_ON]} for form, _ in forms]
    assert run(rows) == [f"user: Hi\nassistant: {shown}\nuser: So?" for _, shown in forms]


def test_our_own_replies_can_be_fed_back(run):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    record = {"index": 0, "id": "r", "error": None, "prompt_tokens": 1, "completion_tokens": 1, "reasoning": "Hm"}
    record |= {"finish_reason": "stop", "stop_reason": None, "tool_calls": [call]}
    rows = []
    for text in ("", "Yes"):
        message, items = (
            body_of(reply_to(record | {"text": text, "reply": {"url": each["url"], "model": "m", "repeated": {}}}))
            for each in (chat(), responses())
        )
        rows += [chat(messages=[*HI, message["choices"][0]["message"], GO_ON])]
        rows += [responses(input=[*HI, *items["output"], GO_ON])]
    shown = 'user: Hi\nassistant: (Hm)%s function f#c{"a": 1}\nuser: So?'
    assert run(rows) == [shown % text for text in ("", "", "Yes", "Yes")]
