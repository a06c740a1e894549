"""A row error that advises an option is mended by that option, in a retry and in a new job alike."""

import re
import shlex

import pytest

from support import models
from support.fakes import FAKE_MACHINERY
from support.inline import REAL_ENGINE
from support.openai import HI, body_of, chat, responses

SHORT = "--max-tokens", 4, "--ignore-eos", "--seed", 1, "--max-model-len", 64
FINE = {"prompt": "Hi"}
USERS_ONLY = "{% for m in messages if m.role == 'user' %}<|user|>{{ m.content }}<|end|>{% endfor %}"
PLACEHOLDERS = {"COLUMN": "question", "TEXT": "Say {{ prompt }}{{ q | default('') }}", "FILE": "whole.jinja"}


def run(job, *options, expect=0):
    job.run_inline(*SHORT, *options, expect=expect, machinery=FAKE_MACHINERY)


def retry(job, *options, reason="error", expect=0, machinery=FAKE_MACHINERY):
    return job.infer_inline(
        "retry", job.output, "--finish-reason", reason, *options, expect=expect, machinery=machinery
    )


def advised(record):
    """The options of the command that its error spells out."""
    command = re.search(r"infer retry OUT (.*)\)", record["error"]["message"])[1]
    return [PLACEHOLDERS.get(word, word) for word in shlex.split(command)]


@pytest.mark.parametrize(
    ("row", "options", "code"),
    [
        ({"prompt": "x" * 99}, (), "prompt_too_long"),
        (FINE | {"N": 3}, (), "ambiguous_setting"),
        (FINE | {"max_tokens": "many"}, (), "invalid_setting"),
        (FINE | {"messages": HI}, (), "ambiguous_prompt"),
        ({"question": "Why?"}, (), "missing_prompt"),
        (chat(bad_words=["a"], **{"it's $(odd)": 1}, suffix="a"), ("--ignore-field", "suffix"), "unsupported_field"),
        (responses(include=["file_search_call.results"]), (), "unsupported_field"),
        (FINE, ("--template", "Say {{ prompt }}{{ q }}"), "template_error"),
        ({"messages": [{"role": "tool", "content": "4"}, *HI]}, ("--chat-template", "users.jinja"), "template_error"),
    ],
)
def test_following_a_row_errors_advice_mends_the_row(job, row, options, code):
    (job.folder / "users.jinja").write_text(USERS_ONLY)
    (job.folder / "whole.jinja").write_text(models.TEMPLATE)
    job.write([FINE | {"q": "!"}])
    run(job, *options)
    job.write([row], "a")
    run(job, *options, expect=3)
    good, bad = job.records()
    assert bad["error"]["code"] == code
    retry(job, *advised(bad))
    kept, mended = job.records()
    assert (kept, mended["error"]) == (good, None)

    job.write([row])
    run(job, *options, *advised(bad), "-o", "new.jsonl")
    (fresh,) = job.records("new.jsonl")
    assert body_of(fresh)["usage"] == body_of(mended)["usage"] if "url" in row else fresh["text"] == mended["text"]


def test_a_retrys_options_hold_for_its_rows_in_later_retries_and_for_no_others(job):
    job.write([FINE])
    run(job)
    job.write([{"prompt": "x" * 99}, FINE | {"N": 2}], "a")
    run(job, expect=3)
    retry(job, "--truncate", "left", "--row-settings")
    retry(job, "--max-tokens", 40, reason="length")
    fine, cut, twice = job.records()
    assert ("truncated_tokens" in fine, cut["prompt_tokens"], cut["completion_tokens"]) == (False, 24, 40)
    assert len(twice["samples"]) == 2
    job.write([{"prompt": "y" * 99}], "a")
    run(job, expect=3)
    assert job.records()[3]["error"]["code"] == "prompt_too_long"


@pytest.mark.slow
def test_an_answer_ends_where_a_retrys_chat_template_closes_a_turn(job, script):
    script({"<|assistant|>": "a", "a": "<|end|>", "<|end|>": "b"}, template=None)
    (job.folder / "whole.jinja").write_text(models.TEMPLATE)
    job.write([{"messages": HI}])
    job.run_inline(expect=3)
    assert job.records()[0]["error"]["code"] == "no_chat_template"
    retry(job, *advised(job.records()[0]), machinery=REAL_ENGINE)
    assert [(record["text"], record["stop_reason"]) for record in job.records()] == [("a", "<|end|>")]


def test_a_retry_with_a_template_that_cannot_work_is_refused_and_forgotten(job):
    job.write([FINE, {"question": "Why?"}])
    run(job, expect=3)
    assert "not valid Jinja" in retry(job, "--template", "{{ question", expect=2).stderr
    job.infer_inline("resume", job.output, expect=3, machinery=FAKE_MACHINERY)
    retry(job, "--template", "{{ question }}")
    assert job.records()[1]["error"] is None
