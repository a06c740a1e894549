"""A job whose OUT is a flat table: it is written at the end, and nothing that lies there is ever lost."""

import csv
import json
import os
import re
import shlex
import stat
import subprocess

import openpyxl
import pyarrow.parquet as pq
import pytest

from infer.jobs.core import atomic_files
from infer.jobs.formats.table import EXCEL
from infer.jobs.outputs import sheet_limits
from support.fakes import FAKE_MACHINERY
from support.inline import NO_ENGINE

PROMPTS = [f"Row {i}." for i in range(6)]  # whose fake answers look like no formula, and so bring no warning
COLUMNS = ["prompt", "text", "finish_reason", "error"]


def rows_of(path):
    """As an independent reader of each format gives them."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_bytes().splitlines()))
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


def prompts_in(path):
    return [row["prompt"] for row in rows_of(path)]


def kept(job):
    return sorted(path.read_bytes() for path in job.folder.glob("*.job/e*-*"))


def edit(path):
    """To the same size."""
    path.write_bytes(edited := path.read_bytes().replace(b"Row 1", b"ROW 1"))
    return edited


@pytest.fixture
def table(job):
    job.output = job.folder / "out.csv"
    job.put("in.jsonl", PROMPTS)
    return job


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.xlsx", "out.jsonl", "out.parquet"])
def test_a_run_and_an_export_give_the_same_table_in_every_format(table, name):
    table.output = table.folder / name
    table.quick("--flat")
    table.infer_inline("export", name, f"copy-{name}", "--flat")
    assert "wrote 6 of 6" in table.infer_inline("export", name, f"copy-{name}", "--flat").stderr
    table.infer_inline("export", name, "records.jsonl")
    rows, records = rows_of(table.output), table.records("records.jsonl")
    assert (list(rows[0]), prompts_in(table.output)) == (COLUMNS, PROMPTS)
    assert [row["finish_reason"] for row in rows] == [record["finish_reason"] for record in records]
    assert rows_of(table.folder / f"copy-{name}") == rows
    before = table.files()
    assert "already finished" in table.quick("--flat", machinery=NO_ENGINE)
    assert table.files() == before


@pytest.mark.slow
def test_an_export_to_standard_output_is_jsonl_and_is_quiet_if_nobody_reads_it(table):
    table.quick()
    table.infer_inline("export", "out.csv", "records.jsonl")
    printed = table.infer("export", "out.csv", "-")
    assert printed.stdout == (table.folder / "records.jsonl").read_text()
    assert "wrote 6 of 6 rows to standard output" in printed.stderr
    reader, writer = os.pipe()
    os.close(reader)
    assert table.infer("export", "out.csv", "-", "--flat", stdout=writer).stderr == ""
    os.close(writer)


def test_an_edited_export_is_not_replaced(table):
    table.quick()
    table.infer_inline("export", "out.csv", "copy.csv")
    edited = edit(table.folder / "copy.csv")
    assert "has been edited" in table.infer_inline("export", "out.csv", "copy.csv", expect=2).stderr
    assert (table.folder / "copy.csv").read_bytes() == edited


def test_an_edit_stays_until_there_are_new_rows_and_is_then_kept(table):
    table.quick()
    edited = edit(table.output)
    table.output.chmod(0o640)
    assert "has changed since" in table.quick(machinery=NO_ENGINE)
    assert table.quick("--quiet", machinery=NO_ENGINE) == ""
    assert table.output.read_bytes() == edited
    table.put("in.jsonl", ["More"], "a")
    assert "has been edited" in table.quick("--quiet")
    assert (prompts_in(table.output), kept(table)) == ([*PROMPTS, "More"], [edited])
    assert stat.S_IMODE(table.output.stat().st_mode) == 0o640


def test_an_edit_is_kept_that_is_made_while_the_job_runs_and_leaves_the_files_time_as_it_was(table, monkeypatch):
    table.quick()
    table.put("in.jsonl", ["More"], "a")
    edits, check, before = [], sheet_limits.require_room, table.output.stat()

    def meanwhile(output, rows, columns, job):
        if list(table.folder.glob("*.job/.out.csv.*")):  # the new table is being written
            edits.append(edit(table.output))
            os.utime(table.output, ns=(before.st_atime_ns, before.st_mtime_ns))
        check(output, rows, columns, job)

    monkeypatch.setattr(sheet_limits, "require_room", meanwhile)
    table.quick()
    assert (len(edits), kept(table)) == (1, edits)


def test_a_copied_or_deleted_table_is_no_edit(table):
    table.quick()
    whole = table.output.read_bytes()
    table.output.unlink()
    table.quick(machinery=NO_ENGINE)
    assert table.output.read_bytes() == whole
    os.utime(table.output, (1, 1))
    assert "has changed" not in table.quick(machinery=NO_ENGINE)
    table.put("in.jsonl", ["More"], "a")
    assert (table.quick("--quiet"), kept(table)) == ("", [])


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_run_that_dies_as_it_replaces_the_table_leaves_it_known(table, monkeypatch, is_renamed):
    table.quick()
    table.put("in.jsonl", ["More"], "a")
    replace = os.replace

    def dying(source, target):
        if target != table.output or is_renamed:
            replace(source, target)
        if target == table.output:
            raise OSError(5, "the power has gone")

    with monkeypatch.context() as patch:
        patch.setattr(atomic_files.os, "replace", dying)
        table.quick(expect=1)
    (table.folder / "out.csv.job" / "ending.json").unlink()
    assert (table.quick("--quiet", machinery=NO_ENGINE), kept(table)) == ("", [])
    assert prompts_in(table.output) == [*PROMPTS, "More"]


def test_a_foreign_file_is_refused_and_kept_under_overwrite(table):
    table.put("out.csv", "prompt,text\nmine,mine\n")
    assert "is not this job's" in table.quick(expect=2, machinery=NO_ENGINE)
    assert "own output" in table.quick(inputs=["out.csv"], expect=2, machinery=NO_ENGINE)
    table.quick("--overwrite")
    assert prompts_in(table.output) == PROMPTS
    assert [path.read_text() for path in table.folder.glob("*.job/replaced/*/out.csv")] == ["prompt,text\nmine,mine\n"]


def test_a_table_whose_journal_is_gone_is_not_taken_by_another_job(table):
    table.quick()
    whole = table.output.read_bytes()
    for segment in table.folder.glob("*.job/journal/*"):
        segment.unlink()
    assert "is not this job's" in table.quick("--temperature", 1, expect=2)
    assert table.output.read_bytes() == whole


def test_a_table_is_kept_when_the_journal_has_lost_its_rows(table):
    table.quick()
    whole = table.output.read_bytes()
    segment = max(table.folder.glob("*.job/journal/*.log"))
    segment.write_bytes(segment.read_bytes()[:500])
    assert "must run again" in (log := table.quick())
    assert ("had lost" in log, kept(table), prompts_in(table.output)) == (True, [whole], PROMPTS)


def test_a_mended_input_gives_a_mended_table(table):
    table.put("in.jsonl", "{oops\n", "a")
    table.quick(expect=3)
    assert "line 7" in rows_of(table.output)[-1]["error"]
    table.put("in.jsonl", PROMPTS)
    table.quick()
    assert (prompts_in(table.output), kept(table)) == (PROMPTS, [])


def test_a_job_with_no_rows_has_a_header_and_may_grow(table):
    table.put("in.jsonl", "")
    table.quick()
    assert table.output.read_text("utf-8-sig").split() == ["text,finish_reason,error"]
    table.put("in.jsonl", PROMPTS)
    assert (table.quick("--quiet"), prompts_in(table.output)) == ("", PROMPTS)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_job_that_gains_or_loses_flat_is_only_rewritten_and_resume_keeps_its_shape(table, name):
    table.output = table.folder / name
    table.quick()
    records = rows_of(table.output)
    table.quick("--flat", machinery=NO_ENGINE)
    assert list(rows_of(table.output)[0]) == COLUMNS
    assert "began with --flat" in table.quick("--shard", "0/2", expect=2)
    table.put("in.jsonl", ["More"], "a")
    table.infer_inline("resume", name, machinery=FAKE_MACHINERY)
    assert (prompts_in(table.output), kept(table)) == ([*PROMPTS, "More"], [])
    table.output.write_bytes(edited := table.output.read_bytes() + b"\n")
    table.quick(machinery=NO_ENGINE)
    assert (rows_of(table.output)[:6], kept(table)) == (records, [edited])


@pytest.mark.parametrize("name", ["out.xlsx", "out.parquet"])
def test_shards_merge_into_a_table(table, name):
    table.output = table.folder / name
    table.quick("--flat", "--shard", "0/2")
    table.infer_inline("resume", name, "--shard", "1/2", machinery=FAKE_MACHINERY)
    assert (list(rows_of(table.output)[0]), prompts_in(table.output)) == (COLUMNS, PROMPTS)


def test_a_table_is_no_more_readable_than_the_input(table):
    table.input.chmod(0o600)
    table.quick()
    table.infer_inline("export", "out.csv", "copy.xlsx")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (table.output, table.folder / "copy.xlsx")} == {0o600}


def test_a_jobs_table_is_the_input_of_the_next(table):
    table.run_inline("-o", "out.csv", "--label", "yes", "--label", "no")
    first = rows_of(table.output)
    table.output = table.folder / "next.csv"
    table.quick("--template", "Why is {{ prompt }} {{ label }}?", inputs=["out.csv"])
    rows = rows_of(table.output)
    assert list(first[0]) == ["prompt", "text", "label", "yes", "no", "finish_reason", "error"]
    assert list(rows[0]) == [*first[0], "answer_text", "answer_finish_reason", "answer_error"]
    assert [{name: row[name] for name in first[0]} for row in rows] == first


@pytest.fixture
def small_sheets(monkeypatch):
    monkeypatch.setattr(sheet_limits, "EXCEL", EXCEL._replace(rows=10, columns=8))


def test_what_no_sheet_holds_is_refused_before_the_model_loads_and_is_a_warning_for_csv(table, small_sheets):
    many = ("--n", 2, "--temperature", 1)
    assert "will have 12 rows" in table.quick(*many, "--quiet")
    table.output = table.folder / "out.xlsx"
    assert "12 rows, and a sheet holds 10. Give -o out.csv" in table.quick(*many, expect=2, machinery=NO_ENGINE)
    checked = table.infer_inline("check", "in.jsonl", "--model", table.model, "-o", "out.xlsx", *many, expect=2)
    assert "12 rows" in checked.stderr
    assert "Export to copy.csv" in table.infer_inline("export", "out.csv", "copy.xlsx", expect=2).stderr
    table.write([dict.fromkeys(["prompt", *"abcde"], "x")])
    assert "9 columns" in table.quick(expect=2, machinery=NO_ENGINE)
    assert not list(table.folder.glob("*.xlsx*"))
    table.quick("--keep", "a")


@pytest.mark.parametrize("more", [PROMPTS, '{"prompt": "x", "n": 5, "temperature": 1}\n'])
def test_a_job_that_outgrows_its_sheet_goes_on_as_csv(table, small_sheets, prompts, more):
    table.output = table.folder / "out.xlsx"
    table.quick()
    table.put("in.jsonl", more, "a")
    log = table.quick(expect=2 if more is PROMPTS else 1)
    assert prompts_in(table.output) == PROMPTS
    subprocess.run(shlex.split(re.search("`(mv .*?)`", log, re.DOTALL)[1]), cwd=table.folder, check=True)
    table.output = table.folder / "out.csv"
    table.quick()
    assert (len(rows_of(table.output)), len(prompts)) == ((12, 12) if more is PROMPTS else (11, 7))


def test_a_long_cell_is_told_of_before_the_model_loads_and_when_it_is_cut(table):
    table.output = table.folder / "out.xlsx"
    table.write([{"prompt": "a", "page": "x" * 40_000}])
    log = table.quick("--quiet")
    assert re.search(r"line 1.*`page` is over 32,767 characters.*add --keep prompt .*the text was cut", log, re.DOTALL)
    assert "32,767" not in table.quick("--keep", "prompt", "--overwrite")
