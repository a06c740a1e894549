"""Jobs whose input is a workbook: its cells in prompts, messages and outputs, and its life over several runs."""

import json
import os
from datetime import date, datetime

import openpyxl
import pyarrow.parquet as pq
import pytest

from infer.jobs.formats.workbook import sheets
from support.web import serving
from support.workbooks import by_openpyxl, by_xlsxwriter

TABLE = [["id", "prompt"], [1, "One"], [2, "Two"]]


def run(job, content, *options, name="in.xlsx", **expected):
    job.put(name, content)
    return job.quick(*options, inputs=[name], **expected)


def texts(job):
    return [record["text"] for record in job.records()]


def texts_of(job, name, content, *options):
    job.put(name, content)
    return [record["text"] for record in job.clean_run(*options, inputs=[name])]


def test_a_template_sees_cells_as_their_user_does(job):
    def formats(workbook):
        workbook["Data"]["A2"].number_format, workbook["Data"]["C2"].number_format = "000", "0%"

    content = by_openpyxl([["id", "n", "Off", "day", "ok"], [7, 5.0, 0.15, date(2025, 1, 6), True]], formats)
    run(job, content, "--template", "{{ id }} {{ n }} {{ off }} {{ off * 200 }} {{ day }} {{ ok }}")
    assert texts(job) == texts_of(job, "in.jsonl", ["007 5 15% 30.0 2025-01-06 true"])
    assert job.records()[0]["input"] == {"id": "007", "n": 5, "Off": 0.15, "day": "2025-01-06", "ok": True}


def test_settings_chats_and_bare_numbers_work_as_in_csv(job):
    chat = '[{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]'
    run(job, by_openpyxl([["Prompt", "Max Tokens"], [chat, 2], [42, "3"], ["Hi", None]]))
    quoted = chat.replace('"', '""')
    assert texts(job) == texts_of(job, "in.csv", f'prompt,max_tokens\n"{quoted}",2\n42,3\nHi,\n')
    assert list(map(len, texts(job))) == [2, 3, 4]


def test_bad_cells_fail_only_where_they_are_used_and_run_once_mended(job):
    header, good = ["prompt", "max_tokens", "note"], ["One", 2, "#REF!"]
    run(job, by_openpyxl([["Title"], header, good, ["#N/A"], ["Three", "=1+2"]]), expect=3)
    first, second, third = job.records()
    assert (first["error"], second["error"]["code"]) == (None, "invalid_cell")
    assert second["error"]["message"].startswith("in.xlsx sheet 'Data' row 4: `prompt` holds the error #N/A")
    assert "row 5: `max_tokens` is a formula that was saved without its result" in third["error"]["message"]
    run(job, by_openpyxl([header, good, ["Two"], ["Three", 3]]))
    assert job.records() == job.clean_run(inputs=["in.xlsx"])


def test_it_resumes_when_saved_again_and_keeps_to_its_sheet(job):
    run(job, by_openpyxl(TABLE))
    before = job.records()
    assert "already" in run(job, by_xlsxwriter([["A title"], [], *TABLE, ["Total"]]))
    run(job, by_openpyxl({"Copy": TABLE, "Data": [*TABLE, [3, "Three"]]}))
    assert [record["id"] for record in job.records()] == [1, 2, 3]
    assert job.records()[:2] == before
    log = run(job, by_openpyxl([*TABLE[:2], [2, "Other"], [3, "Three"]]), expect=2)
    assert "in.xlsx sheet 'Data' row 3 is not the row that was answered there" in log


def test_the_sheet_is_chosen_as_advised_and_pinned(job):
    content = by_openpyxl({"May": TABLE, "June": TABLE[:2]})
    assert "'May', 'June'" in run(job, content, expect=2)
    run(job, content, "--sheet", "june")
    assert len(job.records()) == 1
    assert "--sheet was 'june' and is now 'May'" in run(job, content, "--sheet", "May", expect=2)


def test_a_run_parses_it_once(job, monkeypatch):
    opened, begin = [], sheets.Workbook.__init__
    monkeypatch.setattr(sheets.Workbook, "__init__", lambda *arguments: (opened.append(1), begin(*arguments))[1])
    run(job, by_openpyxl(TABLE))
    assert (len(job.records()), len(opened)) == (2, 1)


def test_it_may_come_from_a_url_or_a_pipe(job):
    content = by_openpyxl(TABLE)
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    with serving({"export": content}) as server, open(reader):
        job.quick(inputs=[f"{server.url}/export?format=xlsx", f"/dev/fd/{reader}"])
    assert [record["input"]["prompt"] for record in job.records()] == ["One", "Two"] * 2


@pytest.mark.parametrize("output", ["out.parquet", "flat.parquet", "out.xlsx"])
def test_numbers_and_dates_come_back_as_such(job, output):
    header = ["id", "prompt", "price", "day", "when"]
    rows = [
        ["007", "One", 5, date(2025, 1, 6), datetime(2025, 1, 6)],
        ["008", "Two", 5.5, None, datetime(2025, 1, 6, 9, 30)],
    ]
    job.output = job.folder / output
    run(job, by_openpyxl([header, *rows]), *["--flat"] * (output == "flat.parquet"))
    if output == "out.xlsx":
        found = [list(row[:5]) for row in openpyxl.load_workbook(job.output).active.values][1:]
        rows[0][3] = datetime(2025, 1, 6)  # as openpyxl gives any date
    else:
        found = [[row.get("input", row)[name] for name in header] for row in pq.read_table(job.output).to_pylist()]
    assert found == rows


def test_a_flat_output_is_input_to_another_job(job):
    prompts = ["=1+1", "007", "_x000D_", "#N/A", " a\nb "]
    job.put("in.jsonl", prompts)
    job.quick()
    job.infer_inline("export", job.output.name, "out.xlsx")
    assert [record["text"] for record in job.clean_run("--prompt-field", "prompt", inputs=["out.xlsx"])] == texts(job)


@pytest.mark.parametrize("inputs", [["d"], ["d/*.xlsx"], ["d/a.xlsx", "d/~$a.xlsx"]])
def test_lock_files_are_no_input(job, inputs):
    job.put("d/a.xlsx", by_openpyxl(TABLE))
    job.put("d/~$a.xlsx", b"\x05Owner" + bytes(159))
    job.put("d/.~lock.a.xlsx#", "Owner,host")
    job.quick(inputs=inputs)
    assert len(job.records()) == 2


@pytest.mark.parametrize(("inputs", "export"), [("d", "d/out.xlsx"), ("d/*", "d/out.csv")])
def test_an_export_beside_the_input_is_no_input(job, inputs, export):
    job.put("d/a.xlsx", by_openpyxl(TABLE))
    job.quick(inputs=[inputs])
    job.infer_inline("export", job.output.name, export)
    job.put("d/b.xlsx", by_openpyxl(TABLE[:2]))
    assert f"not taken for input: {export}" in job.quick(inputs=[inputs])
    assert len(job.records()) == 3


def test_an_export_that_a_job_has_taken_for_input_stays_so(job):
    job.put("d/a.csv", "prompt\nOne\n")
    job.quick(inputs=["d"])
    job.infer_inline("export", job.output.name, "d/out.csv")
    (notes := job.checkpoint / "exports").rename(aside := job.folder / "aside")
    job.quick(inputs=["d"])
    aside.rename(notes)
    job.quick(inputs=["d"])
    assert len(job.records()) == 2


def test_a_job_from_before_workbooks_were_read_takes_only_those_that_are_named(job):
    job.put("d/a.csv", "prompt\nOne\n")
    job.quick(inputs=["d"])
    manifest = json.loads((path := job.checkpoint / "manifest.json").read_text())
    del manifest["gathers_workbooks"]
    path.write_text(json.dumps(manifest))
    job.put("d/a.xlsx", by_openpyxl(TABLE))
    job.put("d/b.csv", "prompt\nTwo\n")
    log = job.quick(inputs=["d"])
    assert (len(job.records()), "not taken for input: d/a.xlsx" in log, "several kinds" in log) == (2, True, False)
    job.quick(inputs=["d", "d/a.xlsx"])
    job.quick(inputs=["d"])
    assert len(job.records()) == 4
