"""A retry's mending options stay with the rows that they helped, and with no others."""

import json
from itertools import permutations

import pytest

from support import models
from support.fakes import FAKE_MACHINERY
from support.openai import HI, chat

SMALL = "--max-model-len", 64
LONG = "x" * 99


def retry(job, *options, expect=0):
    return job.infer_inline("retry", job.output.name, *options, expect=expect, machinery=FAKE_MACHINERY).stderr


def codes(job):
    return [record["error"] and record["error"]["code"] for record in job.records()]


@pytest.mark.parametrize(
    "order", list(permutations(["--prompt-field=q", "--truncate=left", "--no-row-settings"])), ids="".join
)
def test_each_rows_advice_mends_it_in_any_order_and_changes_no_other(job, order):
    rows = [{"q": "a", "max_tokens": 2}, {"prompt": LONG, "q": "y" * 99, "max_tokens": 3}, {"prompt": "b", "N": 2}]
    job.put("in.jsonl", ["fine"])
    job.quick(*SMALL)
    job.write([*rows, {"prompt": ""}], "a")
    job.quick(*SMALL, expect=3)
    for option in order:
        retry(job, option, expect=3)
    *mended, empty = job.records()[1:]
    assert empty["error"]["code"] == "empty_prompt"

    own_options = ("--prompt-field=q", "--row-settings"), ("--truncate=left",), ("--no-row-settings",)
    for row, options, record in zip(rows, own_options, mended, strict=True):
        job.write([row])
        assert job.clean_run(*SMALL, *options) == [record | {"index": 0}]


@pytest.mark.parametrize(
    ("row", "steps"),
    [
        ({"q": LONG, "N": 2}, ["--prompt-field=q", "--no-row-settings", "--truncate=left"]),
        ({"q": LONG}, ["--truncate=left", "--template={{ other }}", "--template=Say {{ q }}", "--truncate=left"]),
        (chat(suffix="a", bad_words=["b"]), ["--ignore-field=suffix", "--prompt-field=q", "--ignore-field=bad_words"]),
        ({"messages": [{"role": "tool", "content": "4"}, *HI]}, ["--template={{ q }}", "--chat-template=whole.jinja"]),
    ],
)
def test_a_row_with_several_faults_is_mended_step_by_step_whatever_comes_between(job, row, steps):
    job.put("users.jinja", "{% for m in messages if m.role == 'user' %}<|user|>{{ m.content }}<|end|>{% endfor %}")
    job.put("whole.jinja", models.TEMPLATE)
    job.put("in.jsonl", ["fine"])
    job.quick(*SMALL, "--chat-template", "users.jinja")
    job.write([row], "a")
    job.quick(*SMALL, "--chat-template", "users.jinja", expect=3)
    for step in steps[:-1]:
        retry(job, step, expect=3)
    retry(job, steps[-1])
    assert codes(job) == [None, None]


def test_an_option_that_did_not_help_says_why_and_does_not_come_back_with_a_longer_context(job, prompts):
    job.write([{"prompt": LONG, "q": "y" * 200}])
    job.quick(*SMALL, expect=3)
    log = retry(job, "--prompt-field", "q", expect=3)
    assert "--truncate left). With this retry's options, the prompt has 204 tokens" in log
    retry(job, "--max-model-len", 256)
    assert prompts == [f"<s><|user|>{LONG}<|end|><|assistant|>"]


def test_a_row_that_has_an_answer_keeps_it_if_a_retrys_prompt_cannot_be_made(job):
    job.put("in.jsonl", ["a"])
    job.quick()
    before = job.records()
    assert "it has no `q`" in retry(job, "--finish-reason", "length", "--prompt-field", "q", "--max-tokens", 6)
    assert job.records() == before
    retry(job, "--finish-reason", "length", "--max-tokens", 8)
    assert job.records()[0]["completion_tokens"] == 8


SAVED_AS = {
    "jsonl": lambda texts: "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in texts),
    "json": lambda texts: json.dumps([{"prompt": text} for text in texts], ensure_ascii=False),
    "csv": lambda texts: "id,prompt\r\n" + "".join(f'{n},"{text}"\r\n' for n, text in enumerate(texts)),
    "txt": lambda texts: "\n\n".join(texts) + "\n",
}


@pytest.mark.parametrize("suffix", SAVED_AS)
@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café, 5 €"), ("shift_jis", "表示する")])
def test_a_retrys_encoding_mends_the_rows_that_are_not_utf8_and_no_others(job, suffix, encoding, text):
    texts, inputs = ["plain", text, "é" * 50, f"{text}!"], [f"in.{suffix}"]
    clean = SAVED_AS[suffix](texts).encode()
    job.put(inputs[0], clean.replace(text.encode(), text.encode(encoding)))
    assert "infer retry OUT --encoding cp1252)" in job.quick(*SMALL, inputs=inputs, expect=3)
    assert "`infer retry` takes --encoding" in job.quick(*SMALL, "--encoding", encoding, inputs=inputs, expect=2)
    retry(job, "--encoding", encoding, expect=3)
    retry(job, "--truncate", "left")
    retry(job, "--finish-reason", "length", "--max-tokens", 5)
    assert job.answered() == texts
    assert {record["completion_tokens"] for record in job.records()} == {5}
    assert "already finished" in job.quick(*SMALL, inputs=inputs)


def test_a_retrys_encoding_never_gives_a_row_another_lines_text(job):
    job.put("in.txt", "one\rtwo\ncafé\n".encode("cp1252"))
    job.quick(inputs=["in.txt"], expect=3)
    retry(job, "--encoding", "cp1252", expect=3)
    assert job.answered() == ["one\rtwo", None]


@pytest.mark.parametrize(("own", "wanted"), [((), "utf-16-le"), (("--encoding", "cp1252"), "shift_jis")])
def test_an_encoding_that_cannot_apply_to_single_rows_takes_a_new_job(job, own, wanted):
    job.put("in.txt", "a\n、\n".encode(wanted) if own else "、é\n、\n".encode(wanted))
    log = job.quick(*own, "--input-format", "text", inputs=["in.txt"], expect=3)
    assert ("it is not cp1252, which --encoding names" in log) == bool(own)
    assert f"Give --encoding {wanted} to `infer run`" in retry(job, "--encoding", wanted, expect=2)
    job.quick("--encoding", wanted, "--overwrite", inputs=["in.txt"])
    assert job.answered()[1] == "、"
