"""A continued turn is rendered as transformers renders it, and its thinking is kept or the row fails."""

import pytest

from infer.engine.core.errors import BadRow
from support.templates import ASK, answer, call, prompt_of, template, transformers_prompt

STRIPS = template("{{ m.content.split('</think>')[-1] }}", asking="<think>\n")
STRIPS_AND_CLOSES = template("<think></think>{{ m.content.split('</think>')[-1] }}", asking="<think></think>")
RESPACES = template(
    "{% set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}"
    "<think>\n{{ (m.reasoning_content or inline) | trim }}\n</think>\n\n{{ m.content.split('</think>')[-1] | trim }}"
)
TRIMS = template("{{ '\n\n' + m.content | trim }}")


def continued(source, content, **fields):
    return prompt_of(source, [ASK, answer(content, **fields)]).removeprefix("<|user|>Q<|end|><|assistant|>")


@pytest.mark.parametrize("source", [template(), TRIMS, STRIPS, RESPACES])
@pytest.mark.parametrize("content", ["A", "A ", " A\n\n", "a < b"])
def test_a_prefill_has_the_blanks_that_transformers_gives_it(source, content):
    chat = [ASK, answer(content)]
    assert prompt_of(source, chat) == transformers_prompt(source, chat)


def test_the_templates_own_blanks_are_not_trimmed():
    assert continued(TRIMS, "") == "\n\n"
    assert continued(RESPACES, "<think>T</think>") == "<think>\nT\n</think>\n\n"


@pytest.mark.parametrize(
    ("source", "content", "expected"),
    [
        *[
            (source, content, content)
            for source in (template(), STRIPS, STRIPS_AND_CLOSES)
            for content in ("<think>Q</think>A", "<think>\nQ", "<think></think>")
        ],
        (STRIPS, "T</think>A", "<think>\nT</think>A"),
        (STRIPS, "</think>A", "<think>\n</think>A"),
        (STRIPS_AND_CLOSES, "T</think>A", "<think>T</think>A"),
        (RESPACES, "<think>T</think>A", "<think>\nT\n</think>\n\nA"),
        (RESPACES, "<think>\nT", "<think>\nT"),
        (template("{{ m.content.split('[FINAL]')[-1] }}"), "T[FINAL]A", "T[FINAL]A"),
        (template("{{ m.content | tojson }}"), 'say "A"', '"say \\"A\\"'),
    ],
)
def test_thinking_in_a_prefill_is_kept_and_opened_once(source, content, expected):
    assert continued(source, content) == expected


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_beside_a_prefill_is_kept_or_an_error(key):
    assert continued(RESPACES, "A", **{key: "Q"}) == "<think>\nQ\n</think>\n\nA"
    with pytest.raises(BadRow, match=r"leaves out the reasoning.* Write it at the start of `content`"):
        continued(STRIPS, "A", **{key: "Q"})
    assert continued(STRIPS, "<think>Q</think>A") == "<think>Q</think>A"


def test_a_turn_with_calls_is_not_continued_without_them():
    source = template("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    with pytest.raises(BadRow, match=r"has `tool_calls`.* Add the calls' results"):
        continued(source, "A", tool_calls=[call()])
    assert "add" in prompt_of(source, [ASK, answer("A", tool_calls=[call()]), {"role": "tool", "content": "2"}])
