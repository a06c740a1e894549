"""A model's calls are read in the syntax that its template shows, or its tools are refused."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher
from template_sweep import CALLS, TOOLS, outcome, sweep
from template_sweep import CASES as SWEPT

from infer.engine.core.errors import Refusal
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.structured.matchers import Matchers
from support import turn_templates
from support.fakes import Listener
from support.parrot import parrot_model, parroted, parser_for, question
from support.turn_templates import APERTUS, CALLERS, HARMONY, HERMES, LLAMA, TAGGED, calling

OSLO = [("get_weather", {"city": "Oslo"})]
CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'


def called(record):
    functions = [call["function"] for call in record["tool_calls"] or []]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def answers(folder, template, scripts, told=None, settings=None, **options):
    model = parrot_model(folder / "model", template, "".join(scripts), **settings or {})
    rows = [{"prompt": question(number)} for number in range(len(scripts))]
    return parroted(model, rows, scripts, told, **{"tools": TOOLS} | options)


@pytest.mark.parametrize("family", CALLERS)
def test_every_turn_that_transformers_renders_reads_back(tmp_path, family):
    outcomes, notes = sweep(CALLERS[family], tmp_path)
    assert notes == {}
    assert {outcomes[each] for each in ("plain", "call", "required", "result")} == {"read"}


def test_the_sweep_tells_a_call_that_came_back_as_text():
    record = {"error": None, "text": CALL, "tool_calls": None, "finish_reason": "stop"}
    assert outcome(SWEPT["call"], CALL, None, record) == "MISREAD"


def test_a_header_may_name_its_recipient_last_and_a_remark_may_come_first(tmp_path):
    call = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>junk'
    thought = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"
    remark = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    code = "<|channel|>analysis to=python code<|message|>print(1)<|call|>"
    records = answers(tmp_path, HARMONY, [call, thought + call, thought + remark + call, code])
    assert [(each["reasoning"], each["text"], called(each)) for each in records] == [
        (None, "", OSLO),
        ("Hmm", "", OSLO),
        ("Hmm", "One moment.", OSLO),
        (None, code.removesuffix("<|call|>"), []),
    ]


def test_python_is_read_whatever_the_template_shows(tmp_path):
    calls = (
        "[get_weather(city='São Paulo, SP', days=3, exact=True, hours=[6, 18], zip=\"01310\"), get_time(city='Oslo')]"
    )
    plain, tagged, other = answers(tmp_path, LLAMA, [calls, f"<|python_tag|>{calls}", "[range(stop=3)]"])
    assert (called(plain), called(tagged), plain["text"] + tagged["text"]) == (CALLS, CALLS, "")
    assert (called(other), other["text"]) == ([], "[range(stop=3)]")


def test_a_call_that_ends_the_turn_counts_though_the_thinking_was_never_closed(tmp_path):
    call = '<|tools_prefix|>[{"get_weather": {"city": "Oslo"}}]<|tools_suffix|>'
    made, mulled = answers(tmp_path, APERTUS, [f"<|inner_prefix|>Hmm{call}", f"<|inner_prefix|>Say {call} or not"])
    assert (made["reasoning"], called(made), called(mulled)) == ("Hmm", OSLO, [])


@pytest.mark.parametrize(
    ("template", "broken"),
    [
        (CALLERS["Mistral"], '[TOOL_CALLS]get_weather[ARGS]{"city": "Os'),
        (TAGGED, "<seed:tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>"),
        (CALLERS["Gemma 4"], '<|tool_call>call:get_weather{city:<|"|>Oslo}<tool_call|>'),
    ],
    ids=["in a string", "between arguments", "no closing quote"],
)
def test_a_broken_call_keeps_its_markers_and_is_warned_of(tmp_path, template, broken):
    (record,) = answers(tmp_path, template, [broken], told := Listener())
    assert (record["text"], record["tool_calls"]) == (broken, None)
    assert any("malformed or cut off" in each for each in told.messages)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (calling("<do>{{ f.name }} {{ f.arguments.values() | join(' ') }}</do>"), "<do>weather Oslo</do>"),
        (calling("{{ f | tojson }}", "<|end|><|other|>"), "only after <|end|>"),
        (turn_templates.template("<|assistant|>{{ m.content }}<|end|>"), "nothing in its files shows"),
    ],
    ids=["no keys", "after the turn's end", "no call"],
)
def test_tools_whose_calls_would_not_read_back_are_refused_unless_one_is_required(tmp_path, template, reason):
    with pytest.raises(Refusal, match="tool calls cannot be read") as refusal:
        answers(tmp_path, template, [""])
    assert reason in str(refusal.value)
    rows = [{"prompt": question(0), "tools": TOOLS}, {"prompt": question(0), "tools": TOOLS, "tool_choice": "required"}]
    refused, required = parroted(tmp_path / "model", rows, [f"[{CALL}]"])
    assert (refused["error"]["code"], called(required)) == ("unreadable_calls", OSLO)


def test_a_template_that_lists_no_tools_takes_them_from_the_system_message(tmp_path):
    template = HERMES.replace("{{ tools | tojson }}", "")
    with pytest.raises(Refusal, match="Describe each by name in the system message"):
        answers(tmp_path, template, [""])
    (record,) = answers(tmp_path, template, [f"<tool_call>{CALL}</tool_call>"], system="Use get_weather or get_time")
    assert called(record) == OSLO


def test_a_template_that_needs_tools_runs_with_them(tmp_path):
    (record,) = answers(tmp_path, "{{ tools | length }}" + HERMES, [f"<tool_call>{CALL}</tool_call>"])
    assert called(record) == OSLO


def test_a_response_template_is_read_by_transformers_parser(tmp_path):
    call = {"open_pattern": r"@@(?P<name>\w+)", "close": "@@", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {"open": "A:"}}
    settings = {"response_template": {"start_anchor": "<|assistant|>", "fields": fields}}
    template = turn_templates.template("<|assistant|>{{ m.content }}<|end|>")
    scripts = ["((Hmm))A: Four", '((Hmm))@@get_weather{"city": "Oslo"}@@', "((Hmm))Four"]
    records = answers(tmp_path, template, scripts, settings=settings)
    assert [(each["reasoning"], each["text"], called(each)) for each in records] == [
        ("Hmm", "Four", []),
        ("Hmm", "", OSLO),
        ("Hmm", "Four", []),
    ]
    (hurried,) = answers(tmp_path, template, ["((Hmm and hmm"], settings=settings, thinking_token_budget=3)
    assert hurried["reasoning"] == "Hmm"


UNIT = {"$ref": "#/$defs/unit"}
PARAMETERS = {
    "free": {"properties": {"note": {"type": "string"}, "n": {"type": "integer", "minimum": 0, "maximum": 9}}},
    "listed": {
        "properties": {
            "a": {"type": "boolean"},
            "unit": UNIT,
            "units": {"type": "array", "items": UNIT, "maxItems": 2},
        },
        "required": ["unit"],
        "$defs": {"unit": {"type": "string", "enum": ["7", "null", "a b"]}},
    },
    "bounded": {"properties": {"code": {"type": "string", "pattern": "^[0-9]{2}$"}}, "required": ["code"]},
    "none": None,
}


@pytest.mark.parametrize("family", CALLERS)
def test_whatever_the_grammar_of_a_required_call_allows_reads_back_as_valid_calls(tmp_path, family):
    parser, tokenizer = parser_for(CALLERS[family])
    matchers, rng = Matchers(tokenizer, None), random.Random(0)
    favoured = {tokenizer.token_to_id(each) for each in '"<>/}' + "\u010a"} | set(tokenizer.get_added_tokens_decoder())
    ended = 0
    for names in (["free", "listed", "none"], ["bounded"]):
        functions = {
            name: {"name": name} | ({"parameters": each} if (each := PARAMETERS[name]) else {}) for name in names
        }
        sampling = SamplingParams(**parser.constraint_for(functions, True))
        for _ in range(10):
            matcher, output = matchers.take(sampling), []
            while len(output) < 400 and not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.6)):
                allowed = [token for token, each in enumerate(matcher.compute_logit_bias()[:-1]) if each]
                output += rng.choices(allowed, [30 if token in favoured else 1 for token in allowed])
                assert matcher.consume_token(output[-1]), LLMatcher.get_error(matcher)
            if matcher.is_accepting():
                calls, rest = parser.calls_in(tokenizer.decode(output, skip_special_tokens=False), functions)
                assert (bool(calls), rest) == (True, "")
                ended += 1
                for name, arguments in calls:
                    jsonschema.validate(json.loads(arguments), PARAMETERS[name] or {"const": {}})
    assert ended >= 10


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (
            calling("{{ f.name }}<go to={{ f.name }}>{{ f.arguments | tojson }}", "<|call|>"),
            '<|call|>get_weather<go to=get_weather>{"city": "Oslo"}',
        ),
        (calling("«do»{{ f.name }} {{ f.arguments | tojson }}«done»"), '«do»get_weather {"city": "Oslo"}«done»'),
        (TAGGED, "<seed:tool_call><function=get_weather><parameter=city><![CDATA[Oslo]]></parameter></function>"),
    ],
    ids=["the name twice", "other brackets", "CDATA"],
)
def test_calls_of_other_shapes_are_read_after_text(tmp_path, template, call):
    (record,) = answers(tmp_path, template, [f"So{call}"])
    assert (record["text"], called(record)) == ("So", OSLO)


def test_a_call_is_read_from_a_channel_of_any_name(tmp_path):
    template = HARMONY.replace(" to=functions.{{ f.name }}<|channel|>commentary json", "<|channel|>run:{{ f.name }}")
    (record,) = answers(tmp_path, template, ['<|channel|>run:get_weather<|message|>{"city": "Oslo"}<|call|>'])
    assert (record["text"], called(record)) == ("", OSLO)


def test_a_model_with_channels_may_think_before_a_required_call(tmp_path):
    script = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant to=functions.get_weather"
    script += '<|channel|>commentary json<|message|>{"city": "Oslo"}'
    (record,) = answers(tmp_path, HARMONY, [script], tool_choice="required")
    assert (record["reasoning"], called(record)) == ("Hmm", OSLO)


def test_a_sample_of_code_is_no_call_and_what_is_left_of_a_call_is_told_from_text():
    functions, sample = {"f": {}}, "Write:\n```python\n[f(a=1)]\n```"
    llama, kimi = parser_for(LLAMA)[0], parser_for(CALLERS["Kimi"])[0]
    assert (llama.calls_in(sample, functions), llama.holds_a_broken_call(sample, functions)) == (([], sample), False)
    assert all(llama.holds_a_broken_call(each, functions) for each in ('{"name": "f", "parameters": {a', "[f(1)]"))
    assert kimi.holds_a_broken_call("<|call_begin|>functions.f:1<|arguments|>{a", functions)


def test_a_response_template_does_not_undo_what_the_chat_template_has_shown(tmp_path):
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
    settings = {"response_template": {"start_anchor": "<|assistant|>", "fields": fields}}
    scripts = ["<think>Hmm</think>Use <think> and </think> tags"]
    for template in (HERMES, turn_templates.ALWAYS_THINKS):
        (record,) = answers(tmp_path, template, scripts, settings=settings, tools=None)
        assert (record["reasoning"], record["text"]) == ("Hmm", "Use <think> and </think> tags")
