"""A template gets what transformers gives it, and messages in another form only where it cannot read those."""

import copy

import pytest

from infer.engine.core.errors import BadRow
from support.templates import ASK, TOOLS, answer, call, prompt_of, result, template, transformers_prompt

OFFER = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
FAIL = "{{ raise_exception('no') }}"


def each_call(body):
    return "{% for c in m.tool_calls or [] %}" + body + "{% endfor %}"


CALLS = each_call("{{ c.function.name }}{{ c.function.arguments | tojson }}")


def turns(source, *messages, **options):
    """The prompt after its first question. Rendering must leave the row's messages as they were."""
    chat = [ASK, *messages]
    before = copy.deepcopy(chat)
    text = prompt_of(source, chat, **options)
    assert chat == before
    return text.partition("Q<|end|>")[2].removesuffix("<|assistant|>")


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize(
    "body",
    [
        *("({{ m.%s }}){{ m.content }}" % key for key in ("reasoning", "reasoning_content", "thinking", "thought")),  # noqa: UP031
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '(' ~ p.thinking ~ ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content.blocks %}"
        "{{ '(' ~ b.text ~ ')' if b.type == 'thoughts' else b.text }}{% endfor %}{% endif %}",
    ],
)
def test_earlier_reasoning_reaches_the_template_wherever_it_looks(body, given):
    assert turns(template(body), answer("A", **{given: "T"}), ASK) == "<|assistant|>(T)A<|end|><|user|>Q<|end|>"


@pytest.mark.parametrize(
    "source",
    [
        template(),  # it would print parts as a Python list
        template("{{ m.content if m.content is string else m.content | tojson }}"),
        template("{{ m.thinking }}{{ m.content }}" + CALLS, "{{ m.name or m.role }}{{ m.content }}"),
        template(
            "{{ m.reasoning_content if loop.revindex < 4 }}{{ m.content }}" + each_call("{{ c | tojson(false, 1) }}")
        ),
        template("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ m.content }}{% endgeneration %}{{ x }}"),
    ],
)
def test_a_template_that_reads_transformers_form_gets_it(source):
    chat = [ASK, answer("A", reasoning="T"), ASK]
    if "tool_calls" in source:
        chat += [answer("B", reasoning="U", tool_calls=[call(), call(id="mine")]), result("2"), result("3")]
    assert prompt_of(source, chat) == transformers_prompt(source, chat)


def test_an_empty_list_of_calls_is_no_call():
    source = template("{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}{% endif %}{{ m.content }}")
    assert prompt_of(source, [ASK, answer("A", tool_calls=[]), ASK]) == prompt_of(source, [ASK, answer("A"), ASK])


@pytest.mark.parametrize("body", ["{{ m.content[0].text + '' }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"])
@pytest.mark.parametrize("last", [[ASK], []])
def test_a_template_that_reads_only_parts_gets_them(body, last):
    chat = [{"role": "system", "content": "S"}, ASK, answer("A"), *last]
    assert prompt_of(template(body, body), chat) == prompt_of(template(), chat)


@pytest.mark.parametrize(
    "body",
    [
        each_call("{{ c.function.name + c.function.arguments }}"),
        each_call("{{ c.function.name }}{{ c.function.arguments }}"),
        each_call("{{ c.function.name }}{{ dict(c.function.arguments.items()) | tojson }}"),
        "{% if m.content is none %}" + each_call("{{ c.function.name + c.function.arguments }}") + "{% endif %}",
        "{{ m.content + '' }}" + CALLS,
        "{% set seen = [] %}" + each_call("{% set _ = seen.append(c.function) %}")
        + "{% for f in seen %}{{ f.name }}{{ f.arguments | tojson }}{% endfor %}",
    ],
)  # fmt: skip
def test_a_calls_arguments_are_printed_as_json_whichever_form_is_read(body):
    text = turns(template(body), answer(tool_calls=[call()]), result("2"))
    assert text == '<|assistant|>add{"a": 1}<|end|><|tool|>2<|end|>'


def test_a_template_cannot_change_a_rows_lists():
    with pytest.raises(BadRow, match="unsafe"):
        prompt_of("{{ messages.append(1) }}", [ASK])


def test_a_calling_turn_keeps_its_text_and_reasoning_where_the_template_takes_only_one():
    reply = answer("A", reasoning="T", tool_calls=[call()])
    either = "{% if m.content and m.thinking and m.tool_calls %}" + FAIL + "{% endif %}{{ m.thinking }}{{ m.content }}"
    assert turns(template(either + CALLS), reply, result("2")).startswith('<|assistant|>T\n\nAadd{"a": 1}<|end|>')
    text_or_calls = "{% if m.content %}{{ m.content }}{% else %}" + CALLS + "{% endif %}"
    assert turns(template(text_or_calls), reply, result("2")).startswith("<|assistant|>A<|end|><|assistant|>add{")


@pytest.mark.parametrize(
    "body",
    [
        "{% if m.tool_calls | length > 1 %}" + FAIL + "{% endif %}" + CALLS,
        CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    ],
)
def test_calls_get_a_turn_each_where_a_turn_holds_one(body):
    calls = answer(tool_calls=[call(id="x"), call("sub", id="y")])
    text = turns(template(body), calls, result("0", tool_call_id="y"), result("2", tool_call_id="x"))
    assert text == '<|assistant|>add{"a": 1}<|end|><|tool|>2<|end|><|assistant|>sub{"a": 1}<|end|><|tool|>0<|end|>'


@pytest.mark.parametrize("ids", [(None, None), ("call_abcdefghijklmnop", "call_2")])
def test_ids_are_made_for_a_template_that_insists_on_nine_characters(ids):
    nine = "{% if ID | length != 9 %}" + FAIL + "{% endif %}{{ ID }}"
    other = "{% if m.role == 'tool' %}" + nine.replace("ID", "m.tool_call_id") + "{% endif %}{{ m.content }}"
    source = template(CALLS + each_call(nine.replace("ID", "c.id")), other)
    calls = answer(tool_calls=[*(call(id=each) for each in ids), call(id="ninechars")])
    text = turns(source, calls, *(result("!", tool_call_id=each) for each in (*ids, "ninechars")))
    results = "<|tool|>call00000!<|end|><|tool|>call00001!<|end|><|tool|>ninechars!<|end|>"
    assert text.endswith("call00000call00001ninechars<|end|>" + results)


@pytest.mark.parametrize(
    "name",
    [
        "{{ m.name }}",
        "{{ m.name + '' }}",
        "{% for c in messages[1].tool_calls if c.id == m.tool_call_id %}{{ c.function.name }}{% endfor %}",
    ],
)
def test_results_without_ids_or_names_answer_the_calls_in_order(name):
    source = template(CALLS, "{% if m.role == 'tool' %}" + name + "{% endif %}{{ m.content }}")
    text = turns(source, answer(tool_calls=[call(), call("sub")]), result("2"), result("0"))
    assert text.endswith("<|tool|>add2<|end|><|tool|>sub0<|end|>")


def test_a_template_that_prints_only_a_calls_id_gets_the_name_in_it():
    other = "{{ m.tool_call_id }}{{ m.content }}"
    source = template(each_call("{{ c.id }}{{ c.function.arguments | tojson }}"), other)
    text = turns(source, answer(tool_calls=[call(id="x")]), result("2", tool_call_id="x"))
    assert text == '<|assistant|>functions.add:0{"a": 1}<|end|><|tool|>functions.add:02<|end|>'


@pytest.mark.parametrize(
    ("instructions", "written"),
    [
        ("Call within <tool_call></tool_call>.", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'),
        ("Answer with <|tool_call|> and a list.", '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]'),
    ],
)
def test_calls_that_a_template_does_not_read_are_written_as_its_instructions_show(instructions, written):
    source = template(head=OFFER + "{% if tools %}" + instructions + "{% endif %}")
    text = turns(source, answer("A", tool_calls=[call()]), result("2"), tools=TOOLS)
    assert text == f"<|assistant|>A\n{written}<|end|><|tool|>2<|end|>"


def test_calls_in_a_form_that_nothing_shows_are_an_error():
    with pytest.raises(BadRow, match=r"leaves out the `tool_calls` of message 2. Put them in its content"):
        turns(template(head=OFFER), answer(tool_calls=[call()]), result("2"), tools=TOOLS)
    assert "add(a=1)" in turns(template(head=OFFER), answer("add(a=1)"), result("2"), tools=TOOLS)


def test_a_bare_tool_is_completed_only_for_a_template_that_needs_it():
    bare = [{"type": "function", "function": {"name": "now"}}]
    strict = "{% for t in tools %}{{ t.function.name + t.function.description }}{{ t.function.parameters.properties }}"
    assert prompt_of(template(head=strict + "{% endfor %}"), [ASK], tools=bare).startswith("now{}<|user|>")
    lenient = template(head="{{ tools | tojson }}")
    assert prompt_of(lenient, [ASK], tools=bare) == transformers_prompt(lenient, [ASK], tools=bare)


def test_a_system_message_that_is_printed_only_with_a_final_question_is_not_lost():
    other = "{{ system ~ '\n\n' if system and loop.last and m.role == 'user' }}{{ m.content }}"
    head = "{% set system = messages[0].content if messages[0].role == 'system' %}"
    source = template(other=other, head=head + "{% set messages = messages[1:] if system else messages %}")
    system = {"role": "system", "content": "S"}
    assert prompt_of(source, [system, ASK, answer("A")]) == prompt_of(source, [system, ASK]) + "A"
