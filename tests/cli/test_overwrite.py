"""Nothing finished is destroyed: not by --overwrite, by an export, or by a rebuild of the output."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support.fakes import FAKE_MACHINERY
from support.inline import NO_ENGINE

PROMPTS = [f"Row {i}" for i in range(100)]


@pytest.fixture
def finished(job):
    job.put("in.jsonl", PROMPTS)
    job.quick()
    return job


def kept_in(log):
    return Path(re.search(r"for 14 days in (\S+)", log)[1])


def test_a_trial_with_another_template_keeps_the_finished_job_and_says_so_under_quiet(finished):
    before = finished.output.read_bytes()
    log = finished.quick("--limit", 2, "--overwrite", "--template", "Say {{ prompt }}", "--quiet")
    assert "--overwrite replaces 100 records" in log
    assert (len(finished.records()), kept_in(log).read_bytes()) == (2, before)
    finished.infer_inline("export", kept_in(log), "back.jsonl")
    assert (finished.folder / "back.jsonl").read_bytes() == before


def test_a_replaced_job_that_had_no_output_yet_is_kept_whole_and_can_be_finished(job):
    job.put("in.jsonl", PROMPTS)
    job.quick("--shard", "0/2")
    log = job.quick("--overwrite", "--raw")
    assert "replaces 50 records" in log
    job.infer_inline("resume", kept_in(log), machinery=FAKE_MACHINERY)
    assert job.records(kept_in(log)) == job.clean_run()


def test_an_inbox_name_that_is_used_again_loses_nothing_and_runs_once_it_is_renamed(job):
    job.put("inbox/today.jsonl", PROMPTS)
    job.quick(inputs=["inbox"])
    before = job.output.read_bytes()
    reused = job.put("inbox/today.jsonl", ["new"] * 10)
    assert "give it a name of its own" in job.quick(inputs=["inbox"], expect=2)
    reused.rename(reused.with_name("tuesday.jsonl"))
    job.quick(inputs=["inbox"])
    assert job.answered() == PROMPTS + ["new"] * 10
    job.put("inbox/tuesday.jsonl", ["newer"])
    assert kept_in(job.quick("--overwrite", "--quiet", inputs=["inbox"])).read_bytes().startswith(before)


@pytest.mark.parametrize("more", [(), ("--raw",)], ids=["same job", "other job"])
@pytest.mark.parametrize("content", ["", "\n\n"])
def test_an_empty_input_replaces_nothing(finished, content, more):
    finished.put("in.jsonl", content)
    before = finished.files()
    assert "error" in finished.quick("--overwrite", "--quiet", *more, expect=2)
    assert finished.files() == before
    finished.input.unlink()
    assert "already finished" in finished.quick("--overwrite")


@pytest.mark.parametrize("cut", [0, 200, 205])
def test_a_pipe_whose_producer_dies_early_replaces_nothing(job, cut):
    rows = job.put("rows", PROMPTS).read_text()
    job.quick("--limit", 5, inputs=["-"], input=rows)
    log = job.quick("--overwrite", inputs=["-"], input=rows[:cut])
    assert (job.answered(), "goes on with what it had" in log) == (PROMPTS, True)


def test_a_file_that_is_not_the_jobs_is_kept_too(finished):
    finished.put(finished.output.name, "precious\n")
    assert kept_in(finished.quick("--overwrite", "--quiet", machinery=NO_ENGINE)).read_text() == "precious\n"
    assert finished.answered() == PROMPTS


def test_what_was_replaced_goes_only_after_14_days(finished):
    def aged(days):
        kept = kept_in(finished.quick("--overwrite", "--limit", 1, "--system", days)).parent
        then = datetime.now(UTC) - timedelta(days=days)
        return kept.rename(kept.with_name(then.strftime("%Y-%m-%dT%H-%M-%SZ.0000")))

    young, old = aged(13.9), aged(14.1)
    finished.quick("--overwrite", "--limit", 1)
    assert (young.exists(), old.exists()) == (True, False)


@pytest.mark.parametrize("name", ["notes.jsonl", "notes.parquet"])
def test_export_replaces_only_an_earlier_export_of_the_same_job(job, name):
    job.put("in.jsonl", PROMPTS[:3])
    job.quick()
    notes = job.put(name, '{"index": 0, "note": "mine"}')
    assert "--overwrite" in job.infer_inline("export", job.output, name, expect=2).stderr
    assert notes.read_text() == '{"index": 0, "note": "mine"}'
    job.infer_inline("export", job.output, name, "--overwrite")
    first = notes.read_bytes()
    job.infer_inline("retry", job.output, "--finish-reason", "length", "--max-tokens", 6, machinery=FAKE_MACHINERY)
    job.infer_inline("export", job.output, name, "--per-sample")
    assert notes.read_bytes() != first
    job.put(name, "my remark\n", "a")
    job.infer_inline("export", job.output, name, expect=2)


def test_an_export_is_known_by_its_records_too_and_another_jobs_is_not(finished):
    finished.put("copy.jsonl", b"".join(finished.output.read_bytes().splitlines(keepends=True)[:7]))
    finished.infer_inline("export", finished.output, "copy.jsonl")
    finished.quick("--overwrite", "--raw")
    finished.infer_inline("export", finished.output, "copy.jsonl", expect=2)


@pytest.mark.parametrize("edit", [{"text": "by hand"}, {"source": {"file": "a", "row": 0}, "note": "by hand"}])
def test_an_edit_of_a_line_that_came_from_a_retry_is_kept(job, edit):
    job.put("in.jsonl", PROMPTS[:1])
    job.quick()
    job.put("in.jsonl", PROMPTS[1:3], "a")
    job.infer_inline("retry", job.output, "--finish-reason", "length", "--max-tokens", 6, machinery=FAKE_MACHINERY)
    job.quick()
    lines = job.output.read_text().splitlines(keepends=True)
    edited = json.dumps(json.loads(lines[0]) | edit, separators=(",", ":"), ensure_ascii=False) + "\n"
    job.put(job.output.name, "".join([edited, *lines[1:]]))
    aside = re.search(r"kept as (\S+)", job.quick("--quiet"))[1]
    assert "by hand" in Path(aside).read_text()
    assert job.output.read_text() == "".join(lines)


def test_an_edit_of_the_outputs_last_line_is_kept_though_it_has_no_line_end(job):
    job.put("in.jsonl", ["a", "b"])
    job.quick()
    job.output.write_bytes(job.output.read_bytes()[:-2] + b',"note":"mine"}')
    job.quick()
    assert any(b"mine" in content for content in job.files().values())
