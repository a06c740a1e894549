"""A job that lives for months beside a folder whose files come, move, break and go."""

import os
import shutil
import stat
import time
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs.checkpoint import compaction
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Lease
from infer.jobs.core.status import Status
from infer.jobs.inputs import file_scan, identity
from support.command import Workplace
from support.fakes import FAKE_MACHINERY
from support.inline import NO_ENGINE
from support.web import serving

INBOX = {"inputs": ["inbox"]}


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_an_unreadable_file_holds_up_no_other_and_is_tried_again(job, more):
    job.put("inbox/a.parquet", b"PAR1\x15 and no more")
    job.put("inbox/b.csv", "id,question\n1,b\n")
    job.put("inbox/c.jsonl", ["c"])
    for _ in range(2):
        log = job.quick(*more, "--quiet", "--max-errors", 5, **INBOX, expect=3)
        assert ("inbox/a.parquet" in log, "inbox/b.csv" in log, job.answered()) == (True, True, ["c"])
    assert "inbox/b.csv" in job.infer_inline("status", job.output).stdout
    assert "inbox/b.csv" in job.infer_inline("check", "inbox", "-m", job.model, expect=3).stderr
    pq.write_table(pa.table({"prompt": ["a"]}), job.folder / "inbox/a.parquet")
    (job.folder / "inbox/b.csv").unlink()
    job.quick(*more, **INBOX)
    assert (job.answered(), job.status()["unread_files"]) == (["c", "a"], [])


def test_a_folder_with_no_readable_file_is_refused(job):
    job.put("inbox/b.csv", "id,question\n1,b\n")
    assert "--prompt-field" in job.quick(**INBOX, expect=2)
    job.quick("--prompt-field", "question", **INBOX)


def test_a_known_file_that_is_emptied_keeps_its_records_and_holds_up_no_other(job):
    job.put("inbox/a.jsonl", ["a"])
    job.quick(**INBOX)
    job.put("inbox/a.jsonl", "")
    job.put("inbox/b.jsonl", ["b"])
    assert "or delete the file" in job.quick("--overwrite", **INBOX, expect=3)
    (job.folder / "inbox/a.jsonl").unlink()
    job.quick(**INBOX)
    assert job.answered() == ["a", "b"]


@pytest.fixture(params=["with birth times", "without"])
def any_file_system(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(identity, "_statx", lambda: None)


@pytest.mark.parametrize(
    ("monday", "tuesday", "inputs"),
    [
        ("inbox/monday.jsonl", "inbox/tuesday.jsonl", "inbox"),
        ("inbox/monday/rows.jsonl", "inbox/tuesday/rows.jsonl", "inbox/*/rows.jsonl"),
        ("monday.jsonl", "tuesday.jsonl", None),
    ],
)
def test_tuesdays_file_runs_though_it_has_mondays_rows(job, any_file_system, monday, tuesday, inputs):
    path = job.put(monday, ["a", "b"])
    job.quick(inputs=[inputs or monday])
    path.unlink()
    job.put(tuesday, ["a", "b"])
    job.quick(inputs=[inputs or tuesday])
    assert [record["source"]["file"] for record in job.records()] == [monday] * 2 + [tuesday] * 2


@pytest.mark.parametrize("rows", [["a"], ["b"]])
def test_a_name_that_a_run_has_seen_gone_is_free_for_a_new_file(job, rows):
    path = job.put("inbox/today.jsonl", ["a"])
    job.quick(**INBOX)
    path.unlink()
    job.quick(**INBOX, machinery=NO_ENGINE)
    job.put("inbox/today.jsonl", rows)
    job.quick(**INBOX)
    assert "already finished" in job.quick(**INBOX)
    assert job.answered() == ["a", *rows]


def test_a_file_that_is_renamed_is_not_run_again_even_if_it_has_grown(job, any_file_system):
    path = job.put("inbox/a.jsonl", ["a"])
    job.quick(**INBOX)
    path = path.rename(job.folder / "inbox/b.jsonl")
    assert job.quick("--quiet", **INBOX, machinery=NO_ENGINE) == ""
    path.rename(job.folder / "inbox/c.jsonl")
    job.put("inbox/c.jsonl", '"more"\nnull\n', "a")
    assert "inbox/c.jsonl line 3" in job.quick(**INBOX, expect=3)
    assert job.answered() == ["a", "more", None]


def test_a_rotated_file_and_its_successor_are_told_apart(job):
    path = job.put("inbox/today.jsonl", ["a"])
    if not identity.identity_of(str(path))[1]:
        pytest.skip("this file system keeps no birth times")
    job.quick(**INBOX)
    job.put("inbox/today.jsonl", ["late"], "a").rename(job.folder / "inbox/yesterday.jsonl")
    job.put("inbox/today.jsonl", ["a"])
    job.quick(**INBOX)
    assert job.answered() == ["a", "late", "a"]


def test_a_file_that_is_taken_out_mended_and_put_back_runs_its_mended_row_alone(job):
    job.put("inbox/a.jsonl", '"a"\nnull\n')
    job.quick(**INBOX, expect=3)
    (job.folder / "inbox/a.jsonl").unlink()
    job.quick(**INBOX, expect=3)
    job.put("inbox/a.jsonl", '"a"\n"b"\n')
    job.quick(**INBOX)
    assert job.answered() == ["a", "b"]


@pytest.mark.parametrize(("inputs", "name"), [("in.jsonl", "in.jsonl"), ("inbox", "inbox/a.jsonl")])
def test_a_copied_job_whose_own_finished_input_is_deleted_goes_on(job, tmp_path_factory, inputs, name):
    job.put(name, ["a"])
    job.quick(inputs=[inputs])
    copy = Workplace(tmp_path_factory.mktemp("copy"), job.model)
    shutil.copytree(job.folder, copy.folder, dirs_exist_ok=True)
    (copy.folder / name).unlink()
    job.put(name, ["only the original's"], "a")
    copy.quick(inputs=[inputs], machinery=NO_ENGINE)
    copy.put("more.jsonl", ["b"])
    copy.quick(inputs=[inputs, "more.jsonl"])
    assert copy.answered() == ["a", "b"]


def readable_by_others(job):
    files = [path for path in job.folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o077]
    return [path.name for path in files if b"secret" in path.read_bytes()]


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_all_that_a_job_writes_is_as_private_as_its_input(job, more):
    job.put("in.jsonl", ["secret"]).chmod(0o600)
    job.quick(*more)
    job.input.unlink()
    job.output.unlink()
    job.infer_inline("resume", job.output)
    job.infer_inline("export", job.output, "copy.jsonl")
    job.put("in.jsonl", ["public"])
    job.quick("--overwrite")
    assert (readable_by_others(job), stat.S_IMODE(job.checkpoint.stat().st_mode)) == ([], 0o700)


@pytest.mark.parametrize("chain", ["zip://a.jsonl::%s", "zip://*.jsonl::file://%s", "zip://a.jsonl::in.zip"])
def test_an_archive_counts_as_the_input(job, chain):
    with zipfile.ZipFile(path := job.folder / "in.zip", "w") as archive:
        archive.writestr("a.jsonl", '"secret"\n')
    path.chmod(0o600)
    job.quick(inputs=[chain.replace("%s", str(path))])
    assert (job.answered(), readable_by_others(job)) == (["secret"], [])


def test_a_job_becomes_private_with_its_input_and_is_otherwise_as_the_umask_says(job):
    usual = job.put("inbox/a.jsonl", ["secret"]).stat().st_mode
    job.quick(**INBOX)
    assert job.output.stat().st_mode == usual
    (job.folder / "inbox").chmod(0o700)
    job.quick(**INBOX)
    assert readable_by_others(job) == ["a.jsonl"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_another_groups_right_to_the_input_is_not_given_to_ours(job):
    job.put("in.jsonl", ["secret"]).chmod(0o640)
    os.chown(job.input, -1, os.getegid() + 1)
    job.quick()
    assert stat.S_IMODE(job.output.stat().st_mode) == 0o600


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_a_urls_token_is_only_in_files_of_mode_0600(job, more):
    job.put("in.jsonl", ["b"])
    with serving({"a.jsonl": b'"a"\n'}) as server:
        log = job.quick(*more, inputs=[server.url.replace("//", "//secret@") + "/a.jsonl", "in.jsonl"])
    assert (job.answered(), "secret" in log, readable_by_others(job)) == (["a", "b"], False, [])
    assert {stat.S_IMODE(path.stat().st_mode) for path in job.checkpoint.rglob("manifest*")} == {0o600}


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_a_job_that_gains_a_row_at_a_time_keeps_a_small_checkpoint(job, monkeypatch, more):
    monkeypatch.setattr(compaction, "MOST_SMALL_SEGMENTS", 2)
    for row in range(8):
        job.put("in.jsonl", [f"Row {row}"], "a")
        job.quick(*more)
        assert len(list(job.checkpoint.glob("journal/*"))) <= 3
    assert (job.checkpoint / "manifest.json").read_text().count("],[0,") == 0
    assert (job.records(), job.status()["computed_prompt_tokens"] > 8) == (job.clean_run(), True)


def test_the_summary_and_status_count_what_a_user_would_miss(job, script):
    script({})
    job.put("in.jsonl", ["long " * 200, "short", *["left out"] * 1314])
    log = job.run_inline("--limit", 2, "--truncate", "left", "--max-model-len", 64, "--max-tokens", 4).stderr
    for text in (log, job.infer_inline("status", job.output).stdout):
        assert all(each in text for each in ("2 answers with no text", "1 row truncated", "1,314 rows of the input"))
    status = job.status()
    assert (status["empty_answers"], status["truncated_rows"], status["left_out_rows"]) == (2, 1, 1314)


def test_counting_beyond_the_limit_takes_in_later_files_and_is_bounded(job, monkeypatch):
    job.put("inbox/a.jsonl", ["a"] * 5)
    job.put("inbox/b.csv", "prompt\nb\nb\n")
    assert "Left out 6 rows" in job.quick("--limit", 1, **INBOX)
    monkeypatch.setattr(file_scan, "MOST_LEFT_OUT_ROWS", 2)
    assert "Left out over 2 rows" in job.quick("--limit", 2, **INBOX)
    assert "Left out" not in job.quick(**INBOX)


@pytest.mark.parametrize("more", [(), ("--shard", "0/1")], ids=["alone", "shard"])
def test_a_job_that_began_deterministic_stays_so(job, more):
    seen = []

    def loader(folder, dtype, context, options, **others):
        seen.append(options.deterministic)
        return FAKE_MACHINERY.loader(folder, dtype, context, options, **others)

    machinery = FAKE_MACHINERY._replace(loader=loader)
    job.put("in.jsonl", ["a", "b"])
    job.quick(*more, "--deterministic", "--limit", 1, machinery=machinery)
    job.infer_inline("resume", job.output, *more, machinery=machinery)
    assert (set(seen), job.status()["settings"]["deterministic"], len(job.records())) == ({True}, True, 2)


def test_a_later_files_odd_values_keep_all_its_rows_from_steering_the_model_until_the_user_says(job):
    job.put("inbox/a.jsonl", ["a"])
    job.quick(**INBOX)
    job.put("inbox/b.csv", "prompt,temperature\nb,25\nc,30\nd,1.5\n")
    job.quick(**INBOX, expect=3)
    assert job.answered() == ["a", None, None, None]
    job.put("inbox/c.csv", "prompt,Temperature\ne,1\n")
    job.quick("--row-settings", **INBOX, expect=3)
    job.infer_inline("retry", job.output, "--no-row-settings", machinery=FAKE_MACHINERY)
    assert job.answered() == list("abcde")


def test_quiet_tells_of_a_guess_or_a_repeated_id_once(job):
    job.put("in.csv", "A title\nid,prompt\n1,a\n")
    assert "the header is line 2" in job.quick("--quiet", inputs=["in.csv"])
    job.put("in.csv", "1,b\n", "a")
    assert "in.csv line 3 and in.csv line 4 have the same id" in job.quick("--quiet", inputs=["in.csv"])
    job.put("in.csv", "2,c\n", "a")
    assert job.quick("--quiet", inputs=["in.csv"]) == ""


@pytest.mark.parametrize(
    ("age", "stalled", "said"),
    [(0, 0, ""), (7200, 0, "suspended, or stalled on a disk, for 120 min"), (0, 90, "for 90 s")],
)
def test_under_quiet_a_second_run_speaks_only_if_the_holder_is_stuck(job, monkeypatch, age, stalled, said):
    job.put("in.jsonl", ["a"])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() - age)
        holder = Lease(JobFolder(job.output), print, lambda: None)
        holder.renew(Status("out", "model", phase="generating", stalled_seconds=stalled))
    log = job.quick("--quiet", expect=75)
    assert (said in log, bool(log), f"process {os.getpid()}" in log) == (True, bool(said), bool(said))
    holder.release()
    job.quick()


@pytest.mark.parametrize(("name", "head"), [("request.txt", ""), ("request.csv", "id,prompt\n1,")])
def test_a_file_of_one_line_with_no_line_end_may_grow_but_is_not_taken_for_its_successor(job, name, head):
    job.put(f"inbox/{name}", head + "Mon")
    job.quick(**INBOX)
    job.put(f"inbox/{name}", "day", "a")
    assert job.quick("--quiet", **INBOX) == ""
    job.put(f"inbox/{name}", head + "Tuesday")
    assert "give it a name of its own" in job.quick(**INBOX, expect=2)
    assert job.answered() == ["Monday"]


def test_a_retry_leaves_the_records_of_a_file_that_is_away_as_they_are(job, prompts):
    path = job.put("inbox/a.jsonl", ["a", ""])
    job.put("inbox/b.jsonl", ["b"])
    job.quick(**INBOX, expect=3)
    before = job.records()
    path.rename(job.folder / "away")
    retry = ("retry", job.output, "--max-tokens", 9, "--finish-reason", "length", "--finish-reason", "error")
    assert "2 of its rows are not retried" in job.infer_inline(*retry, machinery=FAKE_MACHINERY, expect=3).stderr
    assert (job.records()[:2], job.records()[2]["completion_tokens"]) == (before[:2], 9)
    (job.folder / "away").rename(path)
    job.put("inbox/a.jsonl", ["a", "mended"])
    prompts.clear()
    job.quick(**INBOX)
    assert (job.answered(), len(prompts)) == (["a", "mended", "b"], 1)


def test_rows_that_were_unavailable_run_when_their_file_comes_back_under_another_name(job):
    job.put("inbox/a.jsonl", ["a"])
    job.quick(**INBOX)
    b = job.put("inbox/b.jsonl", ["b1", "b2"])
    job.quick("--shard", "0/2", **INBOX)
    b.rename(job.folder / "away")
    job.put("inbox/c.jsonl", ["c"])
    job.quick(**INBOX, expect=3)
    (job.folder / "away").rename(job.folder / "inbox/b-again.jsonl")
    job.quick(**INBOX)
    assert job.answered() == ["a", "b1", "b2", "c"]


def test_resume_of_a_copied_job_leaves_the_originals_input_alone(job):
    job.put("one/in.jsonl", ["a"])
    job.quick(cwd=job.folder / "one")
    shutil.copytree(job.folder / "one", job.folder / "two")
    (job.folder / "two/in.jsonl").unlink()
    job.put("one/in.jsonl", ["other"])
    job.infer_inline("resume", job.output.name, cwd=job.folder / "two", machinery=NO_ENGINE)
    assert [record["input"] for record in job.records("two/in.results.jsonl")] == [{"prompt": "a"}]


LONGER = ("--finish-reason", "length", "--max-tokens", 9)


def test_a_file_that_is_copied_back_for_a_retry_is_retried(job):
    monday = job.put("inbox/monday.jsonl", ["a", "b"])
    job.quick(**INBOX)
    archived = monday.rename(job.folder / "monday.jsonl")
    job.quick(**INBOX)
    assert "Put it back" in job.infer_inline("retry", job.output, *LONGER, expect=2).stderr
    shutil.copy(archived, monday)
    job.infer_inline("retry", job.output, *LONGER, machinery=FAKE_MACHINERY)
    job.quick(**INBOX)
    assert [record["completion_tokens"] for record in job.records()] == [9, 9]


def test_a_copy_of_the_results_alone_can_be_retried_after_a_resume(job):
    job.put("in.jsonl", ["a"])
    job.quick()
    copy = job.folder / "copy" / job.output.name
    shutil.copytree(job.checkpoint, copy.with_name(job.checkpoint.name))
    job.infer_inline("resume", copy, machinery=NO_ENGINE)
    job.infer_inline("retry", copy, *LONGER, machinery=FAKE_MACHINERY)
    assert [record["completion_tokens"] for record in job.records(copy)] == [9]


def test_an_array_with_an_unreadable_file_writes_nothing_while_it_waits_and_forgets_it_once_it_is_gone(job):
    def run_array(expect):
        for shard in ("0/2", "1/2"):
            job.quick("--shard", shard, **INBOX, expect=expect)
        return job.files()

    job.put("inbox/a.jsonl", ["a", "b"])
    bad = job.put("inbox/bad.parquet", b"PAR1 and no more")
    run_array(3)
    assert run_array(3) == run_array(3)
    bad.unlink()
    run_array(0)
    assert job.status()["unread_files"] == []
