"""The same command, a changed command, and the commands that work on a job's checkpoint."""

import json
import os
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest

from support.command import PATIENCE, Workplace, sampled_tokens, wait_for
from support.inline import NO_ENGINE
from support.models import random_model

ROWS = [{"id": i, "prompt": f"Row {i}"} for i in range(6)]
OPTIONS = ("--max-tokens", 8, "--temperature", 1, "--ignore-eos")


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory, tiny):
    job = Workplace(tmp_path_factory.mktemp("finished"), tiny)
    job.write(ROWS)
    job.run_inline(*OPTIONS)
    return job.folder


@pytest.fixture
def finished(job, finished_once):
    """A copy, which also shows that a job can be moved together with its input."""
    shutil.copytree(finished_once, job.folder, dirs_exist_ok=True)
    return job


def test_a_finished_job_exits_without_heavy_imports_or_writes(finished):
    before = finished.files()
    log = finished.run(*OPTIONS, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    heavy = {"torch", "transformers", "numpy", "pyarrow", "tokenizers", "huggingface_hub", "fsspec", "jinja2"}
    assert not imported & heavy
    same = ("--top-k", 0, "--dtype", finished.status()["dtype"])
    assert finished.run_inline(*OPTIONS, *same, "--quiet", "--overwrite").stderr == ""
    assert finished.files() == before


def test_only_appended_rows_run(finished):
    before, trace = finished.records(), finished.folder / "trace"
    finished.write([{"prompt": "new"}, "null"], "a")
    log = finished.run_inline(*OPTIONS, "--quiet", faults={"trace": str(trace)}, expect=3).stderr
    assert finished.records()[:6] == before
    assert [record["index"] for record in finished.records()] == list(range(8))
    assert sampled_tokens(trace) == 8
    assert len(log.splitlines()) == 1
    assert "line 8" in log
    assert finished.run_inline(*OPTIONS, "--quiet", expect=3).stderr == ""


def test_a_new_file_adds_its_rows_and_a_finished_one_may_vanish(job):
    job.write(ROWS)
    job.run_inline(*OPTIONS)
    before = job.records()
    job.input.unlink()
    job.run_inline(*OPTIONS, machinery=NO_ENGINE)
    (job.folder / "more.jsonl").write_text('"More"\n')
    job.infer_inline("run", "more.jsonl", "-m", job.model, "-o", job.output, *OPTIONS)
    records = job.records()
    assert [record.pop("source")["file"] for record in records] == ["in.jsonl"] * 6 + ["more.jsonl"]
    assert records[:6] == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--temperature", 0.5), "--temperature was 1.0 and is now 0.5"),
        (("--raw",), "--raw"),
        (("--seed", -5), "--seed"),
        (("--max-model-len", 100), "--max-model-len was 2048"),
        (("--chat-template", "in.jsonl"), "chat template"),
        (("--model", "some/other"), "is now some/other"),
    ],
)
def test_changed_settings_are_refused_by_name(finished, change, message):
    before = finished.files()
    assert message in finished.run_inline(*OPTIONS, *change, expect=2).stderr
    assert finished.files() == before


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([{"prompt": "top"}, *ROWS], "in.jsonl line 1 is not the row that was answered there (index 0, id 0)"),
        (ROWS[:-1], "in.jsonl now ends before its row 6, which was answered (index 5, id 5)"),
        (
            [*ROWS[:3], {"id": 3, "prompt": "Row 9"}, *ROWS[4:]],
            "line 4 is not the row that was answered there (index 3",
        ),
    ],
)
def test_a_change_to_an_answered_row_is_refused_and_names_it(finished, rows, named):
    finished.write(rows)
    before = finished.files()
    assert named in finished.run_inline(*OPTIONS, expect=2).stderr
    assert finished.files() == before
    assert finished.status()["state"] == "finished"


def test_a_model_is_known_by_its_content(finished):
    finished.model = random_model(finished.folder / "copy")
    finished.run_inline(*OPTIONS, machinery=NO_ENGINE)
    random_model(finished.model, seed=1)
    assert "--model" in finished.run_inline(*OPTIONS, expect=2).stderr


def test_overwrite_replaces_nothing_until_the_new_job_is_sure_to_run(finished):
    before = finished.records()
    finished.run_inline("--overwrite", "--device", "cuda:99", expect=2)
    assert (finished.records(), finished.status()["finished"]) == (before, 6)
    finished.run_inline("--overwrite", "--max-tokens", 2, "--ignore-eos")
    assert [record["completion_tokens"] for record in finished.records()] == [2] * 6
    assert finished.status()["completion_tokens"] == 12


def test_an_output_that_is_not_the_jobs_is_refused(job):
    job.write(ROWS)
    job.output.write_text('{"index": 0, "precious": true}\n')
    before = job.files()
    assert "--overwrite" in job.run_inline(*OPTIONS, expect=2).stderr
    assert job.files() == before
    job.run_inline(*OPTIONS, "--overwrite")
    assert len(job.records()) == 6


def test_a_deleted_or_edited_output_is_rebuilt_without_a_model(finished):
    whole = finished.output.read_bytes()
    finished.output.unlink()
    finished.run_inline(*OPTIONS, machinery=NO_ENGINE)
    assert finished.output.read_bytes() == whole
    finished.output.write_bytes(edited := whole.replace(b'"id":4', b'"id":9'))
    assert "is kept as" in finished.run_inline(*OPTIONS, machinery=NO_ENGINE).stderr
    assert finished.output.read_bytes() == whole
    assert edited in finished.files().values()


def test_a_last_line_that_is_still_being_written_is_waited_for(finished):
    with finished.input.open("a") as file:
        file.write('{"prompt": "half')
    assert "waiting for in.jsonl line 7" in finished.run_inline(*OPTIONS, expect=75).stderr
    assert len(finished.records()) == 6
    with finished.input.open("a") as file:
        file.write(' and half"}\n{"prompt": "abandoned')
    os.utime(finished.input, (0, 0))
    finished.run_inline(*OPTIONS, expect=3)
    assert [record["finish_reason"] for record in finished.records()[6:]] == ["length", "error"]


@pytest.mark.slow
def test_retry_runs_only_the_matching_samples_and_survives_a_kill(job):
    job.write([{"prompt": f"Row {i}", "n": 6, "max_tokens": 12} for i in range(6)] + [{"prompt": "x" * 150}, "null"])
    stops = ("--stop", "e", "--stop", "a", "--stop", "1")
    options = (*stops, "--temperature", 2, "--token-ids", "--seed", 1, "--max-tokens", 3)
    job.run_inline(*options, "--kv-cache-tokens", 128, expect=3)
    before = job.records()
    retry = ("retry", job.output, "--finish-reason", "length", "--max-tokens", 40, "--min-tokens", 40)
    process = job.spawn([*retry, "--max-num-seqs", 3], faults={"delay": 0.02}, stderr=subprocess.DEVNULL)
    job.wait_for_status(
        lambda status: status.state == "running" and status.phase == "generating" and 2 < status.finished < 8
    )
    process.kill()
    process.wait()
    assert job.records() == before
    job.infer_inline("export", job.output, "meanwhile.jsonl")
    assert len(job.records("meanwhile.jsonl")) == 8
    assert job.records("meanwhile.jsonl") != before

    job.infer_inline(*retry, expect=3)
    pairs = [
        pair
        for old, new in zip(before[:6], job.records(), strict=False)
        for pair in zip(old["samples"], new["samples"], strict=True)
    ]
    assert {old["finish_reason"] for old, _ in pairs} == {"stop", "length"}
    for old, new in pairs:
        assert new == old if old["finish_reason"] == "stop" else new["completion_tokens"] == 40
    job.infer_inline("retry", job.output, "--max-errors", 1)
    assert [record["error"] is None for record in job.records()] == [True] * 7 + [False]
    after = job.output.read_bytes()
    job.run_inline(*options, "--max-errors", 1, machinery=NO_ENGINE)
    assert job.output.read_bytes() == after
    assert job.status()["completion_tokens"] == sum(record["completion_tokens"] for record in job.records())


def stopped_while_loading(job, *arguments):
    """Returns the log."""
    process = job.spawn(arguments, stderr=subprocess.PIPE, faults={"load_delay": 1000})
    job.wait_for_status(lambda status: status.phase == "loading the model")
    process.terminate()
    log = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, "Traceback" in log) == (75, False), log
    return log


def test_a_retry_builds_on_the_options_of_the_rows_earlier_retries(finished):
    retry = ("retry", finished.output, "--finish-reason", "length")
    finished.infer_inline(*retry, "--max-tokens", 60, "--kv-cache-tokens", 40)
    assert {record["stop_reason"] for record in finished.records()} == {"kv_cache"}
    assert "infer resume" in stopped_while_loading(finished, *retry)
    assert (finished.status()["state"], finished.status()["queued"]) == ("stopped", 6)
    finished.infer_inline("resume", finished.output)
    assert {record["completion_tokens"] for record in finished.records()} == {60}


def test_a_retry_refuses_changed_rows_before_any_work(finished):
    finished.write([{"prompt": "mended"}, *ROWS[1:]])
    finished.infer_inline("retry", finished.output, "--finish-reason", "length", machinery=NO_ENGINE, expect=2)
    assert finished.status()["state"] == "finished"


def test_an_overwrite_that_is_stopped_early_leaves_the_old_job_and_does_not_advise_resuming_it(finished):
    before = finished.files()
    log = stopped_while_loading(finished, "run", "in.jsonl", "--model", finished.model, "--overwrite")
    assert "infer run in.jsonl" in log
    assert "infer resume" not in log
    assert finished.files() == before


def test_another_jobs_results_in_place_of_the_output_are_refused(finished):
    finished.output.write_bytes(theirs := finished.output.read_bytes().replace(b"Row", b"Other"))
    finished.run_inline(*OPTIONS, expect=2)
    assert finished.output.read_bytes() == theirs


def test_a_pattern_that_comes_to_match_the_output_still_names_the_same_job(finished):
    log = finished.run_inline(finished.output.name, "-o", finished.output.name, *OPTIONS).stderr
    assert "already finished" in log


def test_an_input_that_vanishes_half_read_is_not_taken_for_finished(job):
    job.write(ROWS)
    job.run_inline(*OPTIONS, "--limit", 2)
    job.input.unlink()
    assert "Put it back" in job.run_inline(*OPTIONS, expect=2).stderr


def test_a_retry_that_fails_keeps_the_answer_that_there_was(finished):
    before = finished.records()
    log = finished.infer_inline("retry", finished.output, "--finish-reason", "length", "--kv-cache-tokens", 4).stderr
    assert "KV cache" in log
    assert finished.records() == before


def test_export_copies_an_unfinished_job_which_is_refused_as_input(job):
    job.write([{"prompt": "slow", "max_tokens": 2000}, {"prompt": "a", "n": 2}, {"prompt": "b"}])
    with job.running_inline({"delay": 0.05}, max_tokens=2, temperature=1, ignore_eos=True):
        wait_for(lambda: len(job.records()) == 2)
        assert "2 of 3 rows" in job.infer_inline("export", job.output, "flat.parquet", "--per-sample").stderr
        job.infer_inline("export", job.output, job.output, expect=2)
        log = job.infer_inline("run", job.output, "-m", job.model, "--prompt-field", "text", expect=2).stderr
        assert "infer export" in log
    flat = pq.read_table(job.folder / "flat.parquet").to_pylist()
    assert [(row["index"], row["sample"], row["completion_tokens"]) for row in flat] == [
        (1, 0, 2),
        (1, 1, 2),
        (2, 0, 2),
    ]


@pytest.mark.parametrize("command", [("status",), ("resume",), ("retry",), ("export", "copy.jsonl")])
def test_where_there_is_no_job_the_command_says_so(job, command):
    assert "there is no job" in job.infer_inline(command[0], "nothing.jsonl", *command[1:], expect=2).stderr
    assert list(job.folder.iterdir()) == []


def test_a_checkpoint_of_a_later_format_is_refused(finished):
    manifest = finished.checkpoint / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "upgrade infer" in finished.run_inline(*OPTIONS, "--overwrite", expect=2).stderr
