"""Rows that failed, have not run or were unfinished may be changed in place, and then only they run."""

import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs.core.errors import Stopped
from infer.jobs.inputs import extents
from infer.jobs.runtime.launch import Launch
from support.command import sampled_tokens, wait_for
from support.fakes import FAKE_MACHINERY
from support.inline import NO_ENGINE


def asked(prompts):
    """What the user's turn was, in those since the last call."""
    found = [re.search(r"<\|user\|>(.*?)<\|end\|>", prompt, re.DOTALL)[1] for prompt in prompts]
    prompts.clear()
    return found


def age(path):
    os.utime(path, (0, 0))


@pytest.mark.parametrize(
    ("name", "head", "rest"),
    [
        ("in.csv", "id,prompt\n1,First\n2,Do not appr", "ove\n3,Third\n"),
        ("in.txt", "First\nDo not appr", "ove\nThird\n"),
        ("in.jsonl", '"First"\n{"prompt": "Do not appr', 'ove"}\n"Third"\n'),
    ],
)
def test_a_fragments_record_gives_way_to_the_whole_lines(job, prompts, name, head, rest):
    age(job.put(name, head))
    job.quick("--max-errors", 1, inputs=[name])
    assert (len(job.records()), asked(prompts)[0]) == (2, "First")
    job.put(name, rest, "a")
    job.quick(inputs=[name])
    assert asked(prompts) == ["Do not approve", "Third"]
    assert job.records() == job.clean_run(inputs=[name])


def test_a_line_that_is_completed_while_the_model_loads_runs_whole(job, prompts, monkeypatch):
    job.put("in.txt", "First\nDo not appr")
    start = Launch.start
    with monkeypatch.context() as patch:
        patch.setattr(Launch, "start", lambda *given: (job.put("in.txt", "ove\nThird\n", "a"), start(*given))[1])
        job.quick(inputs=["in.txt"])
    job.quick(inputs=["in.txt"])
    assert asked(prompts) == job.answered() == ["First", "Do not approve", "Third"]


def test_a_whole_json_row_with_no_line_end_may_only_grow(job):
    job.put("in.jsonl", '{"prompt": "a"}')
    job.quick()
    job.put("in.jsonl", '{"prompt": "b"}')
    job.quick(expect=2)
    age(job.put("in.jsonl", '{"prompt": "a"} and more\n{"prompt": "c"}\n'))
    job.quick(expect=3)
    assert job.answered() == [None, "c"]


@pytest.mark.parametrize("extent_rows", [2, 100])
@pytest.mark.parametrize(
    ("bad", "advice", "mended", "run"),
    [
        (['{"prompt": ""}'], "Fill it in", ['{"prompt": "x"}'], ["x"]),
        (['{"prompt": ""}'], "drop the row", [], []),
        (["// a remark"], "Remove it", [], []),
        (['{"prompt": "x', 'y"}'], "one whole JSON value on each line", ['{"prompt": "x"}'], ["x"]),
        (['{"prompt": "x" "y" "z"}'], "one whole JSON value on each line", ['"x"', '"y"', '"z"'], ["x", "y", "z"]),
        (['{"prompt": "x", "a": None}'], "not valid JSON", ['{"prompt": "x", "a": null}'], ["x"]),
        (["7"], "A row is an object", ['{"prompt": "x"}'], ["x"]),
    ],
)
def test_a_row_errors_advice_works(job, prompts, monkeypatch, extent_rows, bad, advice, mended, run):
    monkeypatch.setattr(extents, "EXTENT_ROWS", extent_rows)
    before, after = ['"a"', '"b"', '"a"'], ['"a"', "null", '"c"', '"a"']
    job.write([*before, *bad, *after])
    assert advice in job.quick(expect=3)
    prompts.clear()
    job.write([*before, *mended, *after])
    log = job.quick("--quiet", expect=3)
    assert (asked(prompts), "error at index" in log, "a new `index`" in log) == (run, False, len(bad) != len(mended))
    assert job.records() == job.clean_run()
    assert job.status()["errors"] == 1


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_blank_cell_is_filled_in(job, prompts, suffix):
    def save(*cells):
        job.put("in.csv", "id,prompt\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
        pq.write_table(pa.table({"prompt": [cell or None for cell in cells]}), job.folder / "in.parquet")

    save("a", "", "c")
    job.quick(inputs=[f"in.{suffix}"], expect=3)
    save("a", "b", "c")
    job.quick(inputs=[f"in.{suffix}"])
    assert (asked(prompts), job.answered()) == (["a", "c", "b"], ["a", "b", "c"])


def test_rows_that_have_not_run_may_change_and_their_loss_is_told(job, prompts):
    job.put("in.jsonl", list("abcde"))
    job.quick("--shard", "0/5")
    (done,) = asked(prompts)
    rows = [done if each == done else each.upper() for each in "abcde"]
    rows.remove("E" if done != "e" else "D")
    job.put("in.jsonl", rows)
    assert "has lost 1 of its rows" in job.quick("--quiet")
    assert (job.answered(), sorted(asked(prompts))) == (rows, sorted(set(rows) - {done}))


def test_a_mend_keeps_the_other_rows_half_written_answers_and_not_the_changed_rows(job):
    options, trace = ("--max-tokens", 60, "--ignore-eos", "--seed", 1), job.folder / "trace"
    job.put("in.jsonl", ["a", "b"])
    with job.running_inline({"delay": 0.03, "trace": str(trace)}, max_tokens=60, ignore_eos=True, seed=1):
        wait_for(lambda: trace.exists() and sampled_tokens(trace) > 20)
    saved = job.half_written()
    assert saved.keys() == {(0, 0), (1, 0)}
    job.put("in.jsonl", ["new", "changed", "b"])
    trace.unlink()
    job.run_inline(*options, faults={"trace": str(trace)})
    assert sampled_tokens(trace) == 180 - saved[1, 0]
    job.run_inline(*options, "-o", "clean.jsonl")
    assert job.records() == job.records("clean.jsonl")


def test_shards_follow_a_mend(job, prompts):
    job.write(['"a"', "null", "null", '"d"', '"e"'])
    for shard in ("0/2", "1/2"):
        job.quick("--shard", shard, "--max-errors", 2)
    prompts.clear()
    job.write(['"a"', '"b"', '"d"', '"e"', '"f"'])
    for shard in ("1/2", "0/2"):
        job.quick("--shard", shard)
    assert sorted(asked(prompts)) == ["b", "f"]
    assert job.records() == job.clean_run()


def test_retried_rows_keep_their_records_and_options_through_a_mend(job):
    retry = ("retry", job.output, "--finish-reason", "length", "--max-errors", 1)
    job.write(["null", '"a"'])
    job.quick(expect=3)
    job.infer_inline(*retry, "--max-tokens", 7, machinery=FAKE_MACHINERY)
    job.infer_inline(*retry, "--min-tokens", 1, machinery=FAKE_MACHINERY)
    job.write(['"a"'])
    job.quick(machinery=NO_ENGINE)
    job.infer_inline(*retry, "--min-tokens", 2, machinery=FAKE_MACHINERY)
    assert [(record["index"], record["completion_tokens"]) for record in job.records()] == [(0, 7)]


def test_a_change_that_keeps_the_files_size_and_mtime_is_noticed(job, prompts):
    def rewrite(rows):
        stat = job.input.stat()
        job.write(rows)
        os.utime(job.input, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    job.write(['"a"', "nul"])
    job.quick(expect=3)
    rewrite(['"a"', '"b"'])
    job.quick()
    rewrite(['"c"', '"b"'])
    assert "in.jsonl line 1" in job.quick(expect=2)
    rewrite(['"a"', '"b"'])
    job.quick()
    assert asked(prompts) == ["a", "b"]


def test_a_row_that_changes_under_the_job_runs_as_it_now_is_when_the_job_is_run_again(job, monkeypatch):
    job.put("in.jsonl", ["counted"])
    start = Launch.start
    with monkeypatch.context() as patch:
        patch.setattr(Launch, "start", lambda *given: (job.put("in.jsonl", ["changed"]), start(*given))[1])
        assert "Run the job again" in job.quick(expect=1)
    job.quick()
    assert job.answered() == ["changed"]


def test_the_summarys_advice_mends_a_prompt_that_is_too_long(job):
    job.put("in.jsonl", ["short", "long " * 200])
    log = job.quick("--max-model-len", 64, expect=3)
    first = job.records()[0]
    assert "infer retry" in job.quick("--max-model-len", 64, "--truncate", "left", expect=2)
    command = re.search(r" +infer (retry \S+ --truncate \w+)$", log, re.MULTILINE)[1]
    assert "1 row truncated" in job.infer_inline(*command.split(), machinery=FAKE_MACHINERY).stderr
    assert (job.records()[0], job.records()[1]["truncated_tokens"] > 0) == (first, True)
    assert "already finished" in job.quick("--max-model-len", 64)


@pytest.mark.parametrize(("rest", "answered"), [("2,Another\n", ["a", "Another"]), ("", ["a"])])
def test_the_record_of_a_last_line_that_is_replaced_and_not_completed_is_kept(job, rest, answered):
    job.put("in.csv", "id,prompt\n1,a\n2,b")
    job.quick(inputs=["in.csv"])
    before = job.records()
    job.put("in.csv", f"id,prompt\n1,a\n{rest}")
    (kept,) = re.fullmatch(r".* 1 record, kept for 14 days in (.*)\n", job.quick("--quiet", inputs=["in.csv"])).groups()
    assert (job.answered(), job.records(kept)) == (answered, before[1:])


def test_a_script_that_mends_a_row_may_spell_the_others_in_its_own_way(job, prompts):
    job.write(['{"id":1,"prompt":"café/"}', '{"id":2}', '{"prompt":"c","m":{"x":1,"y":2}}'])
    job.quick(expect=3)
    prompts.clear()
    rows = [{"prompt": "café/", "id": 1, "m": None}, {"id": 2, "prompt": "b"}]
    job.write([*rows, {"prompt": "c", "m": {"y": 2, "x": 1}}])
    assert "in.jsonl line 3 is not" in job.quick(expect=2)
    job.write([*rows, {"prompt": "c", "m": {"x": 1, "y": 2}}])
    job.quick()
    job.write(['"d"'], "a")
    job.quick()
    assert (asked(prompts), job.answered()) == (["b", "d"], ["café/", "b", "c", "d"])


def test_rows_may_be_put_in_after_a_failed_row_that_ends_an_extent(job, monkeypatch):
    monkeypatch.setattr(extents, "EXTENT_ROWS", 2)
    job.put("in.jsonl", ["a", "", "c"])
    job.quick(expect=3)
    job.put("in.jsonl", ["a", "", "b", "c"])
    job.quick(expect=3)
    assert job.answered() == ["a", None, "b", "c"]


def test_a_mend_under_a_limit_keeps_to_the_limit(job):
    job.put("in.jsonl", ["a", "", "c", ""])
    job.quick("--limit", 2, expect=3)
    job.put("in.jsonl", ["a", "b", "c", ""])
    job.quick("--limit", 2)
    assert job.answered() == ["a", "b"]


def test_a_line_of_text_that_turns_out_to_be_json_is_run_as_that(job):
    job.put("in.txt", "Hello")
    job.quick(inputs=["in.txt"])
    job.put("in.txt", '{"id": 1, "prompt": "a"}\n')
    assert "1 record, kept" in job.quick(inputs=["in.txt"])
    assert job.answered() == ["a"]


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_resume_follows_a_completed_line_though_the_model_has_never_loaded(job, monkeypatch, more):
    def stop(*given):
        raise Stopped("time is up")

    job.put("in.txt", "First\nDo not appr")
    with monkeypatch.context() as patch:
        patch.setattr(Launch, "start", stop)
        assert "infer resume" in job.quick(*more, inputs=["in.txt"], expect=75)
    job.put("in.txt", "ove\n", "a")
    job.infer_inline("resume", job.output, *more, machinery=FAKE_MACHINERY)
    assert job.answered() == ["First", "Do not approve"]


def test_a_shard_that_meets_a_completed_line_while_the_first_loads_is_requeued(job, monkeypatch):
    usual = ("-m", job.model, "-o", job.output.name, "--max-tokens", 4, "--ignore-eos", "--seed", 1)
    start = Launch.start

    def another_shard_comes(*given):
        job.put("in.txt", "ove\n", "a")
        job.infer("run", "in.txt", *usual, "--shard", "1/2", expect=75)
        return start(*given)

    job.put("in.txt", "First\nDo not appr")
    with monkeypatch.context() as patch:
        patch.setattr(Launch, "start", another_shard_comes)
        job.quick("--shard", "0/2", inputs=["in.txt"])
    for shard in ("1/2", "0/2"):
        job.quick("--shard", shard, inputs=["in.txt"])
    assert job.answered() == ["First", "Do not approve"]


@pytest.mark.parametrize("is_recovered", [False, True])
def test_a_last_line_that_a_mend_only_moves_keeps_its_record(job, prompts, is_recovered):
    job.put("in.csv", "id,prompt\n1,\n2,last")
    job.quick(inputs=["in.csv"], expect=3)
    if is_recovered:  # so that its record has no digest
        next(job.checkpoint.glob("journal/*")).unlink()
    job.put("in.csv", "id,prompt\n0,a\n1,b\n2,last")
    job.quick("--limit", 3, inputs=["in.csv"])
    assert (asked(prompts), job.answered()) == (["last", "a", "b"], ["a", "b", "last"])


def test_an_error_that_names_several_lines_follows_a_mend_above_it(job):
    bad = '3,"one\ntwo" more"\n4,d\n'
    age(job.put("in.csv", f"id,prompt\n1,a\n2,\n{bad}"))
    assert "lines 4 to 5 are taken for one row" in job.quick(inputs=["in.csv"], expect=3)
    age(job.put("in.csv", f"id,prompt\n1,a\n{bad}"))
    job.quick(inputs=["in.csv"], expect=3)
    assert job.records() == job.clean_run(inputs=["in.csv"])
