"""The advice that comes with a file's refusal works, in a new job and for a later file of a job that has begun."""

import gzip
import io
import os
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs.formats import csv_rows
from support.workbooks import by_openpyxl

TABLE, LINE = "id,prompt\n1,Hi\n", '{"prompt": "Hi"}\n'
ACCENT = "clé,prompt\n1,Hi\n"
SHEET = [["prompt"], ["Hi"]]
ONE_HIDDEN = by_openpyxl({"A": SHEET, "B": SHEET}, lambda workbook: setattr(workbook["B"], "sheet_state", "hidden"))
BY_COLUMN = '{"notes": {"0": "a"}, "prompt": {"0": "Hi"}}'


def parquet(*names):
    pq.write_table(pa.table([["Hi"]] * len(names), names=names), sink := io.BytesIO())
    return sink.getvalue()


class Case(NamedTuple):
    name: str
    content: str | bytes
    advice: str
    mended: dict  # the files that stand in its place once the advice is followed
    options: tuple = ()  # the job's


MENDS = [
    Case("b.csv", "id,question\n1,Hi\n", "Rename the prompt's column", {"b.csv": TABLE}),
    Case("b.csv", "Hi\n", "add one as its first line", {"b.csv": "prompt\nHi\n"}),
    Case("b.txt", "a,b\nc,d\n", "add one as its first line", {"b.txt": "prompt\na,b\nc,d\n"}),
    Case("b.csv", '"id,prompt\n', 'write each " in it as ""', {"b.csv": 'id,"prompt"\n1,Hi\n'}),
    Case("b.csv", "x" * 200, "Shorten it", {"b.csv": TABLE}),
    Case("b.csv", "prompt,a,a\nHi,1,2\n", "a name of its own", {"b.csv": "prompt,a,b\nHi,1,2\n"}),
    Case("b.csv", TABLE + "prompt,id\nHi,2\n", "a file of its own", {"b.csv": TABLE, "c.csv": "prompt,id\nHi,2\n"}),
    Case("b.csv", ACCENT.encode("cp1252"), "Save it as UTF-8.", {"b.csv": ACCENT}),
    Case("b.csv", "Ё,prompt\n1,Hi\n", "with a BOM", {"b.csv": "\ufeffЁ,prompt\n1,Hi\n"}, ("--encoding", "cp1252")),
    Case("b.txt", "Hi\n", "with a BOM", {"b.txt": "\ufeffHi\n"}, ("--encoding", "utf-16")),
    Case("b.dat", "Hi\n", "end in .txt", {"b.txt": "Hi\n"}),
    Case("b.dat", "a b,c\n", "one of .jsonl", {"b.csv": TABLE}),
    Case("b.json", BY_COLUMN, "orient='records'", {"b.json": '[{"notes": "a", "prompt": "Hi"}]'}),
    Case("b.json", BY_COLUMN, "between [ and ]", {"b.json": f"[{BY_COLUMN}]"}, ("--template", "{{ prompt }}")),
    Case("b.json", '[{"prompt": "a}, {"prompt": "b"}]', "Mend it", {"b.json": '[{"prompt": "a"}, {"prompt": "b"}]'}),
    Case("b.gz", gzip.compress(LINE.encode(), mtime=0)[:-5], "copy it again", {"b.gz": gzip.compress(LINE.encode())}),
    Case("b.parquet", parquet("prompt")[:-5], "export it again", {"b.parquet": parquet("prompt")}),
    Case("b.parquet", parquet("prompt", "a", "a"), "a name of its own", {"b.parquet": parquet("prompt", "a", "b")}),
    Case("b.zip", b"PK\3\4" + bytes(50), "save it as CSV", {"b.csv": TABLE}),
    Case("b.doc", b"\xd0\xcf\x11\xe0", "Save it as CSV", {"b.csv": TABLE}),
    Case("b.xlsx", by_openpyxl(SHEET)[:-5], "save it again", {"b.xlsx": by_openpyxl(SHEET)}),
    Case("b.xlsx", by_openpyxl([["question"], ["Hi"]]), "Rename the prompt's", {"b.xlsx": by_openpyxl(SHEET)}),
    Case("b.xlsx", by_openpyxl({"A": SHEET, "B": SHEET}), "Hide all but one", {"b.xlsx": ONE_HIDDEN}),
    Case("b.xlsx", by_openpyxl(SHEET), "Rename the sheet", {"b.xlsx": by_openpyxl({"A": SHEET})}, ("--sheet", "A")),
    Case("b.pdf", "%PDF-1.7", "in a file of rows", {"b.txt": "Hi\n"}),
    Case("b.arrow", "ARROW1", "Save it as Parquet", {"b.parquet": parquet("prompt")}),
    Case("b.tar", bytes(257) + b"ustar\0", "Unpack it", {"b.jsonl": LINE}),
    Case("b.jsonl", "<!DOCTYPE html>", "the address that downloads", {"b.jsonl": LINE}),
    Case("b.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull", {"b.jsonl": LINE}),
]


@pytest.mark.parametrize("has_begun", [False, True], ids=["new", "begun"])
@pytest.mark.parametrize("case", MENDS, ids=lambda case: f"{case.name} {case.advice}")
def test_a_file_that_is_mended_as_advised_runs(job, monkeypatch, case, has_begun):
    monkeypatch.setattr(csv_rows, "LONGEST_ROW", 100)
    if has_begun:
        job.put("d/a.jsonl", '\ufeff{"prompt": "First"}\n')
        job.quick(*case.options, inputs=["d/*"])
    before = job.records()
    os.utime(path := job.put(f"d/{case.name}", case.content), (0, 0))
    assert case.advice in job.quick(*case.options, inputs=["d/*"], expect=3 if has_begun else 2)
    path.unlink()
    for name, content in case.mended.items():
        job.put(f"d/{name}", content)
    job.quick(*case.options, inputs=["d/*"])
    records = job.records()
    assert records[: len(before)] == before
    assert {record["source"]["file"] for record in records[len(before) :]} == {f"d/{name}" for name in case.mended}


@pytest.mark.parametrize(
    ("name", "content", "option", "value", "row"),
    [
        ("b.csv", "question\nHi\n", "--prompt-field", "question", {"question": "Hi"}),
        ("b.csv", "a,b\n1,2\n", "--template", "{{ a }}+{{ b }}", {"a": "1", "b": "2"}),
        ("b.csv", "Hi, you\n", "--input-format", "text", {"prompt": "Hi, you"}),
        ("b.dat", "Hi\n", "--input-format", "text", {"prompt": "Hi"}),
        ("b.csv", ACCENT.encode("cp1252"), "--encoding", "cp1252", {"clé": "1", "prompt": "Hi"}),
    ],
)
def test_an_option_is_offered_to_a_new_job_only_and_works_there(job, name, content, option, value, row):
    job.put(name, content)
    to_any_job, _, to_a_new_job = job.quick(inputs=[name], expect=2).partition("A new job can instead take")
    assert (option in to_any_job, option in to_a_new_job) == (False, True)
    job.quick(option, value, inputs=[name])
    assert [record["input"] for record in job.records()] == [row]
