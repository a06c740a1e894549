"""`infer try`."""

import json
import re
import shutil
import signal
import time

import pytest

from infer.cli.trial import _roughly
from infer.engine import dry_run
from infer.jobs import trial
from infer.jobs.inputs.job_input import Inputs
from infer.jobs.runtime.estimate import Workload
from infer.jobs.workers import serve
from support import families
from support.fakes import FAKE_MACHINERY, Crash

RANGE = re.compile(r"The whole job should take (about|\w+ to) \w+ on this machine")
SHORT = "--max-tokens", 4, "--ignore-eos"


@pytest.fixture(autouse=True)
def _few_timed_steps(monkeypatch):
    monkeypatch.setattr(dry_run, "_MOST_TIMED", 6)


def attempt(job, *options, input="in.jsonl", **more):
    return job.infer_inline("try", input, "--model", job.model, *options, **more)


def as_json(job, *options, **more):
    """The records, and the summary."""
    *records, summary = map(json.loads, attempt(job, "--log-format", "json", *options, **more).stdout.splitlines())
    return records, summary


def test_it_shows_the_answers_that_the_job_gives_and_writes_nothing(job):
    job.write([{"id": f"row-{number}", "prompt": f"question {number}"} for number in range(40)])
    before, options = job.files(), (*SHORT, "--temperature", 1, "--seed", 7, "-o", "out.jsonl")
    records, summary = as_json(job, *options, "--rows", 4)
    assert job.files() == before
    assert list(job.folder.iterdir()) == [job.input]
    assert [record["index"] // 10 for record in records] == [0, 1, 2, 3]

    job.run_inline(*options)
    for record in records:
        assert record.pop("prompt") == f"<s><|user|>question {record['index']}<|end|><|assistant|>"
        assert record == job.records("out.jsonl")[record["index"]]
    status = json.loads(job.infer_inline("status", "out.jsonl", "--json").stdout)
    assert summary["job"]["prompt_tokens"] == status["computed_prompt_tokens"]
    assert summary["job"]["answer_tokens"] == status["completion_tokens"]
    low, high = summary["job"]["seconds"]
    assert 0 < low < high < 2 * low


def test_the_rows_and_their_sampled_answers_are_the_same_each_time_and_the_rows_outlast_an_edit(job):
    job.write([{"text": f"review {number}"} for number in range(500)])
    first, again, edited = (
        as_json(job, *SHORT, "--temperature", 1, "--template", template, machinery=FAKE_MACHINERY)[0]
        for template in ("A: {{ text }}", "A: {{ text }}", "B: {{ text }}")
    )
    assert first == again != edited
    assert [record["index"] for record in first] == [record["index"] for record in edited]
    assert len(first) == 8
    assert len({record["index"] % 2 for record in first}) == 2


def test_it_ends_with_how_many_answers_were_cut_off_empty_or_failed(job, script):
    script({"a": "b", "b": "b", "c": "d"})
    job.write([{"prompt": "a"}, {"prompt": "a"}, {"prompt": "c"}, {"prompt": "e"}, {"nothing": 1}])
    shown = attempt(job, "--raw", "--max-tokens", 5, expect=3).stdout
    assert "Answer:\n    bbbbb\n  [cut off at max_tokens]" in shown
    assert "Tried 5 of 5 rows: 2 cut off, 1 empty, 1 failed." in shown
    assert "The input has 1 bad row." in shown
    assert RANGE.search(shown)
    attempt(job, "--raw", "--max-tokens", 5, "--max-errors", 1)


def test_what_all_prompts_share_is_shown_once_unless_they_are_asked_for_whole(job):
    job.write([{"prompt": f"Name a \x1b[31m{thing}"} for thing in ("bird", "tree", "fish")])
    options = *SHORT, "--system", "Be brief."
    brief, whole = (attempt(job, *options, *more, machinery=FAKE_MACHINERY).stdout for more in ([], ["--whole"]))
    assert brief.count("Be brief.") == 1
    assert "Prompt:\n    Name a \\x1b[31mtree\n" in brief
    assert whole.count("<|system|>Be brief.<|end|><|user|>Name a ") == 3
    assert "\x1b" not in brief + whole


def test_a_large_input_is_counted_on_stretches_from_all_over_it(job, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_ROWS", 160)
    job.write([{"prompt_token_ids": [4 + at % 80, 4 + at // 80] + [9] * (at // 100)} for at in range(1600)])
    _, summary = as_json(job, *SHORT, machinery=FAKE_MACHINERY)
    assert summary["job"]["answer_tokens"] == 6400
    assert summary["job"]["prompt_tokens"] == pytest.approx(80 + 1600 + 12000, rel=0.1)


def test_fewer_rows_are_counted_if_each_has_many_answers(job, monkeypatch):
    counted, add = [], Workload.add
    monkeypatch.setattr(trial, "_MOST_ANSWERS", 160)
    monkeypatch.setattr(Workload, "add", lambda own, window: counted.extend(window) or add(own, window))
    job.write([{"prompt": f"{number}"} for number in range(100)])
    _, summary = as_json(job, *SHORT, "--n", 10, "--temperature", 1, "--rows", 1, machinery=FAKE_MACHINERY)
    assert (len(counted), summary["job"]["answer_tokens"]) == (16, 4000)


def test_the_time_to_read_past_the_other_rows_is_not_scaled_up(job, monkeypatch):
    """As a compressed file or a workbook takes. The clock jumps by far more than a busy machine could add."""
    skew, batches, clock = [0.0], Inputs.batches, time.monotonic

    def slow_batches(*arguments):
        skew[0] += 100_000
        yield from batches(*arguments)

    monkeypatch.setattr(trial, "_MOST_ROWS", 8)
    monkeypatch.setattr(Inputs, "batches", slow_batches)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skew[0])
    job.write([{"prompt": f"{number}"} for number in range(80)])
    _, summary = as_json(job, *SHORT, "--stall-timeout", "9d", machinery=FAKE_MACHINERY)
    assert summary["job"]["seconds"][0] < 300_000


def test_every_prompt_of_a_request_is_shown(job):
    body = {"prompt": ["first", "second"], "max_tokens": 2}
    job.write([{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}])
    shown = attempt(job, machinery=FAKE_MACHINERY).stdout
    assert "Prompt 1 of 2:\n    first\n  Prompt 2 of 2:\n    second\n" in shown
    assert as_json(job, machinery=FAKE_MACHINERY)[0][0]["prompt"] == ["<s>first", "<s>second"]


def test_its_advice_does_not_speak_of_a_job(job, monkeypatch):
    job.write([{"q": "x" * 3000}, {"q": "short"}])
    options = *SHORT, "--template", "{{ q }} {q}", "--vote", "number"
    ended = attempt(job, *options, expect=3, machinery=FAKE_MACHINERY)
    assert "add --truncate left\n" in ended.stdout
    assert "write {{ q }}\n" in ended.stderr
    assert "raise --max-tokens\n" in ended.stderr

    monkeypatch.setattr(Inputs, "batches", lambda *arguments: iter(()))
    failed = attempt(job, *options, expect=1, machinery=FAKE_MACHINERY)
    assert "before all its rows were read. Run the job again" in failed.stderr


def test_ctrl_c_shows_the_answers_that_have_finished(job, monkeypatch):
    job_loop = trial.job_loop

    def until_one_has_finished(*arguments):
        for finished in map(list, job_loop(*arguments)):
            yield finished[:1]
            if finished:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(trial, "job_loop", until_one_has_finished)
    job.write([{"prompt": "a", "max_tokens": 2}, {"prompt": "b", "max_tokens": 2000}])
    shown = attempt(job, "--ignore-eos", expect=130, machinery=FAKE_MACHINERY).stdout
    assert re.findall(r"== index (\d+)", shown) == ["0"]


def test_it_takes_a_pipe_a_limit_and_a_shard(job):
    rows = "".join(f'{{"prompt": "{number}"}}\n' for number in range(50))
    options = "try", "-", "--model", job.model, *SHORT, "--limit", 3, "--shard", "0/2"
    shown = job.infer_inline(*options, input=rows, machinery=FAKE_MACHINERY).stdout
    assert re.findall(r"== index (\d+)", shown) == ["0", "1", "2"]
    assert "Each of 2 shards should take" in shown


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], [], "no rows"),
        ([{"review": "x"}], ["--template", "{{ reviw }}"], "reviw"),
        (['"x"'], ["--rows", 0], "rows"),
    ],
)
def test_it_is_refused_before_the_model_loads(job, rows, options, cause):
    job.write(rows)
    assert cause in attempt(job, *options, expect=2, machinery=FAKE_MACHINERY._replace(worker=None)).stderr


def test_the_answers_stand_if_the_engine_dies_while_it_is_timed(job, monkeypatch):
    def crash(*arguments):
        raise Crash("out of memory")

    monkeypatch.setattr(serve, "dry_run", crash)
    job.write(['"x"'])
    shown = attempt(job, *SHORT, machinery=FAKE_MACHINERY).stdout
    assert "Tried 1 of 1 row:" in shown
    assert "time is not known" in shown


def test_every_kind_of_request_has_its_dry_run(job):
    kinds = [
        {"labels": ["yes", "not at all"], "logprobs": 2},
        {"prompt_logprobs": 1, "max_tokens": 0},
        {"guided_regex": "[ab]{3}", "n": 2, "temperature": 1, "repetition_penalty": 1.2},
        {"logprobs": 1, "stop": ["x"], "max_tokens": 6, "thinking_token_budget": 2, "thinking_tags": "<a> </a>"},
    ]
    job.write([{"prompt": f"{number} " * 20} | kind for number in range(3) for kind in kinds])
    assert RANGE.search(attempt(job, "--rows", 4).stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", ["--kv-cache-tokens", 256]),
        ("gpt_oss", ["--kv-cache-tokens", 256, "--swap-space", 0.01]),
        ("llama", ["--model-impl", "transformers"]),
        ("llama", ["--tensor-parallel-size", 2]),
        ("llama", ["--workers", 2]),
    ],
)
def test_every_kind_of_cache_and_engine_has_its_dry_run(job, tiny, family, options):
    job.model = families.save_family(job.folder / "model", family)
    for path in tiny.glob("tokenizer*"):
        shutil.copy(path, job.model)
    job.write([{"prompt_token_ids": [7] * 40 + [10 + number] * number} for number in range(30)])
    arguments = "try", "in.jsonl", "--model", job.model, "--max-tokens", 40, "--ignore-eos", *options
    assert RANGE.search(job.infer(*arguments).stdout)


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.2, "1s"), (61.4, "1m01s"), (604, "10m"), (3610, "1h"), (8000, "2h10m"), (9e5, "10d10h")]
)
def test_a_time_has_no_more_figures_than_it_is_good_for(seconds, words):
    assert _roughly(seconds) == words
