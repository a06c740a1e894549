"""Placeholders that will not be filled in are warned of, and other braces are not."""

import json

import pytest

from infer.jobs.requests import placeholders

COLUMNS = ["question", "answer", "a", "b", "Review Text", "price (EUR)", "input", "choices"]


@pytest.mark.parametrize(
    ("source", "meant"),
    [
        ("{{ a }} Q: {question}", "{{ question }}"),
        ("Q:\\n{ Question }", "{{ Question }}"),
        ("{a}{b}", "{{ a }}"),
        ("{questoin}", "{{ questoin }}"),
        ("{other} {review_text}", "{{ review_text }}"),
        ("{price (EUR):.2f}", "{{ row['price (EUR)'] }}"),
        ("{input.question}", "{{ input.question }}"),
        ("{choices[0]}", "{{ choices[0] }}"),
        ('{"q": "{question}"}', "{{ question }}"),
        (r"\boxed{answer} for ${question}", "{{ question }}"),
    ],
)
def test_a_name_in_single_braces_is_found(source, meant):
    assert placeholders.in_jinja(placeholders.first_in_braces(source, COLUMNS)) == meant


@pytest.mark.parametrize(
    "source",
    [
        *("{{question}}", "{{ {'a': b}.a }}", "{% raw %}{question}{% endraw %}", "{# {question} #}", "{}", "{0}"),
        *('{"answer": {"a": 1}}', "{answer: 1}", "{answer:1}", "{a, b}", "the set {x}", "function() { return }"),
        *(r"\boxed{answer}", r"\frac{a}{b}", r"\frac{\sqrt{a}}{b}", r"\sqrt[3]{a}", "x^{a} y_{max}", r"\sum_{a}^{b}"),
        *(r"\begin{align} \end{align}", r"\{a\}", r"\text{{{ question }}}", r"\log_{b}"),
    ],
)
def test_jinja_json_and_latex_are_not(source):
    assert placeholders.first_in_braces(source, COLUMNS) is None


def chat(*contents):
    return json.dumps([{"role": "user", "content": content} for content in contents])


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (["--template", "{{ a }} {question}"], "--template has {question}, which reaches the model as typed. For the"),
        (["--messages", chat("{other}", "{{ a }} {question}")], "message 2 of --messages has {question}"),
        (["--messages", chat("x^{{2}}", "{{ a }}")], "message 1 of --messages has {{2}}"),
        (["--system", "Answer {question}"], "--system is no template, so its {question} reaches"),
        (["--system", "Answer {{ question }}"], "write {{ question }} in a system message of --messages"),
        (["--label", "{{ a }}", "--label", "b"], "give --labels-field COLUMN"),
        (["--system", 'As {{"a": 1}} or {"a": {"b": 1}}', "--label", "{}", "--label", "{{1}}"], None),
    ],
)
def test_check_warns_of_them(job, options, warning):
    job.write([{"prompt": "p", "question": "q", "a": 1}])
    log = job.infer_inline("check", "in.jsonl", "-m", job.model, *options).stderr
    assert warning in log if warning else "as typed" not in log


def test_run_warns_too_and_a_template_with_no_column_gets_the_same_advice(job):
    job.write([{"question": "q", "a": 1}])
    assert "Write {question} as {{ question }}" in job.quick("--template", "Q: {question}", expect=2)
    assert "write {{ question }}" in job.quick("--template", "{{ a }}: {question}")
