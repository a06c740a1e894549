"""Jobs that a released version stopped in mid-run resume, and give the records of that version's unbroken run.

tests/checkpoints/ has them as the release wrote them, but for their folder, which is given as /data/batch.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.command import sampled_tokens

STORED = Path(__file__).parents[1] / "checkpoints"
CPU = ("--device", "cpu")


def unpack(job, name):
    shutil.copytree(STORED / "format-3" / name, job.folder, dirs_exist_ok=True)
    shutil.copytree(STORED / "model", job.folder / "model")


def restore(job, name):
    """Returns the expected records. Logprobs may differ in their last digits from one processor to another."""
    unpack(job, name)
    lines = (job.folder / "expected.jsonl").read_bytes().splitlines()
    return [json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-3)) for line in lines]


def test_a_sharded_job_is_resumed_whole(job):
    """Begun unsharded and then split into three shards, of which one finished, one was stopped and one never ran."""
    expected, status = restore(job, "shards"), job.status()
    assert (status["finished"], status["total"], status["missing_shards"]) == (4, 8, [1, 2])
    log = job.infer_inline("resume", job.output, *CPU).stderr
    assert "4 of 8 rows are finished, and 5 answers are half-written" in log
    assert job.records() == expected


def test_a_sharded_job_is_resumed_by_its_missing_shards(job):
    expected = restore(job, "shards")
    for shard in ("2/3", "1/3"):
        assert "half-written" in job.infer_inline("resume", job.output, *CPU, "--shard", shard).stderr
    assert job.records() == expected


@pytest.mark.parametrize("runs", [[()], [("--shard", "1/2"), ("--shard", "0/2")]], ids=["unsharded", "sharded"])
def test_a_job_on_a_pipe_and_a_batch_file_is_resumed_and_nothing_is_drawn_twice(job, runs):
    """A pipe of CSV and a folder with a gzipped OpenAI batch file, with half-written answers that have logprobs."""
    expected, status, trace = restore(job, "pipe"), job.status(), job.folder / "trace"
    assert (status["finished"], status["total"]) == (2, 4)
    for options in runs:
        job.infer_inline("resume", job.output, *CPU, *options, faults={"trace": str(trace)})
    assert job.records() == expected
    assert sampled_tokens(trace) == job.status()["completion_tokens"] - status["completion_tokens"] == 37


@pytest.mark.parametrize("killed", [False, True], ids=["stopped", "killed"])
def test_a_retry_that_was_cut_off_is_resumed_and_nothing_is_drawn_twice(job, killed):
    """A job with an error record, one retry that finished, and a second with half-written answers."""
    expected, trace = restore(job, "retry"), job.folder / "trace"
    assert (job.status()["finished"], job.status()["total"]) == (3, 6)
    if killed:  # which leaves no ending, and may tear the last entry
        (job.checkpoint / "ending.json").unlink()
        segment = max(job.checkpoint.glob("journal/*.log"))
        segment.write_bytes(segment.read_bytes()[:-20])
    assert job.status()["state"] == "stopped"
    job.infer_inline("resume", job.output, *CPU, faults={"trace": str(trace)})
    assert job.records() == expected
    assert sampled_tokens(trace) == 39  # of 56 in the unfinished rows: the rest were saved


def edit(job, name, old, new):
    job.put(name, (job.folder / name).read_text().replace(old, new))


def test_a_finished_job_that_the_release_could_not_go_on_with_is_mended(job, prompts):
    """It has a blank cell, an answered fragment, and a bad line that took in three others."""
    unpack(job, "inbox")
    before = job.records()
    edit(job, "inbox/a.csv", "2,\n3,Do not appr", "2,Second\n3,Do not approve\n")
    job.infer_inline("resume", job.output, *CPU, expect=3)
    assert job.answered() == ["First", "Second", "Do not approve", "a", None, "b", "c", None, "e"]
    assert [record["text"] for record in job.records()[::8]] == [record["text"] for record in before[::5]]
    assert (len(prompts), json.loads((job.checkpoint / "manifest.json").read_text())["format"]) == (4, 4)


def test_a_change_to_a_row_that_the_release_answered_is_refused_by_name(job):
    unpack(job, "inbox")
    edit(job, "inbox/a.csv", "First", "Other")
    assert "inbox/a.csv line 2 is not" in job.infer_inline("resume", job.output, *CPU, expect=2).stderr


def test_a_sharded_job_whose_records_lack_their_rows_can_be_mended_once_it_has_been_migrated(job, prompts):
    """It ran under --keep id, so nothing in it says which row a record answers."""
    unpack(job, "keep")
    before, original = job.output.read_bytes(), job.input.read_bytes()
    stamps = {
        job.input: json.loads((job.checkpoint / "manifest.json").read_text())["sources"][0]["stamp"],
        job.output: json.loads((job.checkpoint / "ending.json").read_text())["output_stamp"],
    }
    edit(job, "in.jsonl", '{"id":2}', '{"id":2,"prompt":"b"}')
    assert "Put the file back as it was" in job.infer_inline("resume", job.output, *CPU, expect=2).stderr
    job.input.write_bytes(original)
    for path, (_, modified) in stamps.items():  # as the release left them
        os.utime(path, ns=(modified, modified))
    job.infer_inline("resume", job.output, *CPU, expect=3)
    assert job.output.read_bytes() == before
    edit(job, "in.jsonl", '{"id":2}', '{"id":2,"prompt":"b"}')
    job.infer_inline("resume", job.output, *CPU)
    assert ([record["error"] for record in job.records()], len(prompts)) == ([None] * 3, 1)


def test_the_releases_damaged_journal_is_recovered_too(job):
    unpack(job, "keep")
    before = job.output.read_bytes()
    min(job.checkpoint.glob("journal/*.log")).unlink()
    assert "are recovered from" in job.infer_inline("resume", job.output, *CPU, expect=3).stderr
    assert job.output.read_bytes() == before


def test_a_longer_last_row_of_json_is_not_taken_for_a_fragment_that_was_completed(job):
    unpack(job, "inbox")
    edit(job, "inbox/b.jsonl", '"e"', '"another prompt"')
    assert "answered there (index 5, id 8)" in job.infer_inline("resume", job.output, *CPU, expect=2).stderr


def test_a_batch_file_whose_bad_line_took_in_others_opens_though_its_records_lack_their_rows(job, prompts):
    unpack(job, "torn")
    before = job.records()
    job.infer_inline("resume", job.output, *CPU, expect=3)
    records = job.records()
    assert ([record["custom_id"] for record in records], len(prompts)) == (["0", None, "2", "3", None, "5"], 2)
    assert records[5]["response"]["body"]["choices"] == before[2]["response"]["body"]["choices"]


def test_an_edit_of_an_answered_request_in_that_file_is_refused(job):
    unpack(job, "torn")
    edit(job, "in.jsonl", '"p0"', '"p9"')
    assert "the input has changed" in job.infer_inline("resume", job.output, *CPU, expect=2).stderr
