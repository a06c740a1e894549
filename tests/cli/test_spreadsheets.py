"""A job's tables, as a spreadsheet opens them."""

import csv
import io
import re
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.utils.escape import unescape

from infer.jobs.formats.csv_writer import CSV, TSV
from support.sheets import FORMULAS, HARMFUL_PIECES, needs_libreoffice, opened_in_libreoffice, written

HARMLESS = ["Zoë, 中文 😀", 'a "b"; c\td', "two\nlines", "a,=1+1", "a;=1+1", "a\t=1+1", "a\n=1+1", "{=1+1}", "<r>a</r>"]


def shown(sheet, name):
    """A column, with any kind of line break as one."""
    (column,) = [cells for header, *cells in sheet.iter_cols(values_only=True) if header == name]
    return [re.sub("\r", "\n", unescape(cell)) if isinstance(cell, str) else cell for cell in column]


def evaluated(sheet):
    return [cell.value for row in sheet for cell in row if cell.data_type == "f"]


@pytest.mark.slow
@needs_libreoffice
def test_libreoffice_shows_the_right_cells_and_evaluates_none(job):
    texts = FORMULAS + HARMLESS
    job.write([{"prompt": "Hello", "=1+1": text, "sku": "007", "change": -row / 2} for row, text in enumerate(texts)])
    job.output = job.folder / "out.xlsx"
    job.quick()
    for name in ("out.csv", "out.tsv", "out.jsonl"):
        job.infer_inline("export", "out.xlsx", name)
    (job.folder / "out.tsv").rename(job.folder / "tabs.tsv")
    with (job.folder / "unguarded.csv").open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["=1+1"], [" =1+1"]])

    unguarded, *tables = opened_in_libreoffice(job.folder, ["unguarded.csv", "out.csv", "tabs.tsv"], separators=",;\t")
    (workbook,) = opened_in_libreoffice(job.folder, ["out.xlsx"])

    assert evaluated(unguarded)[:1] == ["=1+1"]
    formulas = [text.replace("\r", "\n") for text in FORMULAS]
    for sheet in tables:
        assert shown(sheet, "'=1+1") == [f"'{text}".replace("\0", "") for text in formulas] + HARMLESS
    assert shown(workbook, "=1+1") == formulas + HARMLESS
    assert shown(workbook, "sku") == ["007"] * len(texts)
    assert shown(workbook, "text") == [record["text"] or None for record in job.records("out.jsonl")]
    for sheet in (workbook, *tables):
        assert evaluated(sheet) == []
        assert shown(sheet, "change") == [-row / 2 for row in range(len(texts))]
        assert shown(sheet, "finish_reason") == ["length"] * len(texts)


@pytest.mark.slow
@needs_libreoffice
def test_libreoffice_calls_no_function_even_if_it_splits_on_semicolons(tmp_path):
    calls = [piece for piece in HARMFUL_PIECES if "SUM" in piece]
    rows = [[1, f"a{lead}{call};", "b"] for lead in (";", "; ", ';"', "\n") for call in calls]
    rows.append([1, "a;=", "&SUM(1);"])
    (tmp_path / "commas.csv").write_bytes(data := written(CSV, "abc", rows)[0])
    (tmp_path / "tabs.tsv").write_bytes(written(TSV, "abc", rows)[0])
    (tmp_path / "unguarded.csv").write_bytes(data.replace(b"'", b""))
    unguarded, *tables = opened_in_libreoffice(tmp_path, ["unguarded.csv", "commas.csv", "tabs.tsv"], separators=";")
    assert {"=SUM(1)", '=","&SUM(1)'} <= set(evaluated(unguarded))
    assert list(map(evaluated, tables)) == [[], []]


@pytest.mark.parametrize("id_", ["ID", "key"])
def test_a_csv_files_plain_numbers_are_numbers_in_a_workbook_only(job, id_):
    odd = ["007", "1.10", "+3", "1" * 16, "5.0", "-0", "1e3", " 5", "0.00001", "\u0665", "n/a"]
    header = [id_, "prompt", "stars", "change", *(f"odd{at}" for at in range(len(odd)))]
    rows = [header, ["1", "a", "0", "-0.5", *["5"] * len(odd)], ["2", "b", "", "9" * 15, *odd]]
    job.put("in.csv", "".join(",".join(row) + "\n" for row in rows))
    job.output = job.folder / "out.xlsx"
    job.quick(*["--id-field", "key"] * (id_ == "key"), inputs=["in.csv"])
    _, first, second = (list(row[: len(header)]) for row in openpyxl.load_workbook(job.output).active.values)
    assert (first, second) == (["1", "a", 0, -0.5, *["5"] * len(odd)], ["2", "b", None, 10**15 - 1, *odd])
    job.infer_inline("export", "out.xlsx", "out.jsonl", "--flat")
    assert job.records("out.jsonl")[0]["stars"] == "0"


def test_a_parquet_files_decimals_lose_no_digit_and_gain_none(job):
    whole, cents = [Decimal(123), Decimal(10**30 + 1)], [Decimal("-1.50"), Decimal("1234567890123456.78")]
    pq.write_table(pa.table({"prompt": ["a", "b"], "whole": whole, "cents": cents}), job.folder / "in.parquet")
    job.output = job.folder / "out.csv"
    job.quick(inputs=["in.parquet"])
    rows = csv.DictReader(io.StringIO(job.output.read_bytes().decode("utf-8-sig"), newline=""))
    assert [(row["whole"], row["cents"]) for row in rows] == [("123", "-1.5"), (str(whole[1]), str(cents[1]))]


def test_what_one_format_warns_of_another_keeps(job):
    long = "é" * 40_000
    job.write([{"prompt": "Hello", "sku": "007", "note": "=1+1", "body": long}])
    job.output = job.folder / "out.csv"
    log = job.quick()
    assert "column 'sku' (row 2 of the sheet). To keep them, `infer export` to .xlsx" in log
    assert log.count("an apostrophe was put") == 1

    log = job.infer_inline("export", "out.csv", "out.xlsx").stderr
    sheet = openpyxl.load_workbook(job.folder / "out.xlsx").active
    assert (shown(sheet, "sku"), shown(sheet, "note"), evaluated(sheet)) == (["007"], ["=1+1"], [])
    assert "column 'body' (row 2 of the sheet). The job keeps the whole text: `infer export` it to JSONL" in log

    job.infer_inline("export", "out.csv", "out.jsonl")
    assert job.records("out.jsonl")[0]["input"]["body"] == long
