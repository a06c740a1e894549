"""A damaged checkpoint is named, and what the output still holds is recovered from it."""

import json
import os

import pyarrow.parquet as pq
import pytest

from support.fakes import FAKE_MACHINERY
from support.inline import NO_ENGINE

PROMPTS = [f"Row {i}" for i in range(100)]


def zero_a_page(job):
    with max(job.folder.glob("*.job/journal/*.log"), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))


def delete_a_segment(job):
    min(job.folder.glob("*.job/journal/*.log")).unlink()


def cut_a_segment(job):
    segment = min(job.folder.glob("*.job/journal/*.log"))
    segment.write_bytes(segment.read_bytes()[:5000])


@pytest.fixture
def finished(job):
    job.put("in.jsonl", PROMPTS)
    job.quick()
    return job


@pytest.mark.parametrize("damage", [zero_a_page, delete_a_segment, cut_a_segment])
def test_damage_is_named_by_every_command_and_the_output_makes_it_up(finished, damage):
    whole = finished.output.read_bytes()
    damage(finished)
    status = finished.status()
    assert (status["state"], status["finished"] < 100, "damaged" in status["message"]) == ("stopped", True, True)
    assert "damaged" in finished.infer_inline("export", finished.output, "all.jsonl").stderr
    assert (finished.folder / "all.jsonl").read_bytes() == whole
    assert "are recovered from" in finished.quick("--quiet", "--overwrite", machinery=NO_ENGINE)
    finished.output.unlink()
    assert finished.quick("--quiet", machinery=NO_ENGINE) == ""
    assert (finished.output.read_bytes(), finished.status()["state"]) == (whole, "finished")


def test_what_the_output_lacks_too_fails_an_export_and_runs_again(finished, prompts):
    whole = finished.output.read_bytes()
    zero_a_page(finished)
    finished.output.unlink()
    lost = 100 - finished.status()["finished"]
    log = finished.infer_inline("export", finished.output, "all.jsonl", expect=1).stderr
    assert f"lacks {lost} rows" in log
    assert f"{lost} must run again" in finished.infer_inline("resume", finished.output, machinery=FAKE_MACHINERY).stderr
    finished.infer_inline("export", finished.output, "all.jsonl")
    assert (len(prompts), (finished.folder / "all.jsonl").read_bytes()) == (lost, whole)


def test_a_killed_runs_lost_segment_is_recovered_though_no_summary_counts_it(finished):
    whole = finished.output.read_bytes()
    (finished.checkpoint / "ending.json").unlink()
    delete_a_segment(finished)
    finished.put(finished.output.name, b'{"index":7,"id', "a")
    assert "100 are recovered" in finished.quick(machinery=NO_ENGINE)
    assert finished.output.read_bytes() == whole


@pytest.mark.parametrize("has_output", [True, False])
def test_new_rows_run_though_a_damaged_jobs_finished_input_is_gone(job, has_output):
    monday = job.put("inbox/monday.jsonl", PROMPTS)
    job.quick(inputs=["inbox"])
    monday.rename(job.folder / "monday.jsonl")
    zero_a_page(job)
    if not has_output:
        job.output.unlink()
    job.put("inbox/tuesday.jsonl", ["new"])
    log = job.quick(inputs=["inbox"], expect=0 if has_output else 3)
    assert job.answered()[100:] == ["new"]
    if not has_output:
        assert "Put the file back" in log
        (job.folder / "monday.jsonl").rename(monday)
        job.quick(inputs=["inbox"])
    assert job.answered() == [*PROMPTS, "new"]


def test_a_lost_retry_is_recovered_and_not_undone(finished):
    finished.infer_inline(
        "retry", finished.output, "--finish-reason", "length", "--max-tokens", 9, machinery=FAKE_MACHINERY
    )
    retried = finished.output.read_bytes()
    zero_a_page(finished)
    finished.quick(machinery=NO_ENGINE)
    finished.output.unlink()
    finished.quick(machinery=NO_ENGINE)
    assert finished.output.read_bytes() == retried


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_replies_errors_and_samples_are_recovered_from_either_format(job, suffix):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "temperature": 1}
    bodies = {"chat/completions": chat, "completions": {"prompt": "Hi", "logprobs": 1}, "responses": {"input": "Hi"}}
    rows = [{"custom_id": url, "method": "POST", "url": f"/v1/{url}", "body": body} for url, body in bodies.items()]
    job.write([*rows, {"custom_id": "bad", "url": "/v1/completions", "body": {}}])
    job.put("native.jsonl", '{"id": 1, "prompt": "a", "n": 2, "temperature": 1}\n{"prompt": "b"}\nnull\n')
    job.output = job.output.with_suffix(suffix)
    read = job.output.read_bytes if suffix == ".jsonl" else lambda: pq.read_table(job.output).to_pylist()
    inputs = ["in.jsonl", "native.jsonl"]
    job.infer_inline("run", *inputs, "-m", job.model, "-o", job.output, "--max-tokens", 3, expect=3)
    whole, before = read(), job.status()
    delete_a_segment(job)
    assert "7 are recovered" in job.infer_inline("resume", job.output, expect=3, machinery=NO_ENGINE).stderr
    job.output.unlink()
    job.infer_inline("resume", job.output, expect=3, machinery=NO_ENGINE)
    assert read() == whole
    for name in ("finished", "errors", "prompt_tokens", "completion_tokens", "finish_reasons"):
        assert job.status()[name] == before[name]


def test_a_finished_arrays_damage_is_made_up_by_any_shard(job):
    job.put("in.jsonl", PROMPTS)
    for shard in ("0/2", "1/2"):
        job.quick("--shard", shard)
    whole = job.output.read_bytes()
    zero_a_page(job)
    assert "are recovered from" in job.quick("--shard", "1/2", machinery=NO_ENGINE)
    job.infer_inline("export", job.output, "all.jsonl")
    assert (job.folder / "all.jsonl").read_bytes() == whole
    job.put("in.jsonl", ["new"], "a")
    assert [job.quick("--shard", shard, "--quiet") for shard in ("0/2", "1/2")] == ["", ""]


@pytest.mark.parametrize("more", [("--overwrite",), ("--shard", "0/1")])
@pytest.mark.parametrize("left", [None, 0, 100])
def test_a_manifest_that_is_cut_short_is_restored(finished, left, more):
    manifest, whole = finished.checkpoint / "manifest.json", finished.output.read_bytes()
    manifest.unlink() if left is None else manifest.write_bytes(manifest.read_bytes()[:left])
    assert "damaged or missing" in finished.status()["message"]
    assert "restored from its copy" in finished.quick(*more, "--quiet", machinery=NO_ENGINE)
    assert (finished.output.read_bytes(), json.loads(manifest.read_text())["format"]) == (whole, 4)


def test_a_job_whose_manifest_has_no_sound_copy_is_never_replaced(finished):
    manifest = finished.checkpoint / "manifest.json"
    backup = manifest.read_bytes()
    for path in finished.checkpoint.glob("manifest*"):
        path.write_bytes(path.read_bytes()[:100])
    before = finished.files()
    assert "Put the manifest back from a backup" in finished.quick("--overwrite", "--quiet", expect=2)
    assert finished.files() == before
    manifest.write_bytes(backup)
    assert "already finished" in finished.quick()


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_retrys_lost_segment_is_noticed_though_each_row_has_an_earlier_record(job, suffix):
    job.output = job.output.with_suffix(suffix)
    job.put("in.jsonl", ["a", "b"])
    job.quick()
    job.infer_inline("retry", job.output, "--finish-reason", "length", "--max-tokens", 9, machinery=FAKE_MACHINERY)
    max(job.folder.glob("*.job/journal/*.log")).unlink()
    os.utime(job.output)  # as cp -r does
    job.put("in.jsonl", ["c"], "a")
    assert "2 are recovered" in job.quick()
    records = pq.read_table(job.output).to_pylist() if suffix == ".parquet" else job.records()
    assert ([record["completion_tokens"] for record in records], job.quick("--quiet")) == ([9, 9, 4], "")


def test_a_lost_retry_that_the_output_lacks_too_can_be_given_again(finished):
    retry = ("retry", finished.output, "--finish-reason", "length", "--max-tokens", 9)
    finished.infer_inline(*retry, machinery=FAKE_MACHINERY)
    retried = finished.output.read_bytes()
    for path in (*finished.checkpoint.glob("journal/00000002-*"), finished.output):
        path.unlink()
    assert "Give the retry again" in finished.quick("--quiet")
    finished.infer_inline(*retry, machinery=FAKE_MACHINERY)
    assert finished.output.read_bytes() == retried


def test_a_mend_that_was_cut_off_gets_no_old_record_back_from_a_copy_of_the_output(job):
    job.put("in.txt", "First\nDo not appr")
    job.quick(inputs=["in.txt"])
    job.put("in.txt", "ove\n", "a")
    job.quick("--shard", "1/2", inputs=["in.txt"])  # which follows the mend, and has no row
    os.utime(job.output)  # as cp -r does
    job.quick(inputs=["in.txt"])
    assert job.answered() == ["First", "Do not approve"]


def test_an_export_that_lacks_rows_does_not_replace_one_that_has_them(finished):
    finished.infer_inline("export", finished.output, "backup.jsonl")
    finished.output.unlink()
    delete_a_segment(finished)
    assert "another name" in finished.infer_inline("export", finished.output, "backup.jsonl", expect=2).stderr
    assert len(finished.records("backup.jsonl")) == 100


@pytest.mark.parametrize("damage", [zero_a_page, delete_a_segment])
def test_an_unfinished_arrays_damage_is_named_and_made_up(job, damage):
    job.put("in.jsonl", PROMPTS)
    job.quick("--shard", "0/2")
    assert "damaged" not in job.status()["message"]
    damage(job)
    assert ("Resume the job without --shard" in job.status()["message"], job.status()["finished"] < 50) == (True, True)
    job.infer_inline("export", job.output, "all.jsonl", expect=1)
    job.infer_inline("resume", job.output, machinery=FAKE_MACHINERY)
    assert job.records() == job.clean_run()


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_a_job_that_was_recovered_can_be_mended_though_its_records_lack_their_rows(job, prompts, more):
    options = ("--keep", "id", "--max-errors", 1)
    job.write([{"id": 1, "prompt": "a"}, {"id": 2}])
    job.quick(*options, *more)
    delete_a_segment(job)
    assert "2 are recovered" in job.quick(*options, *more)
    job.quick(*options)
    job.write([{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}])
    job.quick(*options, *more)
    assert (len(prompts), job.status()["errors"]) == (2, 0)


def test_a_manifest_that_is_older_than_a_compaction_is_not_believed(job):
    job.put("in.jsonl", ["a", ""])
    job.quick(expect=3)
    backup = {path: path.read_bytes() for path in sorted(job.checkpoint.glob("manifest*"))}
    job.put("in.jsonl", ["a", "b"])
    job.quick()
    job.output.unlink()
    copy = job.checkpoint / "manifest-copy.json.gz"
    latest = copy.read_bytes()
    for path, content in backup.items():
        path.write_bytes(content)
    assert "older than the journal" in job.quick("--overwrite", expect=2)
    copy.write_bytes(latest)
    assert "restored from its copy" in job.quick(machinery=NO_ENGINE)
    assert job.answered() == ["a", "b"]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "a", "meta": {"x": 1}}, {"prompt": "b", "meta": {"y": 2}}],
        [{"prompt": "a", "score": 1}, {"prompt": "b", "score": 0.5}],
    ],
    ids=["nested", "numbers"],
)
def test_records_that_were_recovered_from_parquet_do_not_bar_a_mend(job, rows):
    job.output = job.output.with_suffix(".parquet")
    job.write([*rows, {"prompt": ""}])
    job.quick(expect=3)
    delete_a_segment(job)
    job.quick(expect=3)
    job.write([*rows, {"prompt": "c"}])
    job.quick()
    assert pq.read_table(job.output)["error"].null_count == 3
