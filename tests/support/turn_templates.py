"""Chat templates of our own, one for each way in which models write thinking, answers and calls."""

_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def template(turn, asking="<|assistant|>", first="", end="<|end|>"):
    """`turn` writes an assistant's message `m`. A newline after a tag is kept."""
    text = (
        f"{first}{_TOOLS}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{turn}"
        f"{{% else %}}<|{{{{ m.role }}}}|>{{{{ m.content }}}}{end}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{asking}{{% endif %}}"
    )
    return text.replace("%}\n", "%}{{ '\\n' }}")


def calling(call, before="", between="", after="", thinking=_THINK, end="<|end|>", **options):
    """`call` writes the function `f`."""
    calls = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{{{ '' if loop.last else {between!r} }}}}"
    turn = f"{thinking}{{{{ m.content }}}}{{% if m.tool_calls %}}{before}{calls}{{% endfor %}}{after}{{% endif %}}"
    return template(f"<|assistant|>{turn}{end}", **options)


def each_argument(text):
    return f"{{% for key, value in f.arguments.items() %}}{text}{{% endfor %}}"


HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}{% for k in v %}"
    "{{ k }}:{{ show(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is iterable %}[{% for x in v %}"
    "{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HERMES = calling("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n")
COHERE = template(
    "<|assistant|>{% if m.thinking %}<|START_THINKING|>{{ m.thinking }}<|END_THINKING|>{% endif %}"
    "{% if m.tool_calls %}<|START_ACTION|>[{% for c in m.tool_calls %}"
    '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ c.function.name }}", '
    '"parameters": {{ c.function.arguments | tojson }}}{{ "" if loop.last else ", " }}{% endfor %}]<|END_ACTION|>'
    "{% else %}<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>{% endif %}<|end|>"
)
APERTUS = calling(
    '{"{{ f.name }}": {{ f.arguments | tojson }}}',
    *("<|tools_prefix|>[", ", ", "]<|tools_suffix|>"),
    thinking="{% if m.reasoning %}<|inner_prefix|>{{ m.reasoning }}<|inner_suffix|>{% endif %}",
)
TAGGED = calling(
    "<seed:tool_call>\n<function={{ f.name }}>\n"
    + each_argument(f"<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n")
    + "</function>\n</seed:tool_call>",
    thinking="{% if m.reasoning_content %}<seed:think>{{ m.reasoning_content }}</seed:think>\n{% endif %}",
)
LLAMA = calling(
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', between="; ", thinking=""
).replace("{{ m.content }}{% if m.tool_calls", "{{ '' if m.tool_calls else m.content }}{% if m.tool_calls")

CALLERS = {
    "Hermes": HERMES,
    "Llama 3": LLAMA,
    "gpt-oss": HARMONY,
    "Cohere": COHERE,
    "Apertus": APERTUS,
    "Seed-OSS": TAGGED,
    "Mistral": calling(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        thinking="{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}",
    ),
    "Gemma 4": calling(
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        thinking="{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        end="{{ '<|tool_response>' if m.tool_calls else '<|end|>' }}",
        first=_GEMMA_VALUE,
    ),
    "GLM": calling(
        "\n<tool_call>{{ f.name }}\n"
        + each_argument(f"<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n")
        + "</tool_call>",
        thinking="\n<think>{{ m.reasoning_content }}</think>{{ '\\n' if m.content }}",
    ),
    "Kimi": calling(
        "<|call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|arguments|>{{ f.arguments | tojson }}<|call_end|>",
        *("<|calls_begin|>", "", "<|calls_end|>"),
    ),
    "DeepSeek": calling(
        '<invoke name="{{ f.name }}">\n'
        + each_argument(f'<value name="{{{{ key }}}}" string="{{{{ value is string | tojson }}}}">{_VALUE}</value>\n')
        + "</invoke>\n",
        *("\n\n<calls>\n", "", "</calls>"),
    ),
    "Python": calling(
        "{{ f.name }}(" + each_argument("{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}") + ")",
        *("<|run|>[", ", ", "]<|ran|>"),
    ),
    "a message for each": template(
        "{% if m.reasoning %}<|assistant|> to=self<|body|>{{ m.reasoning }}<|more|>{% endif %}"
        "{% if m.content %}<|assistant|> to=user<|body|>{{ m.content }}{{ '<|more|>' if m.tool_calls else '<|end|>' }}"
        "{% endif %}{% for c in m.tool_calls %}<|assistant|> to={{ c.function.name }}<|body|>"
        "{{ c.function.arguments | tojson }}{{ '<|end|>' if loop.last else '<|more|>' }}{% endfor %}"
    ),
    "keys as tags": calling(
        "<do {{ f.name }}>" + each_argument(f"<v-{{{{ key }}}}>{_VALUE}</v-{{{{ key }}}}>") + "</do>",
        thinking="{% if m.reasoning %}<plan>{{ m.reasoning }}</plan>{% endif %}",
    ),
}

_PLAIN = "<|assistant|>{{ m.content }}<|end|>"
SWITCHED = template(_PLAIN, "<|assistant|>{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}")
ALWAYS_THINKS = template("<|assistant|>{{ m.content.split('</think>')[-1] }}<|end|>", "<|assistant|><think>\n")
STRIPS_ITS_OWN_TAGS = template("<|assistant|>{{ m.content.split('</mull>')[-1] }}<|end|>")
GRANITE = template(
    _PLAIN,
    first="{% if thinking %}<|system|>Think in <think></think>, answer in <response></response>.<|end|>{% endif %}",
)
